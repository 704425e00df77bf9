"""What is run, and what a run reports."""

from dataclasses import dataclass

from benchmarks.data.encoded import Dataset

MODELS = {"fm16": ("fm", 16), "ffm4": ("ffm", 4), "ffm8": ("ffm", 8)}
MAX_EPOCHS = 50


@dataclass(frozen=True)
class Case:
    dataset: Dataset
    model: str
    n_factors: int
    threads: int

    def __str__(self) -> str:
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        return f"{self.dataset.name}, {self.model.upper()} k={self.n_factors}, {threads}"


@dataclass(frozen=True)
class Setting:
    """What is tuned in a peer. `normalized` is its scaling of each row to unit length."""

    step: float
    l2: float
    normalized: bool = True

    def __str__(self) -> str:
        return f"step {self.step:g}, L2 {self.l2:g}" + ("" if self.normalized else ", no norm")


@dataclass(frozen=True)
class Trial:
    """A setting, with the epoch at which its validation loss was lowest."""

    setting: Setting
    epochs: int
    validation_loss: float


@dataclass(frozen=True)
class Figures:
    """One tool's results on one case, when trained up to its best validation loss."""

    epochs: int
    validation_loss: float
    test_loss: float
    epoch_seconds: float
    fit_seconds: float
    predict_seconds: float
    peak_megabytes: float


@dataclass(frozen=True)
class Reached:
    """The shortest fieldwise fit that got down to a peer's best validation loss."""

    epochs: int
    seconds: float


@dataclass(frozen=True)
class Comparison:
    """Every tool's results on one case. The dictionaries are by peer."""

    case: Case
    settings: dict[str, Setting]
    peers: dict[str, Figures]
    ours: Figures | None
    reached: dict[str, Reached | None]

    @property
    def test_loss_excess(self) -> float:
        """By what fraction our test loss is above the best peer's."""
        return self.ours.test_loss / min(peer.test_loss for peer in self.peers.values()) - 1
