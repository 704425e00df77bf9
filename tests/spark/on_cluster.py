"""Fit twice on separate executors; in the second fit a task fails after it has trained."""

import os
import sys
from pathlib import Path

import numpy as np
from pyspark.sql import SparkSession
from support import samples
from support.frames import IN_ROUNDS, classifier, column, frame_of

from fieldwise.spark import rounds, traffic

folder, spark = Path(sys.argv[1]), SparkSession.builder.getOrCreate()
table, y = samples.clicks(3000)
frame = frame_of(spark, table, y).repartition(3)
traffic.job_bytes = lambda context: 4000  # so that the executors add up by shard
calm = classifier(**IN_ROUNDS).fit(frame)


def summed_with_a_failure(round_, work, feature_bytes):
    n_calls.append(1)
    is_doomed = len(n_calls) == 5  # two calls count features, so this is the second epoch

    def work_and_fail(part, number):
        result = work(part, number)
        (folder / f"executor-{Path.cwd().name}").touch()  # each has a folder of its own
        if is_doomed and not (folder / "failed").exists():
            (folder / "failed").touch()
            os._exit(1)
        return result

    return traffic.Traffic.summed(round_, work_and_fail, feature_bytes)


n_calls = []
rounds.SparkRound.summed = summed_with_a_failure
troubled = classifier(**IN_ROUNDS).fit(frame)
calm.to_local().save(folder / "calm.fm")
troubled.to_local().save(folder / "troubled.fm")
np.save(folder / "chances.npy", column(troubled.transform(frame), "probability"))
spark.stop()
