"""Train and score on Spark data frames. It needs the extra `spark`."""

from fieldwise.spark.estimators import SparkFMClassifier, SparkFMRegressor
from fieldwise.spark.model import SparkFMModel

__all__ = ["SparkFMClassifier", "SparkFMModel", "SparkFMRegressor"]
