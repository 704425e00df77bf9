"""Where `saving.py` still looks for the networks."""

from fieldwise.nn.estimators import NETWORKS

__all__ = ["NETWORKS"]
