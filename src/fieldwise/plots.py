"""Plots by matplotlib. Each draws on `ax`, or on a new figure of a fitting size, and returns it."""

import unicodedata
from functools import cache
from typing import Any

import numpy as np

try:
    import matplotlib.pyplot as plt
    from matplotlib import font_manager
    from matplotlib.ticker import MaxNLocator
except ModuleNotFoundError:
    raise ModuleNotFoundError("plots need matplotlib: pip install 'fieldwise[plot]'") from None

_BLUE, _ORANGE, _GREY = "#2a6fb0", "#d9711c", "#666666"
_NAME_WIDTH, _CELL_WIDTH = 28, 22


def draw_learning_curve(
    history: list[dict[str, float]], best: int, loss_name: str, unit: str, ax: Any
) -> Any:
    ax = ax or _new_axes(6.4, 4)
    for name, colour in [("train", _BLUE), ("validation", _ORANGE)]:
        if entries := [entry for entry in history if f"{name}_loss" in entry]:
            epochs, losses = zip(
                *((one["epoch"], one[f"{name}_loss"]) for one in entries), strict=True
            )
            marker = "o" if len(entries) < 30 else None
            ax.plot(epochs, losses, color=colour, marker=marker, markersize=4, label=name)
    if best < len(history):
        ax.axvline(best, color=_GREY, linestyle=":", label=f"kept {unit}")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel=unit, ylabel=loss_name)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    return ax


def draw_heat_map(names: list[str], strengths: np.ndarray, n: int, ax: Any) -> Any:
    shown = np.sort(np.argsort(-strengths.sum(axis=1), kind="stable")[: _checked(n)])
    side = 3 + 0.16 * len(shown) + 0.07 * min(_NAME_WIDTH, max(len(names[at]) for at in shown))
    ax = ax or _new_axes(side + 1.2, side)
    square = np.ma.masked_array(strengths[np.ix_(shown, shown)], np.eye(len(shown), dtype=bool))
    colours = plt.get_cmap("Blues").with_extremes(bad="#eeeeee")
    image = ax.imshow(square, cmap=colours, vmin=0, vmax=strengths.max() or 1, aspect="auto")
    labels = [_shortened(names[at], _NAME_WIDTH) for at in shown]
    style = _style_for(labels) | {"fontsize": _font_size(ax, len(shown))}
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
    ax: Any,
) -> Any:
    """`steps` has each value's name, and its cell as text if that is known."""
    order = np.argsort(-np.abs(values), kind="stable")
    shown, rest = np.split(order, [len(order) if len(order) <= _checked(n) + 1 else n])
    names = [
        _shortened(name, _NAME_WIDTH)
        + ("" if cell is None else f" = {_shortened(cell, _CELL_WIDTH)}")
        for name, cell in (steps[at] for at in shown)
    ]
    names += [f"{len(rest):,} others"] * bool(len(rest))
    sizes = np.append(values[shown], [values[rest].sum()] * bool(len(rest)))
    ends, places = baseline + np.cumsum([0, *sizes]), np.arange(len(sizes) + 2)
    ax = ax or _new_axes(5.5 + 0.07 * max(map(len, names)), 1.2 + 0.3 * len(places))
    size = _font_size(ax, len(places))
    ax.barh(places[1:-1], sizes, 0.7, ends[:-1], color=np.where(sizes > 0, _ORANGE, _BLUE))
    ax.vlines(ends, places[:-1], places[1:], color=_GREY, linewidth=0.7)
    ax.plot(ends[[0, -1]], places[[0, -1]], "o", color="black", markersize=5)
    # Three digits of the largest step.
    digits = int(np.clip(2 - np.floor(np.log10(np.abs(sizes).max() or 1)), 0, 12))
    notes = [f"{ends[0]:,.{digits}f}", *(f"{step:+,.{digits}f}" for step in sizes)]
    notes.append(f"{ends[-1]:,.{digits}f}")
    rights = [ends[0], *np.maximum(ends[:-1], ends[1:]), ends[-1]]
    for note, right, place in zip(notes, rights, places, strict=True):
        ax.annotate(
            note, (right, place), (5, 0), textcoords="offset points", va="center", size=size
        )
    ax.set_yticks(places, ["baseline", *names, "this row"], fontsize=size, **_style_for(names))
    reach = np.ptp(ends) or 1
    ax.set(
        xlim=(ends.min() - 0.04 * reach, ends.max() + 0.2 * reach), ylim=(places[-1] + 0.6, -0.6)
    )
    ax.set_xlabel(title := _shortened(score_name, 60), **_style_for([title]))
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right", "left"]].set_visible(False)
    return ax


def _checked(n: int) -> int:
    if n < 1:
        raise ValueError(f"n must be at least 1, not {n!r}")
    return n


def _new_axes(width: float, height: float) -> Any:
    return plt.subplots(figsize=(width, height), layout="constrained")[1]


def _font_size(ax: Any, n_lines: int) -> float:
    """One at which that many labels do not overlap."""
    points = ax.bbox.height * 72 / ax.figure.dpi
    return float(np.clip(0.7 * points / n_lines, 3, plt.rcParams["font.size"]))


def _shortened(text: str, width: int) -> str:
    """Both ends stay, since names often differ only at the last."""
    text = "".join(
        map(_drawable, text if len(text) < 4 * width else text[: 2 * width] + text[-width:])
    )
    n_wide = sum(unicodedata.east_asian_width(char) in "WF" for char in text)
    n_kept = width * len(text) // max(1, len(text) + n_wide)
    if len(text) <= n_kept:
        return text
    return text[: n_kept * 2 // 3] + "…" + text[-(n_kept // 3) :]


def _drawable(char: str) -> str:
    """An escape tells more than the empty box of a character that no installed font has."""
    if char.isprintable() and (char.isascii() or _family_with(char)):
        return char
    return char.encode("unicode_escape").decode()


@cache
def _family_with(char: str) -> str | None:
    fonts = sorted(font_manager.fontManager.ttflist, key=lambda font: "Sans" not in font.name)
    for font in fonts:
        is_plain = font.style == "normal" and font.weight == 400 and "Last Resort" not in font.name
        if is_plain and "Mono" not in font.name and _has(font.fname, char):
            return font.name
    return None


def _has(font_file: str, char: str) -> bool:
    return bool(font_manager.get_font(font_file).get_char_index(ord(char)))


def _style_for(texts: list[str]) -> dict[str, Any]:
    """The settings that draw users' text as it is: `$` starts no formula."""
    usual = font_manager.findfont(font_manager.FontProperties())
    lacking = sorted({char for text in texts for char in text if not _has(usual, char)})
    further = dict.fromkeys(filter(None, map(_family_with, lacking)))
    families = [*plt.rcParams["font.family"], *further]
    return {"parse_math": False, "usetex": False, "family": families}
