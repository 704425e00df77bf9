"""Print results as tables. Every ratio is the peer's figure over ours: above 1, we are ahead."""

from collections.abc import Iterable

from benchmarks.cases import Comparison, Figures

_CASE_HEADER = [
    "",
    "s/epoch",
    "valid. loss",
    "epochs",
    "s to it",
    "ours to it",
    "test loss",
    "predict ms",
    "peak MB",
    "setting",
]
_SUMMARY_HEADER = ["", "epoch", "to loss", "predict", "memory", "our test loss"]


def print_case(result: Comparison) -> None:
    rows = [
        _tool_row(peer, figures, _our_time(result, peer), str(result.settings[peer]))
        for peer, figures in result.peers.items()
    ]
    if result.ours:
        epoch, to_loss, predict, memory, test_loss = _ratios(result, result.ours)
        rows.append(_tool_row("fieldwise", result.ours, "", "defaults"))
        rows.append(
            ["best peer / ours", epoch, "", "", "", to_loss, test_loss, predict, memory, ""]
        )
    print(f"\n{result.case}")
    print_table([_CASE_HEADER, *rows])


def print_summary(results: list[Comparison]) -> None:
    rows = [[str(result.case), *_ratios(result, result.ours)] for result in results if result.ours]
    if len(rows) > 1:
        print("\nThe best peer's figure over ours")
        print_table([_SUMMARY_HEADER, *rows])


def _tool_row(name: str, figures: Figures, our_time: str, setting: str) -> list[str]:
    return [
        name,
        f"{figures.epoch_seconds:.4f}",
        f"{figures.validation_loss:.4f}",
        str(figures.epochs),
        f"{figures.fit_seconds:.3f}",
        our_time,
        f"{figures.test_loss:.4f}",
        f"{1000 * figures.predict_seconds:.2f}",
        f"{figures.peak_megabytes:.0f}",
        setting,
    ]


def _our_time(result: Comparison, peer: str) -> str:
    if not result.ours:
        return ""
    reached = result.reached[peer]
    return f"{reached.seconds:.3f} ({reached.epochs} ep.)" if reached else "not reached"


def _ratios(result: Comparison, ours: Figures) -> list[str]:
    def ratio(figure: str) -> str:
        return _lowest(
            getattr(peer, figure) / getattr(ours, figure) for peer in result.peers.values()
        )

    # Each peer has a loss of its own to reach, so the least flattering ratio stands for them all.
    to_loss = "not reached"
    if all(result.reached.values()):
        to_loss = _lowest(
            peer.fit_seconds / result.reached[name].seconds for name, peer in result.peers.items()
        )
    return [
        ratio("epoch_seconds"),
        to_loss,
        ratio("predict_seconds"),
        ratio("peak_megabytes"),
        f"{result.test_loss_excess:+.2%}",
    ]


def _lowest(ratios: Iterable[float]) -> str:
    return f"{min(ratios):.2f}x"


def print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        aligned = [cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True)]
        print("  ".join([name.ljust(widths[0]), *aligned]).rstrip(), flush=True)
