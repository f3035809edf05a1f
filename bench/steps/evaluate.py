"""The steps in which an evaluator classifies test tiles."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from statistics import fmean, median_low
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save
from torch import Tensor

from bench.cache import CHECKPOINT, digest
from bench.engine.step import Context, Node, Step
from bench.errors import BenchError, Skipped
from bench.interfaces.evaluator import Classified, EncoderTask, Evaluator, FeatureTask
from bench.progress import note, progress
from bench.steps.watching import watching, with_side_files
from bench.storage import buffered
from bench.training.spread import feature_spread

if TYPE_CHECKING:
    from bench.interfaces.settings import Settings
    from bench.steps.features import Features
    from bench.steps.pretrain import Weights
    from bench.steps.splits import Fold, Splits
    from bench.tiles.manifest import Rows
    from bench.tiles.splits import Split
    from bench.tiles.store import TileStore


@dataclass(frozen=True, eq=False)
class RepeatOutput:
    """Of one fold, or of all the folds of a repeat."""

    rows: Rows
    probabilities: NDArray[np.float64]
    chosen: Mapping[str, float] = field(default_factory=dict)
    validation: float | None = None
    repeat: int = 0

    @classmethod
    def joined(cls, folds: Sequence[Self]) -> Self:
        """With the median of what they chose."""
        validated = [fold.validation for fold in folds if fold.validation is not None]
        return cls(
            np.concatenate([fold.rows for fold in folds]),
            np.concatenate([fold.probabilities for fold in folds]),
            {name: median_low(fold.chosen[name] for fold in folds) for name in folds[0].chosen},
            fmean(validated) if validated else None,
            folds[0].repeat,
        )


@dataclass(frozen=True, eq=False)
class Outputs:
    """What a classifier says of the test tiles, before any of it is scored."""

    folds: Sequence[RepeatOutput]
    """One for each of `Splits.folds`."""
    feature_spread: float
    notes: tuple[str, ...] = ()
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of the record. They are not saved."""
    folder: Path | None = None

    @property
    def repeats(self) -> list[RepeatOutput]:
        return [RepeatOutput.joined(list(folds)) for _, folds in groupby(self.folds, lambda one: one.repeat)]

    def save(self, folder: Path, name: str = "outputs") -> None:
        folds = [
            {"chosen": dict(one.chosen), "validation": one.validation, "repeat": one.repeat}
            for one in self.folds
        ]
        about = {"folds": folds, "feature_spread": self.feature_spread, "notes": self.notes}
        (folder / f"{name}.json").write_text(json.dumps(about, default=lambda number: number.item()))
        with buffered(folder / f"{name}.npy") as file:
            for one in self.folds:
                np.save(file, one.rows)
                np.save(file, one.probabilities)

    @classmethod
    def load(cls, folder: Path, name: str = "outputs") -> Self:
        about = json.loads((folder / f"{name}.json").read_bytes())
        with (folder / f"{name}.npy").open("rb") as file:
            folds = [RepeatOutput(np.load(file), np.load(file), **one) for one in about["folds"]]
        return cls(folds, about["feature_spread"], tuple(about["notes"]), folder=folder)

    def weights(self, fold: int) -> dict[str, Tensor]:
        """Those that the evaluator gave."""
        assert self.folder
        return load_file(self.folder / f"weights-{fold}.safetensors")


def joined_repeats(folds: Iterable[Outputs]) -> list[RepeatOutput]:
    """For each repeat, what all the folds say."""
    return [RepeatOutput.joined(parts) for parts in zip(*(fold.repeats for fold in folds), strict=True)]


@dataclass(frozen=True)
class Evaluate(Step[Outputs]):
    """An evaluator of frozen features, in every fold."""

    evaluator: type[Evaluator]
    config: Settings
    features: Features
    splits: Node[Splits]

    @property
    def kind(self) -> str:  # type: ignore[override]
        return self.evaluator.name.replace(":", "-")

    verb = kind

    def key(self, context: Context) -> Mapping[str, object]:
        return with_side_files(self.kind, super().key(context), self.evaluator)

    def run(self, context: Context, folder: Path) -> None:
        splits, name = context.get(self.splits), self.evaluator.name
        features = self.inputs_of(context)
        device = "cuda" if context.hardware.device == "cuda" else "cpu"  # Apple's GPUs lack fp64
        classes, folds, notes = len(splits.manifest.classes), [], list[str]()
        with (
            progress(context.title(self, f"Fitting {name} of"), len(splits.folds)) as advance,
            watching(self.evaluator, self.config, folder),
        ):
            for number, split in enumerate(splits.folds):
                found = None
                if device == "cuda":
                    with suppress(torch.OutOfMemoryError):
                        found = self._classified(features, splits, number, device)
                    if found is None:
                        note(f"The features do not fit the GPU, so {name} runs on the CPU.")
                        device = "cpu"
                found = found or self._classified(features, splits, number, device)
                folds.append(_checked(name, found, split, classes))
                notes += found.notes
                _save_weights(folder, number, found)
                advance()
        Outputs(folds, self.spread(features, splits.folds[0].train), tuple(notes)).save(folder)

    def _classified(self, features: Any, splits: Splits, number: int, device: str) -> Classified:
        """All of it anew, since the next fold tests on tiles that this one has learnt."""
        split, classes = splits.folds[number], len(splits.manifest.classes)
        torch.manual_seed(number)
        task = self.task(
            self.placed(features, device), _known_labels(splits, split), classes, deepcopy(split), number
        )
        return self.evaluator(self.config).classify(task)

    def inputs_of(self, context: Context) -> Any:
        return torch.from_numpy(np.load(context.get(self.features)))

    def placed(self, features: Any, device: str) -> Any:
        return features.to(device, copy=True)

    def task(self, features: Any, labels: NDArray[np.int64], classes: int, split: Split, seed: int) -> object:
        return FeatureTask(features, labels, classes, split, seed)

    def spread(self, features: Any, rows: Rows) -> float:
        return feature_spread(features[rows])

    def load(self, context: Context, folder: Path) -> Outputs:
        outputs = Outputs.load(folder)
        if (precision := self.features.precision(context)) == "fp32":
            return outputs
        return replace(
            outputs, notes=(*outputs.notes, f"Features are {precision} unless that turns them too far.")
        )

    def __str__(self) -> str:
        return f"{self.features.model} for {self.splits}"


@dataclass(frozen=True)
class Train(Step[Outputs]):
    """An evaluator that trains the encoder, in one fold. Only the first fold keeps its weights."""

    kind, trains = "fine-tuning", True

    evaluator: type[Evaluator]
    config: Settings
    model: Node[Weights]
    store: Node[TileStore]
    fold: Fold
    batch_size: int
    seed: int
    probe: Evaluate | None = None
    """That it starts from, on all the folds."""

    @property
    def verb(self) -> str:  # type: ignore[override]
        return self.evaluator.name

    def depends_on(self, context: Context) -> Mapping[str, object]:
        if not context.get(self.model).outcome.parameters:
            raise Skipped("It has no weights to fine-tune.")
        return {"number": self.fold.number, **context.hardware.key}

    def key(self, context: Context) -> Mapping[str, object]:
        return with_side_files(self.kind, super().key(context), self.evaluator)

    def run(self, context: Context, folder: Path) -> None:
        splits, store = context.get(self.fold), context.get(self.store)
        [split] = splits.folds
        task = EncoderTask(
            method=context.get(self.model).method.name,
            encoder=context.get(self.model).encoder(),
            store=replace(store, manifest=replace(splits.manifest, labels=_known_labels(splits, split))),
            split=deepcopy(split),
            seed=int(digest([self.seed, self.fold.number])[:8], 16),
            batch_size=self.batch_size,
            hardware=context.hardware,
            checkpoint=folder / CHECKPOINT,
            title=context.title(self, "Fine-tuning"),
        )
        if self.probe:
            probed, number = context.get(self.probe), self.fold.number
            own = probed.folds[number]
            probe = Classified(own.probabilities, own.chosen, own.validation, probed.weights(number))
            features = torch.from_numpy(np.load(context.get(self.probe.features)))
            task = replace(task, probe=probe, features=features)
        torch.manual_seed(task.seed)
        with watching(self.evaluator, self.config, folder):
            found = self.evaluator(self.config).classify(task)
        if found.features is None:
            raise BenchError(
                f"{self.evaluator.name} trains the encoder. Have it give the test tiles' features."
            )
        output = _checked(self.evaluator.name, found, split, len(splits.manifest.classes))
        Outputs([output], feature_spread(found.features), found.notes).save(folder)
        if not self.fold.number:
            _save_weights(folder, 0, found)

    def load(self, context: Context, folder: Path) -> Outputs:
        return Outputs.load(folder)

    def __str__(self) -> str:
        return f"{self.model} for {self.fold}, split {self.fold.number + 1}"


@dataclass(frozen=True)
class BestOfEach(Node[Outputs]):
    """For each fold, the candidate with the best validation score; of equals, the first."""

    folds: tuple[tuple[Train, ...], ...]

    def compute(self, context: Context) -> Outputs:
        best = [
            max(map(context.get, candidates), key=lambda outputs: outputs.folds[0].validation or 0)
            for candidates in self.folds
        ]
        spread = min(outputs.feature_spread for outputs in best)
        return replace(best[0], folds=[outputs.folds[0] for outputs in best], feature_spread=spread)


@dataclass(frozen=True)
class FirstFold(Node[Outputs]):
    outputs: Node[Outputs]

    def compute(self, context: Context) -> Outputs:
        outputs = context.get(self.outputs)
        return replace(outputs, folds=outputs.folds[:1])


def _known_labels(splits: Splits, split: Split) -> NDArray[np.int64]:
    labels, known = np.full_like(splits.manifest.labels, -1), split.labelled
    labels[known] = splits.manifest.labels[known]
    return labels


def _checked(name: str, found: Classified, split: Split, classes: int) -> RepeatOutput:
    probabilities = torch.as_tensor(found.probabilities).detach().cpu().double().numpy()
    if probabilities.shape != (len(split.test), classes):
        raise BenchError(
            f"{name} gave probabilities of shape {probabilities.shape}, not {(len(split.test), classes)}. "
            "Give a row for each test tile, and a column for each class."
        )
    if (probabilities < 0).any() or (np.abs(probabilities.sum(axis=1) - 1) > 1e-3).any():
        raise BenchError(f"{name} gave scores that are no probabilities. Pass them through a softmax.")
    validation = None if found.validation is None else float(found.validation)
    return RepeatOutput(split.test, probabilities, found.chosen, validation, split.repeat)


def _save_weights(folder: Path, fold: int, found: Classified) -> None:
    if found.weights:
        copies = {name: tensor.detach().cpu().clone().contiguous() for name, tensor in found.weights.items()}
        (folder / f"weights-{fold}.safetensors").write_bytes(save(copies))
