import os
import signal

import pytest
from pyspark.sql import SparkSession

os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"


@pytest.fixture(scope="package")
def spark(tmp_path_factory):
    """Its result limit is so low that even small models must travel in pieces."""
    settings = {
        "spark.driver.maxResultSize": "600k",
        "spark.sql.session.timeZone": "Europe/Oslo",
        "spark.sql.shuffle.partitions": 2,
        "spark.sql.warehouse.dir": tmp_path_factory.mktemp("warehouse"),
        "spark.python.unix.domain.socket.enabled": True,
        "spark.ui.enabled": False,
        "spark.ui.showConsoleProgress": False,
        "spark.log.level": "OFF",
    }
    session = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
    yield session
    session.stop()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # PySpark leaves its own behind
