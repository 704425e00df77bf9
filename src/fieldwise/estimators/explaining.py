"""The estimators' methods for explaining and plotting a fitted model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.estimators.frames import frame_like
from fieldwise.estimators.scoring import RowScorer
from fieldwise.explaining import reports
from fieldwise.explaining.reports import Output
from fieldwise.kernels.rows import Rows
from fieldwise.kernels.threads import resolve_n_jobs
from fieldwise.serving.matrix_rows import MatrixRowEncoder


class ExplainingMethods(RowScorer):
    def explain(
        self,
        X: Any,
        *,
        background: Any = None,
        label: Any = None,
        by: str | None = None,
        side_tables: Any = None,
    ) -> Any:
        """Exact Shapley values: a table with a column for each input column, then "(baseline)".

        Each row of it sums to that row's `raw_score`. Past two classes, and without a `label`, the
        result is a dict of such tables by class.

        Parameters
        ----------
        background : rows, optional
            What `X` is compared with, in the place of the training rows. The baseline is their
            mean raw score.
        label : optional
            The class whose score to explain.
        by : "column" or "field"
            "field" sums a matrix's columns by field, and lists a side table's columns apart. It is
            the default for libffm files.
        side_tables : dict, optional
            In the place of the model's, for `X` and `background`.
        """
        model = self._model_with(side_tables)
        output, data = self._output(label), self._rows(X)
        explainer = reports.get_explainer(model, self._background(background), by)
        values = explainer.explain(data, resolve_n_jobs(self.n_jobs))

        def table(output: Output) -> Any:
            return frame_like(
                X, reports.tabulate_shapley_values(explainer, values, output), keep_index=True
            )

        if output:
            return table(output)
        labels = np.asarray(self._task.classes).tolist()
        return {label: table(Output(position)) for position, label in enumerate(labels)}

    def explain_pairs(self, row: Any, *, background: Any = None, label: Any = None) -> Any:
        """The parts of one row's raw score, largest first: a table of `first`, `second`, `value`.

        A pair's part is what its two columns add together beyond what each adds alone. Lines with
        no `second` hold the rest of a column's Shapley value, and lastly the baseline. Past two
        classes, `label` defaults to the predicted one.
        """
        encoded, _, output = self._one_row(row, label)
        model = self._fitted.model
        return frame_like(
            row, reports.explain_row_pairs(model, encoded, self._background(background), output)
        )

    def field_importances(
        self, X: Any, *, background: Any = None, label: Any = None, by: str | None = None
    ) -> Any:
        """The mean size of each column's Shapley values in `X`: `field`, `importance`, best first.

        Past two classes, and without a `label`, it is also the mean over classes.
        """
        explainer = reports.get_explainer(self._fitted.model, self._background(background), by)
        importances = reports.Importances(explainer, self._output(label))
        importances.add(self._rows(X))
        return frame_like(X, importances.columns())

    def interaction_strengths(self, X: Any, *, background: Any = None, label: Any = None) -> Any:
        """The mean size of each pair of columns' part in `X`: see `explain_pairs`.

        A square table, whose first column "(field)" names the rows; in pandas that is the index.
        """
        columns = reports.tabulate_strengths(*self._strengths(X, background, label))
        return frame_like(X, columns, index=reports.FIELD)

    def strongest_pairs(self, X: Any, n: int = 20, *, min_rows: int = 1, label: Any = None) -> Any:
        """The `n` pairs of values in `X` that move the score most: `pair`, `effect`, `rows`.

        A pair is named like `user=7 × genre=Drama`. Its effect is on the raw score, beyond what
        either value does alone. Pairs in fewer than `min_rows` rows are left out.
        """
        model, classes, output = self._fitted.model, self._task.classes, self._output(label)
        return frame_like(
            X, reports.find_strongest_pairs(model, classes, self._rows(X), n, min_rows, output)
        )

    def plot_learning_curve(self, ax: Any = None) -> Any:
        """Draw the loss after each epoch, and return the axes. Plots need the extra `plot`."""
        from fieldwise.plots import draw_learning_curve

        fit = self._fitted
        if not fit.history:
            raise ValueError("an imported model has no history of training to plot")
        unit = "sweep" if fit.solver in ("mcmc", "als") else "epoch"
        return draw_learning_curve(
            fit.history, fit.best_iteration, fit.model.link.loss_name, unit, ax
        )

    def plot_interactions(
        self, X: Any, ax: Any = None, *, background: Any = None, label: Any = None, n: int = 40
    ) -> Any:
        """Draw `interaction_strengths` as a heat map of the `n` columns that interact most."""
        from fieldwise.plots import draw_heat_map

        return draw_heat_map(*self._strengths(X, background, label), n, ax)

    def plot_waterfall(
        self, row: Any, ax: Any = None, *, background: Any = None, label: Any = None, n: int = 12
    ) -> Any:
        """Draw how one row's `n` largest Shapley values lead from the baseline to its raw score."""
        from fieldwise.plots import draw_waterfall

        encoded, cells, output = self._one_row(row, label)
        explainer = reports.get_explainer(self._fitted.model, self._background(background), None)
        values = output.sign * explainer.explain_rows(encoded)[:, output.position, 0]
        steps = [(name, cells.get(name)) for name in explainer.groups.names]
        baseline = output.sign * explainer.baseline[output.position]
        return draw_waterfall(steps, values, baseline, self._score_name(output), n, ax)

    def _rows(self, X: Any) -> Any:
        return self._prepared(X, self._fitted.model.encoder)

    def _background(self, rows: Any) -> Any:
        try:
            return None if rows is None else self._rows(rows)
        except (TypeError, ValueError) as error:
            raise ValueError(f"background: {error}") from None

    def _output(self, label: Any) -> Output | None:
        return reports.select_output(self._task.classes, label)

    def _strengths(self, X: Any, background: Any, label: Any) -> tuple[list[str], np.ndarray]:
        model, data = self._fitted.model, self._rows(X)
        return reports.compute_interaction_strengths(
            model, data, self._background(background), self._output(label)
        )

    def _one_row(self, row: Any, label: Any) -> tuple[Rows, dict[str, str], Output]:
        """A row as `predict_one` takes it, or a table of one: encoded, as text, and its output."""
        model, cells = self._fitted.model, {}
        encoder, with_fields = model.encoder, model.weights.term.uses_fields
        is_single = isinstance(row, Mapping) or getattr(row, "ndim", None) == 1
        if not isinstance(encoder, TableEncoder) and (is_single or _is_numbers(row)):
            entries = MatrixRowEncoder(encoder, with_fields).encode(row)
            encoded = Rows(np.array([0, len(entries[0])]), *entries)
        else:
            data = self._rows([dict(row)] if is_single else row)
            if data.shape[0] != 1:
                raise ValueError(f"expected one row, and got {data.shape[0]:,}")
            encoded = encoder.encode_span(data, (0, 1), with_fields)
            if isinstance(encoder, TableEncoder):
                cells = {name: _as_text(cell) for name, cell in data.to_pylist()[0].items()}
        likeliest = int(np.argmax(model.score_rows(encoded)))
        return encoded, cells, self._output(label) or Output(likeliest)

    def _score_name(self, output: Output) -> str:
        link, classes = self._fitted.model.link, self._task.classes
        if classes is None:
            name = self._task.target or "prediction"
            return f"log of {name}" if link.loss == "poisson" else name
        if link.n_outputs > 1:
            return f"raw score of class {classes[output.position]}"
        return (
            f"{'probit' if link.is_probit else 'log odds'} of class {classes[int(output.sign > 0)]}"
        )


def _is_numbers(row: Any) -> bool:
    return isinstance(row, list | tuple) and np.ndim(row) == 1


def _as_text(cell: Any) -> str:
    if isinstance(cell, list):
        return ", ".join(map(_as_text, cell)) or "(missing)"
    if cell is None or cell == "" or cell != cell:
        return "(missing)"
    return f"{cell:.6g}" if isinstance(cell, float) and not cell.is_integer() else str(cell)
