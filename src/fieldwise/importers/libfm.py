"""libFM's text models. A section is left out if `-dim` turns it off."""

from itertools import groupby
from pathlib import Path

import numpy as np

from fieldwise.importers.foreign import Foreign, number_rows, text_lines

_BIAS, _LINEAR, _FACTORS = (
    "#global bias W0",
    "#unary interactions Wj",
    "#pairwise interactions Vj,f",
)


def read(path: Path) -> Foreign:
    sections: dict[str, np.ndarray] = {}
    title = None
    for is_title, lines in groupby(text_lines(path), lambda line: line.startswith("#")):
        if is_title:
            title = "".join(lines).strip()
        elif title in (_BIAS, _LINEAR, _FACTORS) and title not in sections:
            sections[title] = number_rows(lines, are_labelled=False)
        else:
            raise ValueError("its sections are not libFM's")
    if _FACTORS not in sections:
        raise ValueError("it ends before its factors")
    linear, factors = sections.get(_LINEAR), sections[_FACTORS]
    return Foreign(
        sections[_BIAS].item() if _BIAS in sections else 0,
        None if linear is None else linear.squeeze(1),
        factors if factors.size else None,
        normalized=False,
    )
