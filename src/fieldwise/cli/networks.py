"""What `fieldwise train` needs for `--model fnn` and `--model deepfm`."""

from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from fieldwise.cli.options import in_panel, refuse

_network = in_panel("Networks (--model fnn or deepfm)")
Start = Annotated[Path | None, _network("Take this model's embeddings.", metavar="MODEL")]
Pretrain = Annotated[bool | None, _network("Whether embeddings start from an FM's.")]
HiddenLayers = Annotated[str | None, _network("Their sizes, such as 128,64.", metavar="SIZES")]
FreezeEmbeddings = Annotated[bool | None, _network("Whether to keep the FM's embeddings fixed.")]
Dropout = Annotated[float | None, _network("The share of units left out of each training row.")]
BatchSize = Annotated[int | None, _network("Rows in one step.")]
Device = Annotated[str | None, _network("Where PyTorch trains: cpu, or such as cuda.")]

_PREFIXES = {"fnn": "FNN", "deepfm": "DeepFM"}
_ONLY_FOR_NETWORKS = {
    "fm",
    "pretrain",
    "hidden_layers",
    "freeze_embeddings",
    "dropout",
    "batch_size",
    "device",
}
_NOT_FOR_NETWORKS = {
    "solver",
    "l1",
    "l2",
    "fit_linear",
    "user_history",
    "checkpoint",
    "continue_from",
}


def estimators_for(given: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The classifier's type, the regressor's, and the `given` options as those take them."""
    from fieldwise.encoding.tables import format_names
    from fieldwise.model.terms import TERMS

    if (model := given.get("model", "auto")) not in (models := ["auto", *TERMS, *_PREFIXES]):
        raise ValueError(f"model must be one of {format_names(models)}, not {model!r}")
    prefix = _PREFIXES.get(model)
    idle = given.keys() & (_NOT_FOR_NETWORKS if prefix else _ONLY_FOR_NETWORKS)
    subject = f"--model {model}" + ("" if prefix else ": it needs --model fnn or deepfm")
    refuse(subject, **dict.fromkeys(idle, True))
    if prefix:
        import_module("fieldwise.nn").require_torch()
        import_module("fieldwise.nn.devices").checked_device(given.get("device", "cpu"))
    if path := given.get("fm"):
        from fieldwise import load
        from fieldwise.estimators.exchange import fm_estimator

        start = fm_estimator(load(path))
        given = given | {"fm": start}
        if loss := start.get_params().get("loss"):
            given.setdefault("loss", loss)
    if text := given.get("hidden_layers"):
        try:
            given = given | {"hidden_layers": tuple(map(int, text.split(",")))}
        except ValueError:
            raise ValueError(f"--hidden-layers must be like 128,64, not {text!r}") from None
    module = import_module("fieldwise.nn" if prefix else "fieldwise")
    kinds = [getattr(module, (prefix or "FM") + task) for task in ("Classifier", "Regressor")]
    return kinds[0], kinds[1], given
