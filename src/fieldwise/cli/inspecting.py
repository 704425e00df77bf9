"""`fieldwise inspect`."""

from fieldwise.cli.describing import description
from fieldwise.cli.options import AsJson, ModelPath
from fieldwise.cli.outputs import print_json


def inspect(model: ModelPath, as_json: AsJson = False) -> None:
    """Show a model's settings, fields and size."""
    from fieldwise import load
    from fieldwise.estimators.summary import align_lines

    estimator = load(model)
    facts = description(estimator, model)
    if as_json:
        print_json(facts)
        return
    settings = {name: f"{value!r:.80}" for name, value in facts["settings"].items()}
    sizes = {"weights": f"{facts['n_weights']:,}", "file": f"{facts['file_bytes']:,} bytes"}
    print(estimator.summary(), "Size", *align_lines(sizes), sep="\n")
    if settings:
        print("Settings", *align_lines(settings), sep="\n")
