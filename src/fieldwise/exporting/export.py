"""A whole graph: inputs, the score, and the link."""

import json
import math
import os

import numpy as np

from fieldwise.atomic import atomic_write, check_output_path
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.exporting.graph import Graph, Value
from fieldwise.exporting.inputs import table_inputs, takes_lists
from fieldwise.exporting.matrices import INPUT_NAMES, dense_terms, listed_terms
from fieldwise.exporting.tables import table_blocks
from fieldwise.exporting.terms import table_terms
from fieldwise.model.losses import Link
from fieldwise.model.model import Model

_LABEL_TYPES = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64}


def write_onnx(
    model: Model, classes: np.ndarray | None, path: str | os.PathLike[str], sparse: bool
) -> None:
    check_output_path(path)
    encoder, link = model.encoder, model.link
    if isinstance(encoder, TableEncoder):
        if sparse:
            raise ValueError("sparse is for models of matrices; this one takes a table")
        graph = Graph([own.name for own in table_inputs(encoder).values()])
        terms = table_terms(graph, model, table_blocks(graph, encoder))
    else:
        graph = Graph(INPUT_NAMES)
        terms = (listed_terms if takes_lists(model, sparse) else dense_terms)(graph, model, encoder)
    raw = (terms + model.weights.intercept.astype("f8")) * float(link.scale) + float(link.offset)
    single = raw.then("Squeeze", [1]) if link.n_outputs == 1 else None
    if classes is None:
        assert single
        graph.output("prediction", _expected(link, single), "f8", ["rows"], "The expected value.")
    else:
        _classify(graph, link, classes, raw)
    shape = ["rows"] if single else ["rows", link.n_outputs]
    graph.output("raw_score", single or raw, "f8", shape, "The score before the link.")
    with atomic_write(path) as draft:
        draft.write_bytes(graph.model.SerializeToString())


def _expected(link: Link, raw: Value) -> Value:
    if link.low is not None and link.high is not None:
        return raw.then("Clip", float(link.low), float(link.high))
    return raw.then("Min", 700.0).then("Exp") if link.loss == "poisson" else raw


def _classify(graph: Graph, link: Link, classes: np.ndarray, raw: Value) -> None:
    scores = raw if link.n_outputs > 1 else raw * np.array([-0.5, 0.5])
    if link.is_probit:  # runtimes have no Erf of doubles
        chances = ((scores * math.sqrt(2)).cast("f4").then("Erf").cast("f8") + 1.0) * 0.5
    else:
        chances = scores.then("Softmax", axis=1)
    labels = np.array(classes.tolist()) if classes.dtype == object else classes
    if labels.dtype.kind in _LABEL_TYPES and labels.max().item() < 2**63:
        labels = labels.astype(_LABEL_TYPES[labels.dtype.kind])
    else:
        labels = labels.astype(str).astype(object)
    likeliest = graph.node("Gather", labels, scores.then("ArgMax", axis=1, keepdims=0))
    graph.output("label", likeliest, labels.dtype, ["rows"], "The most probable class.")
    meaning = "Of each class, in the order of the metadata's classes."
    graph.output("probabilities", chances, "f8", ["rows", len(labels)], meaning)
    graph.model.metadata_props.add(key="classes", value=json.dumps(labels.tolist()))
