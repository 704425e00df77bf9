"""A fitted fieldwise estimator as a `pyspark.ml` model."""

from typing import Any
from weakref import WeakKeyDictionary

from pyspark import SparkContext
from pyspark.ml import Model
from pyspark.ml.util import MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import DataFrame

from fieldwise.spark.params import OutputParams
from fieldwise.spark.persistence import ModelReader, ModelWriter
from fieldwise.spark.scoring import scored, shipped_model
from fieldwise.spark.transport import Shipment, context_of


class SparkFMModel(Model, OutputParams, MLReadable, MLWritable):
    """Scores Spark data frames with any fitted fieldwise estimator, however it was trained.

    `transform` adds `predictionCol`, and for a classifier also `probabilityCol` and
    `rawPredictionCol`: vectors in the order of the classes. An empty name leaves a column out.

    Args:
        local: A fitted classifier, regressor, network or recommender.
        **params: The names of the output columns. A model of matrices or of libsvm or libffm files
            also takes `inputCols`: its numeric columns in order, or one column of vectors, of
            arrays or of such files' lines. The default is "features".
    """

    def __init__(self, local: Any, **params: Any) -> None:
        super().__init__()
        if not hasattr(type(local), "_fitted"):
            raise TypeError(f"expected a fitted fieldwise estimator, not {type(local).__name__}")
        self._local = local
        self._shipments: WeakKeyDictionary[SparkContext, tuple[Any, Shipment]] = WeakKeyDictionary()
        self.setParams(**params)

    def to_local(self) -> Any:
        """The ordinary estimator, which predicts, explains, exports and saves without Spark."""
        return self._local

    def _transform(self, dataset: DataFrame) -> DataFrame:
        context, fit = context_of(dataset), self._local._fitted
        if self._shipments.get(context, [None])[0] is not fit:
            self._shipments[context] = fit, shipped_model(context, self._local)
        return scored(dataset, self._local, self._shipments[context][1], self)

    def write(self) -> MLWriter:
        return ModelWriter(self)

    @classmethod
    def read(cls) -> MLReader:
        return ModelReader(cls)
