"""Train and score on Spark data frames. It needs the extra `spark`."""

import gc

try:
    from pyspark import TaskContext
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"fieldwise.spark needs PySpark ({error}): pip install 'fieldwise[spark]'", name=error.name
    ) from None

from fieldwise.spark.estimators import SparkFMClassifier, SparkFMRegressor
from fieldwise.spark.model import SparkFMModel

__all__ = ["SparkFMClassifier", "SparkFMModel", "SparkFMRegressor"]

# A Python worker collects garbage after each task. Walking the imported libraries would add a fifth
# of a second to every round, so they are taken out of the collector's sight.
if TaskContext.get() is not None:
    gc.freeze()
