"""Seeded damage to a file's bytes."""

import numpy as np

_INSERTS = [b"\0", b"\n", b"\r", b" ", b":", b"-", b"e", b".", b"#", b'"', b",", b"\xff" * 4]
_INSERTS += [b"9" * 25, b"nan", b"1e999", b"\xff\xff\xff\x7f"]


def mutations(content, count, seed=0):
    """Copies with a few bytes changed, inserted, removed or cut off, often near the start."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        mutated = bytearray(content)
        for _ in range(rng.integers(1, 4)):
            at = int(len(mutated) * rng.random() ** 3)
            insert = _INSERTS[rng.integers(len(_INSERTS))]
            n_removed, added = [
                (1, rng.bytes(1)),
                (0, insert),
                (len(insert), insert),
                (rng.integers(1, 20), b""),
                (len(mutated) * (rng.random() < 0.3), b""),
            ][rng.integers(5)]
            mutated[at : at + n_removed] = added
        yield bytes(mutated)
