"""ML persistence: Spark's metadata, and the ordinary model file as Parquet rows of bytes."""

import tempfile
import uuid
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReader, MLWriter

import fieldwise
from fieldwise.archive import ModelFileError
from fieldwise.spark.transport import job_bytes


class ModelWriter(MLWriter):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model = model

    def save(self, path: str) -> None:
        """Spark's own would delete an old model before it has written the new one."""
        jvm: Any = self.sc._jvm
        target = jvm.org.apache.hadoop.fs.Path(str(path))
        system = target.getFileSystem(self.sc._jsc.hadoopConfiguration())
        if system.exists(target) and not self.shouldOverwrite:
            raise FileExistsError(f"{path} exists: use write().overwrite().save(path)")
        draft, old = (target.suffix(f".{uuid.uuid4().hex}.{end}") for end in ("draft", "old"))
        try:
            self.saveImpl(draft.toString())
            if system.exists(target) and not system.rename(target, old):
                raise OSError(f"cannot replace {path}")
            if not system.rename(draft, target):
                system.rename(old, target)
                raise OSError(f"cannot write {path}")
            system.delete(old, True)
        finally:
            system.delete(draft, True)

    def saveImpl(self, path: str) -> None:
        DefaultParamsWriter.saveMetadata(self._model, path, self.sparkSession)
        with tempfile.TemporaryDirectory(prefix="fieldwise-") as folder:
            self._model.to_local().save(local := Path(folder, "model.fm"))
            size = job_bytes(self.sc) // 4
            with local.open("rb") as file:
                for number, piece in enumerate(iter(lambda: file.read(size), b"")):
                    row = self.sparkSession.createDataFrame(pa.table({"bytes": [piece]}))
                    row.coalesce(1).write.parquet(f"{path}/data/piece={number}")


class ModelReader(MLReader):
    def __init__(self, kind: Any) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> Any:
        name = f"{self._kind.__module__}.{self._kind.__name__}"
        metadata = DefaultParamsReader.loadMetadata(str(path), self.sparkSession, name)
        pieces = self.sparkSession.read.parquet(f"{path}/data")
        with tempfile.TemporaryDirectory(prefix="fieldwise-") as folder:
            with (local := Path(folder, "model.fm")).open("wb") as file:
                for number in range(len(pieces.inputFiles())):
                    for row in pieces.where(pieces.piece == number).collect():
                        file.write(row.bytes)
            try:
                model = self._kind(fieldwise.load(local, memory_map=False))
            except ModelFileError as error:
                raise ModelFileError(str(error).replace(str(local), str(path))) from None
        DefaultParamsReader.getAndSetParams(model._resetUid(metadata["uid"]), metadata)
        return model
