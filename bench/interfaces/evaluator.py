"""The Evaluator interface."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from bench.interfaces.plugin import Plugin
from bench.interfaces.settings import Settings

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor, nn

    from bench.interfaces.encoder import Encoder
    from bench.tiles.splits import Split
    from bench.tiles.store import TileStore
    from bench.training.hardware import Hardware

    Metric = Callable[[NDArray[np.int64], NDArray[np.float64]], float | None]

Variant = tuple[Mapping[str, str | int], Settings]
"""What tells its records from the evaluator's others, and its config."""


@dataclass(frozen=True, eq=False)
class FeatureTask:
    """One fold of one repeat, for an evaluator that needs features."""

    features: Tensor
    """(N, D), a row for each tile of the target."""
    labels: NDArray[np.int64]
    """(N,). All but the split's training and validation tiles have -1."""
    classes: int
    split: Split
    """Its `train`, `validation` and `test` are row numbers. `validation` may be empty.

    `labelled` joins the first two, and `inner` divides that into folds for choosing a setting.
    """
    seed: int


@dataclass(frozen=True, eq=False)
class BagTask:
    """As a `FeatureTask`, with a slide in the place of each tile."""

    bags: Sequence[Tensor]
    """For each slide, the (tiles, D) features. They are read from disk each time, so keep none."""
    labels: NDArray[np.int64]
    classes: int
    split: Split
    seed: int


@dataclass(frozen=True, eq=False)
class EncoderTask:
    """One fold of one repeat, for an evaluator that trains the encoder."""

    method: str
    encoder: Encoder
    store: TileStore
    """Its manifest has the labels of the split's training and validation tiles alone."""
    split: Split
    seed: int
    batch_size: int
    hardware: Hardware
    checkpoint: Path
    """A file that outlives an interruption."""
    title: str
    probe: Classified | None = None
    features: Tensor | None = None
    """If it `starts_from_probe`: the suite's probe in this split, and the frozen features of every tile."""


@dataclass(frozen=True, eq=False)
class Classified:
    probabilities: Any
    """(test tiles, classes), as an array or a tensor."""
    chosen: Mapping[str, float] = field(default_factory=dict)
    """Settings picked on the validation tiles."""
    validation: float | None = None
    """The score there."""
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    """For `restore`."""
    features: Tensor | None = None
    """Of the test tiles, if it trained the encoder, so that a collapse is noticed."""
    notes: tuple[str, ...] = ()


class Evaluator(Plugin):
    """A way to classify a target's test tiles with an encoder. `--eval` names it."""

    class Config(Settings):
        """With `needs = "encoder"`, a field named `repeats` limits it to the first so many of the suite's."""

    needs: ClassVar[Literal["features", "bags", "encoder"]] = "features"
    """What `classify` gets: a `FeatureTask`, a `BagTask` or an `EncoderTask`."""
    metrics: ClassVar[Mapping[str, Metric]] = {}
    """Beside the standard ones. Each maps labels and probabilities to a fraction."""
    main_metric: ClassVar[str] = "balanced_accuracy"
    """What its tables rank by: this, "accuracy", "macro_f1" or "auc"."""
    few_labels: ClassVar[bool] = False
    """Each prediction rests on a few of the labels. The encoder may then have seen none, and no patient is
    scored, since the mean of its tiles would rest on many."""

    def __init__(self, config: Settings) -> None:
        self.config = config

    def classify(self, task: Any) -> Classified:
        raise NotImplementedError(f"{type(self).__name__} needs classify()")

    def variants(self) -> Iterable[Variant]:
        """Unless it needs the encoder, each gets a record of its own."""
        return [({}, self.config)]

    def candidates(self, *, untrained: bool) -> Sequence[Settings]:
        """With `needs = "encoder"`, the configs to run in each fold. The best on validation counts."""
        return [self.config]

    def starts_from_probe(self) -> bool:
        """With `needs = "encoder"`, whether its task should hold the probe."""
        return False

    def notes(self, *, untrained: bool) -> Sequence[str]:
        """What its tables should say."""
        return ()

    def restore(self, encoder: Encoder, weights: Mapping[str, Tensor]) -> tuple[Encoder, nn.Module]:
        """The encoder and its head, for `bench export`, from the weights that `classify` gave."""
        raise NotImplementedError(f"{type(self).__name__} leaves no classifier")
