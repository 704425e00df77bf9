"""The trees as an ONNX `TreeEnsembleRegressor`, which needs no tensor of (rows, trees).

Each tree is written out in heap order: node n has the children 2n + 1 and 2n + 2. The root makes
the last split, which gives a leaf's highest bit, so the leaves come in their numbers' order.
"""

from typing import Any

import numpy as np

from fieldwise.exporting.encoders import Block, SideListBlock
from fieldwise.exporting.graph import Graph, Tensor
from fieldwise.model.trees import N_LEAVES, Trees

_NODE_SPLITS = [2, 1, 1, 0, 0, 0, 0]
"""The split that each node above the leaves makes."""
_N_BRANCHES = len(_NODE_SPLITS)


def score_trees(graph: Graph, trees: Trees, blocks: list[Block]) -> Tensor:
    """Return the trees' term as doubles (N, C)."""
    graph.subject = "the trees"
    used, splits = trees.number_inputs()
    inputs = graph.concat([_sum_input(graph, trees.positions, blocks[column]) for column in used])
    attributes = _list_nodes(splits, trees.thresholds) | _list_targets(trees.leaves)
    return inputs.apply("TreeEnsembleRegressor", domain="ai.onnx.ml", **attributes).cast("f8")


def _sum_input(graph: Graph, positions: np.ndarray, block: Block) -> Tensor:
    """Return a block's input as doubles (N, 1)."""
    positions = positions[block.features]
    if isinstance(block, SideListBlock):
        return graph.gather(block.matrix.astype(np.float64) @ positions, block.side_rows)
    gathered = graph.gather(positions, block.codes)
    return gathered if block.values is None else (gathered * block.values).sum(1, keepdims=True)


def _list_nodes(splits: np.ndarray, thresholds: np.ndarray) -> dict[str, Any]:
    n_trees = len(splits)
    trees, nodes = np.indices((n_trees, _N_BRANCHES + N_LEAVES))

    def list_by_node(by_branch: np.ndarray) -> list[Any]:
        """Leaves ignore these attributes, and get zeros."""
        return np.pad(by_branch, ((0, 0), (0, N_LEAVES))).ravel().tolist()

    return {
        "nodes_treeids": trees.ravel().tolist(),
        "nodes_nodeids": nodes.ravel().tolist(),
        "nodes_modes": (["BRANCH_LEQ"] * _N_BRANCHES + ["LEAF"] * N_LEAVES) * n_trees,
        "nodes_featureids": list_by_node(splits[:, _NODE_SPLITS]),
        "nodes_values": list_by_node(thresholds[:, _NODE_SPLITS]),
        "nodes_truenodeids": list_by_node(2 * nodes[:, :_N_BRANCHES] + 1),
        "nodes_falsenodeids": list_by_node(2 * nodes[:, :_N_BRANCHES] + 2),
    }


def _list_targets(leaves: np.ndarray) -> dict[str, Any]:
    trees, numbers, outputs = np.indices(leaves.shape).reshape(3, -1)
    return {
        "n_targets": leaves.shape[2],
        "target_treeids": trees.tolist(),
        "target_nodeids": (_N_BRANCHES + numbers).tolist(),
        "target_ids": outputs.tolist(),
        "target_weights": leaves.ravel().tolist(),
    }
