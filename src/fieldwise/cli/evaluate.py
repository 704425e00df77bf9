"""`fieldwise evaluate`."""

from fieldwise.cli import options, recommend
from fieldwise.cli.models import stored_model
from fieldwise.cli.outputs import print_json
from fieldwise.files.source import Files
from fieldwise.progress import showing_progress


@options.reads_files
def evaluate(
    model: options.ModelPath,
    files: Files,
    target: options.Target = None,
    weight: options.Weight = None,
    side_table: options.SideTables = None,
    n_jobs: options.Threads = None,
    as_json: options.AsJson = False,
    quiet: options.Quiet = False,
    k: recommend.Length = 10,
    exclude_seen: recommend.ExcludeSeen = True,
    known_only: recommend.KnownOnly = False,
    by_context: recommend.ByContext = False,
) -> None:
    """Measure a model on labelled rows: log loss, AUC and accuracy, or RMSE, MAE and R².

    The target is the column that the model was trained on, unless you name another. A recommender
    is measured on held-out interactions: precision, recall, NDCG and MAP.
    """
    files, sides = options.with_side_files(files, side_table)
    import numpy as np

    from fieldwise.estimators.from_files import labelled_request
    from fieldwise.estimators.metrics import metrics
    from fieldwise.estimators.stored import RecommenderFileError
    from fieldwise.files.reader import Reader
    from fieldwise.files.scoring import scored_batches
    from fieldwise.kernels.threads import thread_count

    try:
        fitted, task = stored_model(model, sides, may_be_network=True)
    except RecommenderFileError:
        if target or weight:
            raise ValueError("--target and --weight do not go with a recommender") from None
        flags = (exclude_seen, known_only, by_context)
        _print(recommend.ranking_figures(model, files, sides, n_jobs, k, *flags), as_json)
        return
    with showing_progress(options.shows_bar(quiet)) as progress, files.opened() as found:
        reader = Reader(found, files, labelled_request(fitted.encoder, task, target, weight))
        batches = scored_batches(fitted, reader, progress, thread_count(n_jobs))
        parts = [(one.scores, one.rows.y, one.rows.weights) for one in batches if len(one.scores)]
    if not parts:
        raise ValueError(f"{reader.name} has no rows")
    scores, y, weights = zip(*parts, strict=True)
    figures = metrics(
        task, np.concatenate(scores), np.concatenate(y), np.concatenate(weights) if weight else None
    )
    _print(figures, as_json)


def _print(figures: dict[str, float], as_json: bool) -> None:
    from fieldwise.estimators.summary import aligned

    if as_json:
        print_json(figures)
    else:
        texts = {
            name: f"{value:,}" if name in ("rows", "lists") else f"{value:.6g}"
            for name, value in figures.items()
        }
        print(*(line.strip() for line in aligned(texts)), sep="\n")
