"""A fitted fieldwise estimator as a `pyspark.ml` model, with its params and its persistence.

A saved model is Spark's metadata, and the ordinary model file as Parquet rows of bytes. The
metadata names `SparkFMModel` by its module, so the class must stay here.
"""

import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

import pyarrow as pa
from pyspark import SparkContext
from pyspark.ml import Model
from pyspark.ml.param.shared import (
    HasInputCols,
    HasPredictionCol,
    HasProbabilityCol,
    HasRawPredictionCol,
)
from pyspark.ml.util import (
    DefaultParamsReader,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)
from pyspark.sql import DataFrame

import fieldwise
from fieldwise.archive import ModelFileError
from fieldwise.spark.scoring import OutputNames, broadcast_model, score_frame
from fieldwise.spark.transport import LargeBroadcast, get_context, get_result_limit


def create_setter(name: str) -> Callable[..., Any]:
    def set_column(self: Any, value: Any) -> Any:
        return self.setParams(**{name: value})

    set_column.__doc__ = f"Set `{name}`."
    return set_column


class OutputParams(HasInputCols, HasPredictionCol, HasProbabilityCol, HasRawPredictionCol):
    def setParams(self, **values: Any) -> Self:
        """Set any `Param`s by name."""
        if unknown := [name for name in values if not self.hasParam(name)]:
            names = ", ".join(param.name for param in self.params)
            raise TypeError(f"{type(self).__name__} has no {unknown[0]!r}; it takes {names}")
        return self._set(**values)

    def get_or_none(self, name: str) -> Any:
        """Return the value of a `Param`, or None if it has none."""
        return self.getOrDefault(name) if self.isDefined(name) else None

    setInputCols = create_setter("inputCols")
    setPredictionCol = create_setter("predictionCol")
    setProbabilityCol = create_setter("probabilityCol")
    setRawPredictionCol = create_setter("rawPredictionCol")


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
        self._broadcasts: WeakKeyDictionary[SparkContext, tuple[Any, LargeBroadcast[Any]]]
        self._broadcasts = WeakKeyDictionary()
        self.setParams(**params)

    def to_local(self) -> Any:
        """The ordinary estimator, which predicts, explains, exports and saves without Spark."""
        return self._local

    def _transform(self, dataset: DataFrame) -> DataFrame:
        context, fit = get_context(dataset), self._local._fitted
        if self._broadcasts.get(context, [None])[0] is not fit:  # it may have been refitted
            self._broadcasts[context] = fit, broadcast_model(context, self._local)
        inputs = self.get_or_none("inputCols") or ["features"]
        outputs = OutputNames(
            self.getRawPredictionCol(), self.getProbabilityCol(), self.getPredictionCol()
        )
        return score_frame(dataset, self._local, self._broadcasts[context][1], inputs, outputs)

    def write(self) -> MLWriter:
        return _ModelWriter(self)

    @classmethod
    def read(cls) -> MLReader:
        return _ModelReader(cls)


class _ModelWriter(MLWriter):
    def __init__(self, model: SparkFMModel) -> None:
        super().__init__()
        self._model = model

    def save(self, path: str) -> None:
        """Write a draft and rename it: Spark's own `save` would delete the old model first."""
        jvm: Any = self.sc._jvm
        target = jvm.org.apache.hadoop.fs.Path(str(path))
        file_system = target.getFileSystem(self.sc._jsc.hadoopConfiguration())
        if file_system.exists(target) and not self.shouldOverwrite:
            raise FileExistsError(f"{path} exists: use write().overwrite().save(path)")
        draft, old = (target.suffix(f".{uuid.uuid4().hex}.{end}") for end in ("draft", "old"))
        try:
            self.saveImpl(draft.toString())
            if file_system.exists(target) and not file_system.rename(target, old):
                raise OSError(f"cannot replace {path}")
            if not file_system.rename(draft, target):
                file_system.rename(old, target)
                raise OSError(f"cannot write {path}")
            file_system.delete(old, True)
        finally:
            file_system.delete(draft, True)

    def saveImpl(self, path: str) -> None:
        DefaultParamsWriter.saveMetadata(self._model, path, self.sparkSession)
        with tempfile.TemporaryDirectory(prefix="fieldwise-") as folder:
            self._model.to_local().save(local := Path(folder, "model.fm"))
            size = get_result_limit(self.sc) // 4
            with local.open("rb") as file:
                for number, piece in enumerate(iter(lambda: file.read(size), b"")):
                    row = self.sparkSession.createDataFrame(pa.table({"bytes": [piece]}))
                    row.coalesce(1).write.parquet(f"{path}/data/piece={number}")


class _ModelReader(MLReader):
    def __init__(self, model_class: type[SparkFMModel]) -> None:
        super().__init__()
        self._model_class = model_class

    def load(self, path: str) -> SparkFMModel:
        name = f"{self._model_class.__module__}.{self._model_class.__name__}"
        metadata = DefaultParamsReader.loadMetadata(str(path), self.sparkSession, name)
        pieces = self.sparkSession.read.parquet(f"{path}/data")
        with tempfile.TemporaryDirectory(prefix="fieldwise-") as folder:
            with (local := Path(folder, "model.fm")).open("wb") as file:
                for number in range(len(pieces.inputFiles())):
                    for row in pieces.where(pieces.piece == number).collect():
                        file.write(row.bytes)
            try:
                model = self._model_class(fieldwise.load(local, memory_map=False))
            except ModelFileError as error:
                raise ModelFileError(str(error).replace(str(local), str(path))) from None
        DefaultParamsReader.getAndSetParams(model._resetUid(metadata["uid"]), metadata)
        return model
