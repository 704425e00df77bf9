"""Matplotlib plots. Each draws on `ax`, or on a new figure sized to fit, and returns the axes."""

import unicodedata
from functools import cache
from typing import Any

import numpy as np

try:
    import matplotlib.pyplot as plt
    from matplotlib import font_manager
    from matplotlib.axes import Axes
    from matplotlib.ticker import MaxNLocator
except ModuleNotFoundError:
    raise ModuleNotFoundError("plots need matplotlib: pip install 'fieldwise[plot]'") from None

_BLUE, _ORANGE, _GREY = "#2a6fb0", "#d9711c", "#666666"
_NAME_WIDTH, _CELL_WIDTH = 28, 22


def draw_learning_curve(
    history: list[dict[str, float]], best: int, loss_name: str, unit: str, ax: Axes | None
) -> Axes:
    """Draw the losses after each `unit` of training, and mark the `best` iteration."""
    ax = ax or _make_axes(6.4, 4)
    for name, colour in [("train", _BLUE), ("validation", _ORANGE)]:
        if entries := [entry for entry in history if f"{name}_loss" in entry]:
            epochs = [entry["epoch"] for entry in entries]
            losses = [entry[f"{name}_loss"] for entry in entries]
            marker = "o" if len(entries) < 30 else None
            ax.plot(epochs, losses, color=colour, marker=marker, markersize=4, label=name)
    if best < len(history):
        ax.axvline(best, color=_GREY, linestyle=":", label=f"kept {unit}")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel=unit, ylabel=loss_name)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    return ax


def draw_heat_map(names: list[str], strengths: np.ndarray, n: int, ax: Axes | None) -> Axes:
    """Draw the interaction `strengths` among the `n` fields whose totals are largest."""
    _check_count(n)
    shown = np.sort(np.argsort(-strengths.sum(axis=1), kind="stable")[:n])
    side = 3 + 0.16 * len(shown) + 0.07 * min(_NAME_WIDTH, max(len(names[at]) for at in shown))
    ax = ax or _make_axes(side + 1.2, side)
    square = np.ma.masked_array(strengths[np.ix_(shown, shown)], np.eye(len(shown), dtype=bool))
    colours = plt.get_cmap("Blues").with_extremes(bad="#eeeeee")
    image = ax.imshow(square, cmap=colours, vmin=0, vmax=strengths.max() or 1, aspect="auto")
    labels = [_shorten(names[at], _NAME_WIDTH) for at in shown]
    style = _choose_text_style(labels)
    style["fontsize"] = _fit_font_size(ax, len(shown))
    ax.set_yticks(range(len(shown)), labels, **style)
    ax.set_xticks(range(len(shown)), labels, rotation=90, **style)
    if len(shown) < len(names):
        ax.set_title(f"The {len(shown)} of {len(names):,} fields that interact most")
    ax.figure.colorbar(image, ax=ax, aspect=35, pad=0.02, label="mean effect on the raw score")
    return ax


def draw_waterfall(
    steps: list[tuple[str, str | None]],
    values: np.ndarray,
    baseline: float,
    score_name: str,
    n: int,
    ax: Axes | None,
) -> Axes:
    """Draw the `n` largest Shapley `values`, and the sum of the rest, from baseline to score.

    `steps` has each value's name, and its cell as text if that is known.
    """
    _check_count(n)
    order = np.argsort(-np.abs(values), kind="stable")
    shown, rest = np.split(order, [len(order) if len(order) <= n + 1 else n])
    names = [
        _shorten(name, _NAME_WIDTH) + ("" if cell is None else f" = {_shorten(cell, _CELL_WIDTH)}")
        for name, cell in (steps[at] for at in shown)
    ]
    deltas = values[shown]
    if len(rest):
        names.append(f"{len(rest):,} others")
        deltas = np.append(deltas, values[rest].sum())
    ends, positions = baseline + np.cumsum([0, *deltas]), np.arange(len(deltas) + 2)
    ax = ax or _make_axes(5.5 + 0.07 * max(map(len, names)), 1.2 + 0.3 * len(positions))
    font_size = _fit_font_size(ax, len(positions))
    ax.barh(positions[1:-1], deltas, 0.7, ends[:-1], color=np.where(deltas > 0, _ORANGE, _BLUE))
    ax.vlines(ends, positions[:-1], positions[1:], color=_GREY, linewidth=0.7)
    ax.plot(ends[[0, -1]], positions[[0, -1]], "o", color="black", markersize=5)
    # Show three significant digits of the largest step.
    digits = int(np.clip(2 - np.floor(np.log10(np.abs(deltas).max() or 1)), 0, 12))
    annotations = [f"{ends[0]:,.{digits}f}", *(f"{step:+,.{digits}f}" for step in deltas)]
    annotations.append(f"{ends[-1]:,.{digits}f}")
    rights = [ends[0], *np.maximum(ends[:-1], ends[1:]), ends[-1]]
    for annotation, right, position in zip(annotations, rights, positions, strict=True):
        ax.annotate(
            annotation,
            (right, position),
            (5, 0),
            textcoords="offset points",
            va="center",
            size=font_size,
        )
    ax.set_yticks(
        positions, ["baseline", *names, "this row"], fontsize=font_size, **_choose_text_style(names)
    )
    extent = np.ptp(ends) or 1
    ax.set(
        xlim=(ends.min() - 0.04 * extent, ends.max() + 0.2 * extent),
        ylim=(positions[-1] + 0.6, -0.6),
    )
    title = _shorten(score_name, 60)
    ax.set_xlabel(title, **_choose_text_style([title]))
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right", "left"]].set_visible(False)
    return ax


def _check_count(n: int) -> None:
    if n < 1:
        raise ValueError(f"n must be at least 1, not {n!r}")


def _make_axes(width: float, height: float) -> Axes:
    return plt.subplots(figsize=(width, height), layout="constrained")[1]


def _fit_font_size(ax: Axes, n_labels: int) -> float:
    """Return a font size at which the labels of the y axis do not overlap."""
    points = ax.bbox.height * 72 / ax.figure.dpi
    return float(np.clip(0.7 * points / n_labels, 3, plt.rcParams["font.size"]))


def _shorten(text: str, width: int) -> str:
    """Elide the middle of a long text, since names often differ only at the end."""
    if len(text) >= 4 * width:  # spare the font search for characters that will not be shown
        text = text[: 2 * width] + text[-width:]
    text = "".join(map(_make_drawable, text))
    n_wide = sum(unicodedata.east_asian_width(char) in "WF" for char in text)
    n_kept = width * len(text) // max(1, len(text) + n_wide)
    if len(text) <= n_kept:
        return text
    return text[: n_kept * 2 // 3] + "…" + text[-(n_kept // 3) :]


def _make_drawable(char: str) -> str:
    """Escape a character that no installed font has, which would be drawn as an empty box."""
    if char.isprintable() and (char.isascii() or _find_font_family(char)):
        return char
    return char.encode("unicode_escape").decode()


@cache
def _find_font_family(char: str) -> str | None:
    fonts = sorted(font_manager.fontManager.ttflist, key=lambda font: "Sans" not in font.name)
    for font in fonts:
        is_plain = font.style == "normal" and font.weight == 400 and "Last Resort" not in font.name
        if is_plain and "Mono" not in font.name and _has_glyph(font.fname, char):
            return font.name
    return None


def _has_glyph(font_file: str, char: str) -> bool:
    return bool(font_manager.get_font(font_file).get_char_index(ord(char)))


def _choose_text_style(texts: list[str]) -> dict[str, Any]:
    """Return text properties that draw `texts` literally: with fallback fonts, and no mathtext."""
    default_font = font_manager.findfont(font_manager.FontProperties())
    missing = sorted(
        {char for text in texts for char in text if not _has_glyph(default_font, char)}
    )
    fallbacks = dict.fromkeys(filter(None, map(_find_font_family, missing)))
    families = [*plt.rcParams["font.family"], *fallbacks]
    return {"parse_math": False, "usetex": False, "family": families}
