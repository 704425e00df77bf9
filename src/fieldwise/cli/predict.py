"""The commands that apply a model to files: `predict`, `recommend` and `evaluate`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from fieldwise.cli import options
from fieldwise.cli.models import load_model, load_recommender, print_json
from fieldwise.files.source import STANDARD_STREAM, Files
from fieldwise.progress import show_progress

if TYPE_CHECKING:
    import numpy as np

    from fieldwise.files.scoring import ScoredBatch
    from fieldwise.training.task import Task

_PREDICTOR = "a classifier or a regressor"
_WRITE_BATCH_ROWS = 1 << 18
_recommender = options.in_panel("For a recommender")
_predictor = options.in_panel(f"For {_PREDICTOR}")
_CANDIDATES_HELP = "A table of the items to choose from."
_ExcludeSeen = Annotated[bool, _recommender("Whether to leave out a user's earlier interactions.")]


@options.accept_files()
def predict(
    model: options.ModelPath,
    files: Files,
    output: options.TableOutput = STANDARD_STREAM,
    keep: options.Keep = None,
    raw: Annotated[bool, typer.Option("--raw", help="Write scores before the link.")] = False,
    interval: Annotated[
        float | None,
        typer.Option(
            help="Also write bounds that hold with this probability, such as 0.9.", metavar="LEVEL"
        ),
    ] = None,
    side_table: options.SideTables = None,
    n_jobs: options.Threads = None,
    quiet: options.Quiet = False,
) -> None:
    """Predict each row, in order: its value, or the positive class's probability.

    With more than two classes, each one's probability comes before the likeliest class.
    """
    if interval is not None and not 0 < interval < 1:
        raise ValueError(f"--interval must be between 0 and 1, such as 0.9, not {interval:g}")
    if interval and raw:
        raise ValueError("--interval bounds predictions, and not the scores of --raw")
    files, side_files = options.parse_side_tables(files, side_table)
    options.check_output(output, model, files, *side_files.values(), may_be_stream=True)
    import pyarrow as pa

    from fieldwise.files.reader import ReadRequest, open_reader
    from fieldwise.files.scoring import check_kept_columns, score_batches
    from fieldwise.files.writing import write_tables
    from fieldwise.kernels.threads import resolve_n_jobs

    fitted, task = load_model(model, side_files, may_be_network=True)
    if interval and fitted.variance is None:
        raise ValueError(f"{model} has no predictive variance: train it with --solver mcmc")
    request = ReadRequest(fitted.encoder, kept=keep or ())

    def tabulate(scored: ScoredBatch) -> pa.Table:
        results = _tabulate_predictions(task, scored.scores, raw)
        if interval:
            results = _tabulate_intervals(task, scored, interval) | results
        check_kept_columns(request.kept, results)
        return pa.table({name: scored.batch.data[name] for name in request.kept} | results)

    show_bar = options.should_show_bar(quiet, output)
    with show_progress(show_bar) as progress, open_reader(files, request) as reader:
        batches = score_batches(fitted, reader, progress, resolve_n_jobs(n_jobs), bool(interval))
        write_tables(output, map(tabulate, batches))


def _tabulate_predictions(task: Task, scores: np.ndarray, raw: bool) -> dict[str, Any]:
    import pyarrow as pa

    link, classes = task.link, task.classes
    values = link.raw_scores(scores) if raw else link.predictions(scores)
    name = "score" if raw else "prediction" if classes is None else "probability"
    if classes is None or link.n_outputs == 1:
        return {name: values if values.ndim == 1 else values[:, -1]}
    names = [f"{name}_{label}" for label in classes.tolist()]
    labels = pa.array(classes).take(values.argmax(axis=1))
    return dict(zip(names, values.T, strict=True)) | {"prediction": labels}


def _tabulate_intervals(task: Task, scored: ScoredBatch, level: float) -> dict[str, Any]:
    from fieldwise.model.variance import compute_interval

    assert scored.variances is not None
    lower, upper = compute_interval(task.link, scored.scores, scored.variances, level)
    if task.classes is None or task.link.n_outputs == 1:
        return {"lower": lower, "upper": upper}
    return {
        f"{name}_{label}": bounds[:, position]
        for position, label in enumerate(task.classes.tolist())
        for name, bounds in [("lower", lower), ("upper", upper)]
    }


@options.accept_files()
def recommend(
    model: options.ModelPath,
    files: Files = None,  # type: ignore[assignment]
    n: Annotated[int, typer.Option("--top", "-n", help="Items for each user.", min=1)] = 10,
    output: options.TableOutput = STANDARD_STREAM,
    candidates: Annotated[str | None, options.file_option(_CANDIDATES_HELP)] = None,
    context: Annotated[
        list[str] | None, typer.Option(help="A value for all users.", metavar="COLUMN=VALUE")
    ] = None,
    side_table: options.SideTables = None,
    n_jobs: options.Threads = None,
    quiet: options.Quiet = False,
    user: Annotated[
        list[str] | None, _recommender("A user, instead of files.", metavar="ID")
    ] = None,
    similar_to: Annotated[
        list[str] | None, _recommender("List the items most like this one instead.", metavar="ID")
    ] = None,
    interactions: Annotated[
        str | None, _recommender("Fresh interactions, to use with no refit.", metavar="FILE")
    ] = None,
    exclude_seen: _ExcludeSeen = True,
    exclude: Annotated[
        str | None, _predictor("Pairs to leave out, by the tables' first columns.", metavar="FILE")
    ] = None,
    label: Annotated[str | None, _predictor("The class to rank by.")] = None,
) -> None:
    """List the best items for each user in the files; without files, for all of a recommender's.

    A classifier or a regressor needs each of its columns in the files, --candidates or --context.
    """
    files, side_files = options.parse_side_tables(files, side_table)
    users = files if files.paths else None
    items, fresh, excluded = (
        options.with_dialect(files, path) for path in (candidates, interactions, exclude)
    )
    inputs = model, users, items, fresh, excluded, *side_files.values()
    options.check_output(output, *inputs, may_be_stream=True)
    import pyarrow as pa

    from fieldwise.files.writing import write_tables
    from fieldwise.kernels.threads import resolve_n_jobs
    from fieldwise.persistence.inference import RecommenderFileError
    from fieldwise.recommend.retrieval import rank_by_prediction

    context_values, n_threads = _parse_context(context), resolve_n_jobs(n_jobs)
    if sum(map(bool, [users, user, similar_to])) > 1:
        raise ValueError("give only one of a file of users, --user and --similar-to")
    with show_progress(options.should_show_bar(quiet), "Making lists"):
        try:
            fitted, task = load_model(model, side_files)
        except RecommenderFileError:
            options.refuse("a recommender", exclude=exclude, label=label)
            request = load_recommender(model, side_files, n_threads)
            if similar_to:
                options.refuse("--similar-to", context=context, interactions=fresh)
                columns = request.similar_items(similar_to, n, items)
            else:
                columns = request.recommend(
                    users or user, n, items, exclude_seen, context_values, fresh
                )
        else:
            options.refuse(_PREDICTOR, user=user, similar_to=similar_to, interactions=fresh)
            if users is None or items is None:
                raise ValueError(f"{_PREDICTOR} needs a file of users, and --candidates")
            classes, label = task.classes, _parse_label(label, task)
            columns = rank_by_prediction(
                fitted, classes, users, items, n, excluded, context_values, label, n_threads
            )
    table = pa.table(columns)
    starts = range(0, len(table) + 1, _WRITE_BATCH_ROWS)  # an empty table still gets its header
    write_tables(output, [table[start : start + _WRITE_BATCH_ROWS] for start in starts])


def _parse_context(pairs: list[str] | None) -> dict[str, str]:
    context = {}
    for pair in pairs or []:
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise ValueError(f"--context must be like daytime=morning, not {name!r}")
        context[name] = value
    return context


def _parse_label(text: str | None, task: Task) -> Any:
    """Return the class that prints as `text`, or else `text` itself."""
    classes = [] if task.classes is None else task.classes.tolist()
    return {str(label): label for label in classes}.get(str(text), text)


@options.accept_files()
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
    candidates: Annotated[str | None, _recommender(_CANDIDATES_HELP, metavar="FILE")] = None,
    exclude_seen: _ExcludeSeen = True,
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
    files, side_files = options.parse_side_tables(files, side_table)
    from fieldwise.kernels.threads import resolve_n_jobs
    from fieldwise.persistence.inference import RecommenderFileError

    n_threads = resolve_n_jobs(n_jobs)
    try:
        fitted, task = load_model(model, side_files, may_be_network=True)
    except RecommenderFileError:
        options.refuse("a recommender", target=target, weight=weight)
        k, items = k or 10, options.with_dialect(files, candidates)
        with show_progress(options.should_show_bar(quiet), "Measuring"):
            request = load_recommender(model, side_files, n_threads)
            metrics = request.evaluate(files, k, items, exclude_seen, known_only, by_context)
        if not as_json:
            count = {"lists": metrics.pop("lists")}
            metrics = count | {f"{name}@{k}": value for name, value in metrics.items()}
    else:
        options.refuse(
            _PREDICTOR,
            top=k,
            candidates=candidates,
            no_exclude_seen=not exclude_seen,
            known_only=known_only,
            by_context=by_context,
        )
        from fieldwise.estimators.evaluation import evaluate_files

        with show_progress(options.should_show_bar(quiet)) as progress:
            metrics = evaluate_files(fitted, task, files, target, weight, progress, n_threads)
    if as_json:
        print_json(metrics)
    else:
        _print_metrics(metrics)


def _print_metrics(metrics: dict[str, float]) -> None:
    from fieldwise.estimators.summary import align_lines

    texts = {
        name: f"{value:,}" if name in ("rows", "lists") else f"{value:.6g}"
        for name, value in metrics.items()
    }
    print(*(line.strip() for line in align_lines(texts)), sep="\n")
