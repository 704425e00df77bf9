"""The interaction terms. A new one is a subclass of `Term` and an entry here."""

from fieldwise.model.terms.base import Term
from fieldwise.model.terms.ffm import FFM
from fieldwise.model.terms.fm import FM
from fieldwise.model.terms.fwfm import FwFM
from fieldwise.model.terms.poly2 import Poly2

TERMS: dict[str, type[Term]] = {
    "linear": Term,
    "poly2": Poly2,
    "fm": FM,
    "ffm": FFM,
    "fwfm": FwFM,
}
