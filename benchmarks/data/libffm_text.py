"""Encoded rows as libffm text: `label field:feature:1 ...`."""

from pathlib import Path

from benchmarks.data.encoded import Dataset


def libffm_text(dataset: Dataset, split: str, n_rows: int | None = None) -> Path:
    """Return the file of a split, or of its first `n_rows`, writing it on first use."""
    path = dataset.folder / f"{split}{n_rows or ''}.ffm"
    if not path.exists():
        tokens = [f"{field}:{feature}:1" for feature, field in enumerate(dataset.fields.tolist())]
        rows = zip(dataset.labels(split)[:n_rows], dataset.features(split)[:n_rows], strict=True)
        unfinished = path.with_suffix(".part")
        with unfinished.open("w") as file:
            for label, features in rows:
                print(
                    label, " ".join([tokens[feature] for feature in features.tolist()]), file=file
                )
        unfinished.replace(path)
    return path
