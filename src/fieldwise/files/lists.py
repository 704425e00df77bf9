"""Refuse overlong lists: FFM's and Poly2's time for a row grows with the square of its length."""

from collections.abc import Collection

import pyarrow.compute as pc

from fieldwise.encoding.tables import contiguous, is_list, is_text, split_lists
from fieldwise.files.batch import Batch

MAX_LIST_LENGTH = 10_000


def check_list_lengths(batch: Batch, names: Collection[str], text_lists: Collection[str]) -> None:
    """Of the columns `names`, those in `text_lists` are lists even if they hold text."""
    for name in names:
        cells = batch.data[name]
        if name in text_lists and is_text(cells.type):
            cells = contiguous(cells)
            if (pc.max(pc.binary_length(cells)).as_py() or 0) >= MAX_LIST_LENGTH:
                cells = split_lists(cells)
        if is_list(cells.type):
            lengths = pc.list_value_length(cells)
            if (row := pc.index(pc.greater(lengths, MAX_LIST_LENGTH), True).as_py()) >= 0:
                problem = f"has {lengths[row].as_py():,} ids, and the limit is {MAX_LIST_LENGTH:,}"
                raise batch.error(row, f"the list {problem}", name)
