"""A fitted model in a few lines of text."""

from html import escape
from typing import Self

from fieldwise.encoding.tables import format_names
from fieldwise.training.job import Fit
from fieldwise.training.task import Task

_MAX_COLUMNS = 100


class Summary(str):
    """Text that shows as itself at a prompt, and as tables in a notebook."""

    html: str

    @classmethod
    def from_facts(cls, estimator: str, facts: dict[str, str], encodings: dict[str, str]) -> Self:
        """`encodings` tell how each column was encoded."""
        columns = dict(list(encodings.items())[:_MAX_COLUMNS])
        if len(encodings) > _MAX_COLUMNS:
            columns["..."] = f"and {len(encodings) - _MAX_COLUMNS:,} more"
        summary = cls("\n".join([estimator, *align_lines(facts), "Columns", *align_lines(columns)]))
        summary.html = (
            # The classes keep notebooks from reading text between two `$` as a formula.
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{escape(estimator)}</b>'
            f"{_as_table(facts)}<details{' open' * (len(columns) <= 12)}>"
            f"<summary>{len(encodings):,} columns</summary>{_as_table(columns)}</details></div>"
        )
        return summary

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


_LABELS = {"share of target rates": "target-encoding weight"}
"""For the keys of `Fit.chosen` that do not read well; they are fixed by the model file."""


def summarise(estimator: str, fit: Fit, task: Task, **first_facts: str) -> Summary:
    """The summary of a classifier or a regressor whose class is named `estimator`."""
    weights, link = fit.model.weights, fit.model.link
    sizes = [f"{weights.n_features:,} features in {weights.n_fields:,} fields"]
    if weights.n_factors:
        sizes.append(f"{weights.n_factors} factors")
    if weights.pairs.n_keys:
        sizes.append(f"{weights.pairs.n_keys:,} pair weights")
    if crosses := fit.model.crosses:
        sizes.append(
            f"{len(crosses.weights):,} weights in {len(crosses.columns)} crosses of columns"
        )
    if trees := fit.model.trees:
        sizes.append(f"{len(trees.columns):,} trees")
    settings = [
        f"{_LABELS.get(name, name)} {value:.3g}"
        for name, value in fit.chosen.items()
        if isinstance(value, float)
    ]
    if fit.history:  # an imported model has none
        stage = f"epoch {fit.best_iteration} of {len(fit.history)}"
        settings.insert(0, f"{len(fit.history)} sweeps" if fit.model.variance else stage)
    facts = first_facts | {
        "model": ", ".join([fit.model.formula_name, *sizes]),
        "solver": ", ".join([fit.solver, *settings]),
    }
    if task.classes is not None:
        facts["classes"] = format_names(task.classes.tolist())
    for name, value in (fit.history[fit.best_iteration - 1] if fit.history else {}).items():
        if name.startswith(("train", "validation")):
            label = name.replace("_", " ").replace("loss", link.loss_name)
            facts[label.replace("auc", "AUC")] = f"{value:.5g}"
    if rows := fit.chosen.get("validation"):
        facts["validated on"] = str(rows)
    return Summary.from_facts(estimator, facts, fit.model.encoder.describe())


def _as_table(facts: dict[str, str]) -> str:
    left = 'style="text-align: left"'
    rows = (
        f"<tr><th {left}>{escape(name)}</th><td {left}>{escape(text)}</td></tr>"
        for name, text in facts.items()
    )
    return f"<table>{''.join(rows)}</table>"


def align_lines(facts: dict[str, str]) -> list[str]:
    # Control characters in a name must not reach a terminal.
    names = [name if name.isprintable() else repr(name) for name in facts]
    width = min(40, max(map(len, names)))
    return [f"  {name:<{width}}  {text}" for name, text in zip(names, facts.values(), strict=True)]
