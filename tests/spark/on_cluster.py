"""Fit twice on separate executors; in the second fit a task fails after it has trained."""

import os
import sys
from pathlib import Path

from pyspark.sql import SparkSession
from support import samples
from support.frames import IN_ROUNDS, classifier, column, frame_of

from fieldwise.spark import rounds, traffic

folder, spark = Path(sys.argv[1]), SparkSession.builder.getOrCreate()
table, y = samples.clicks(3000)
frame = frame_of(spark, table, y).repartition(3)
calm = classifier(**IN_ROUNDS).fit(frame)


def summed_with_a_failure(round_, work, feature_bytes):
    n_calls.append(1)
    is_doomed = len(n_calls) == 5  # two calls count features, so this is the second epoch

    def work_and_fail(part, number):
        result = work(part, number)
        (folder / f"executor-{os.environ['SPARK_LOCAL_DIRS'].replace('/', '')[-60:]}").touch()
        if is_doomed and not (folder / "failed").exists():
            (folder / "failed").touch()
            os._exit(1)
        return result

    return traffic.Traffic.summed(round_, work_and_fail, feature_bytes)


n_calls = []
rounds.SparkRound.summed = summed_with_a_failure
traffic.job_bytes = lambda context: 2000  # so that this fit also merges by shard
troubled = classifier(**IN_ROUNDS).fit(frame)
chances = [column(model.transform(frame), "probability") for model in (calm, troubled)]
assert (chances[0] == chances[1]).all()
troubled.to_local().save(folder / "model.fm")
