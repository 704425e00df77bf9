"""`fieldwise evaluate`."""

from typing import Annotated

from fieldwise.cli import options, recommend
from fieldwise.cli.models import recommender_request, stored_model
from fieldwise.cli.outputs import print_json
from fieldwise.files.source import Files
from fieldwise.progress import show_progress

_recommender = options.in_panel("For a recommender")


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
    k: Annotated[
        int | None, _recommender("The length of the lists; by default 10.", "--top", "-k", min=1)
    ] = None,
    candidates: Annotated[
        str | None, _recommender("A table of the items to choose from.", metavar="FILE")
    ] = None,
    exclude_seen: recommend.ExcludeSeen = True,
    known_only: Annotated[
        bool, _recommender("Count only users and items that were trained on.", "--known-only")
    ] = False,
    by_context: Annotated[
        bool, _recommender("Make a list for each user and context.", "--by-context")
    ] = False,
) -> None:
    """Measure a model on labelled rows: log loss, AUC and accuracy, or RMSE, MAE and R².

    The target is the column that the model was trained on, unless you name another. A recommender
    is measured on held-out interactions: precision, recall, NDCG and MAP.
    """
    files, sides = options.with_side_files(files, side_table)
    from fieldwise.kernels.threads import resolve_n_jobs
    from fieldwise.persistence.inference import RecommenderFileError

    try:
        fitted, task = stored_model(model, sides, may_be_network=True)
    except RecommenderFileError:
        options.refuse("a recommender", target=target, weight=weight)
        with show_progress(options.shows_bar(quiet), "Measuring"):
            request = recommender_request(model, sides, n_jobs)
            offered = options.other_file(files, candidates)
            figures = request.evaluate(
                files, k or 10, offered, exclude_seen, known_only, by_context
            )
        if not as_json:
            figures = {"lists": figures.pop("lists")} | {
                f"{name}@{k or 10}": value for name, value in figures.items()
            }
    else:
        options.refuse(
            recommend.PREDICTOR,
            top=k,
            candidates=candidates,
            no_exclude_seen=not exclude_seen,
            known_only=known_only,
            by_context=by_context,
        )
        from fieldwise.estimators.evaluation import evaluate_files

        with show_progress(options.shows_bar(quiet)) as progress:
            n_threads = resolve_n_jobs(n_jobs)
            figures = evaluate_files(fitted, task, files, target, weight, progress, n_threads)
    _print(figures, as_json)


def _print(figures: dict[str, float], as_json: bool) -> None:
    from fieldwise.estimators.summary import align_lines

    if as_json:
        print_json(figures)
    else:
        texts = {
            name: f"{value:,}" if name in ("rows", "lists") else f"{value:.6g}"
            for name, value in figures.items()
        }
        print(*(line.strip() for line in align_lines(texts)), sep="\n")
