"""Train and score on Spark data frames. It needs the extra `spark`."""

try:
    import pyspark  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"fieldwise.spark needs PySpark ({error}): pip install 'fieldwise[spark]'", name=error.name
    ) from None

from fieldwise.spark.estimators import SparkFMClassifier, SparkFMRegressor
from fieldwise.spark.model import SparkFMModel

__all__ = ["SparkFMClassifier", "SparkFMModel", "SparkFMRegressor"]
