"""Draw the README's picture, `docs/benchmarks.svg`, from the tables in `docs/benchmarks.md`."""

import re
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
OURS, OURS_LIGHT, PEER = "#1f6fb2", "#8fbce0", "#b0b0b0"


def first_table(section: str) -> tuple[list[str], list[list[str]]]:
    """The header and the rows."""
    text = (DOCS / "benchmarks.md").read_text("utf-8").partition(f"\n## {section}\n")[2]
    lines = re.search(r"(^\|.*\n)+", text, re.MULTILINE)[0].splitlines()
    header, _, *rows = ([cell.strip(" *") for cell in line[1:-1].split("|")] for line in lines)
    return header, rows


def figures() -> dict[str, dict[str, list[str]]]:
    """By row: our loss and CatBoost's, then the times; and epoch ratios on one and two threads."""
    header, rows = first_table("The default fit")
    loss, time = header.index("Our loss"), header.index("Our time")
    fits = {row[0]: [*row[loss : loss + 2], *row[time : time + 2]] for row in rows}
    header, rows = first_table("Gradient solvers")
    epochs = {row[0]: row[header.index("Epoch")].split(" / ") for row in rows}
    return {"fits": fits, "epochs": epochs}


def paired_bars(ax, title: str, names: list[str], series: list[tuple]) -> None:
    """Each of two series has a name, a colour, its numbers as text, and a label for each bar."""
    places = np.arange(len(names))
    for shift, (name, colour, numbers, labels) in zip((-0.2, 0.2), series, strict=True):
        sizes = [float(number.removesuffix(" s")) for number in numbers]
        bars = ax.barh(places + shift, sizes, 0.38, color=colour, label=name)
        ax.bar_label(bars, labels, padding=3, fontsize=8)
    ax.set_yticks(places, names)
    ax.set(xticks=[], xlim=(0, 1.4 * ax.get_xlim()[1]), ylim=(len(names) - 0.5, -0.5))
    ax.set_title(title, loc="left", fontsize=10)
    ax.spines[["top", "right", "bottom"]].set_visible(False)
    ax.legend(loc="upper left", bbox_to_anchor=(0, 0), ncols=2, frameon=False)


def main() -> None:
    mpl.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "fieldwise"})
    found, figure = figures(), Figure((9, 5.2), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[5, 4])
    series = []
    for at, (name, colour) in enumerate([("fieldwise", OURS), ("CatBoost", PEER)]):
        losses, times = zip(*(cells[at::2] for cells in found["fits"].values()), strict=True)
        series.append(
            (name, colour, times, list(map("{}, loss {}".format, times, losses, strict=True)))
        )
    title = "Fit time and test loss, both at their defaults\n(lower is better)"
    paired_bars(left, title, list(found["fits"]), series)
    series = []
    for at, (name, colour) in enumerate([("One thread", OURS_LIGHT), ("Two threads", OURS)]):
        ratios = [cells[at] for cells in found["epochs"].values()]
        series.append((name, colour, ratios, [f"{ratio}×" for ratio in ratios]))
    title = "Speed of an epoch, over the faster of\nxLearn and libffm (higher is better)"
    paired_bars(right, title, list(found["epochs"]), series)
    # A test compares the description with the tables.
    figure.savefig(DOCS / "benchmarks.svg", metadata={"Date": None, "Description": str(found)})


if __name__ == "__main__":
    main()
