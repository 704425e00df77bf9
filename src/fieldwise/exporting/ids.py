"""A vocabulary in a graph, with the rules of `encoding/ids.py` on when two texts are one id."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldwise.encoding.column_encoders import FIRST_ID, MISSING, RARE, Vocabulary
from fieldwise.encoding.ids import to_keys
from fieldwise.exporting.graph import Value


def _up_to(limit: int) -> str:
    """A pattern for the whole numbers from 1 to `limit`, which has 19 digits."""
    digits = str(limit)
    lower = [
        f"{digits[:at]}[{int(at == 0)}-{int(digit) - 1}][0-9]{{{len(digits) - at - 1}}}"
        for at, digit in enumerate(digits)
        if digit != "0"
    ]
    return f"(?:[1-9][0-9]{{0,17}}|{'|'.join(lower)}|{digits})"


_WHOLE = f"(?:0|{_up_to(2**63 - 1)}|-{_up_to(2**63)})"


def _spellings(word: str) -> list[str]:
    return ["".join(chars) for chars in itertools.product(*zip(word, word.upper(), strict=True))]


def vocabulary_codes(vocabulary: Vocabulary, texts: Value) -> Value:
    """The code of each of `texts`, which are (N, length)."""
    keys, ids = to_keys(vocabulary.ids)[0], vocabulary.ids.cast(pa.large_string())
    is_whole = pc.match_substring_regex(ids, rf"^(?:{_WHOLE}(?:\.0+)?|(?i:true|false))$")
    is_whole = is_whole.to_numpy(zero_copy_only=False) & pc.string_is_ascii(ids).to_numpy(
        zero_copy_only=False
    )
    spelled = pc.if_else(is_whole, pa.array(keys).cast(ids.type), ids).to_pylist()
    codes, further = FIRST_ID + np.arange(len(ids)), {"": MISSING}
    for number, word in enumerate(["false", "true"]):
        for code in codes[is_whole & (keys == number)]:
            further |= dict.fromkeys(_spellings(word), code)
    if is_whole.any():
        has_zeros = texts.then("RegexFullMatch", pattern=rf"{_WHOLE}\.0+")
        # With a point at its end, each text has a first piece.
        pieces = texts.graph.nodes(
            "StringSplit", 2, texts.then("StringConcat", "."), delimiter=".", maxsplit=1
        )[0]
        stems = pieces.then("Slice", [0], [1], [2]).then(
            "Reshape", texts.then("Shape"), allowzero=1
        )
        texts = has_zeros.choose(stems, texts)
    every = np.array([*spelled, *further], object)
    return texts.look_up(every, np.append(codes, list(further.values())), RARE)
