"""Fit twice on separate executors; in the second fit a task fails after it has trained."""

import os
import sys
from pathlib import Path

import numpy as np
from pyspark.sql import SparkSession
from support import samples
from support.frames import IN_ROUNDS, classifier, column, frame_of

from fieldwise.spark import rounds

folder, spark = Path(sys.argv[1]), SparkSession.builder.getOrCreate()
table, y = samples.clicks(3000)
frame = frame_of(spark, table, y).repartition(3)
rounds.get_result_limit = lambda context: 4000  # so that the executors add up by feature range
clean = classifier(**IN_ROUNDS).fit(frame)


def map_reduce_with_a_failure(round_, function, feature_bytes):
    n_calls.append(1)
    is_doomed = len(n_calls) == 5  # two calls count features, so this is the second epoch

    def run_and_fail(shard, number):
        result = function(shard, number)
        (folder / f"executor-{Path.cwd().name}").touch()  # each has a folder of its own
        if is_doomed and not (folder / "failed").exists():
            (folder / "failed").touch()
            os._exit(1)
        return result

    return map_reduce(round_, run_and_fail, feature_bytes)


n_calls, map_reduce = [], rounds.SparkRound.map_reduce
rounds.SparkRound.map_reduce = map_reduce_with_a_failure
retried = classifier(**IN_ROUNDS).fit(frame)
clean.to_local().save(folder / "clean.fm")
retried.to_local().save(folder / "retried.fm")
np.save(folder / "probabilities.npy", column(retried.transform(frame), "probability"))
spark.stop()
