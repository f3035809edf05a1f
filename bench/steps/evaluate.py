"""The steps in which an evaluator classifies test tiles."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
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
from bench.progress import progress
from bench.steps.watching import watching, with_side_files
from bench.storage import buffered
from bench.training.spread import feature_spread

if TYPE_CHECKING:
    from bench.interfaces.settings import Settings
    from bench.steps.features import Features
    from bench.steps.pretrain import Weights
    from bench.steps.splits import Repeat, Splits
    from bench.tiles.manifest import Rows
    from bench.tiles.splits import Split
    from bench.tiles.store import TileStore


@dataclass(frozen=True, eq=False)
class RepeatOutput:
    rows: Rows
    probabilities: NDArray[np.float64]
    chosen: Mapping[str, float] = field(default_factory=dict)
    validation: float | None = None


@dataclass(frozen=True, eq=False)
class Outputs:
    """What a classifier says of the test tiles, before any of it is scored."""

    repeats: Sequence[RepeatOutput]
    feature_spread: float
    notes: tuple[str, ...] = ()
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of the record. They are not saved."""
    folder: Path | None = None

    def save(self, folder: Path, name: str = "outputs") -> None:
        repeats = [{"chosen": dict(one.chosen), "validation": one.validation} for one in self.repeats]
        about = {"repeats": repeats, "feature_spread": self.feature_spread, "notes": self.notes}
        (folder / f"{name}.json").write_text(json.dumps(about, default=lambda number: number.item()))
        with buffered(folder / f"{name}.npy") as file:
            for one in self.repeats:
                np.save(file, one.rows)
                np.save(file, one.probabilities)

    @classmethod
    def load(cls, folder: Path, name: str = "outputs") -> Self:
        about = json.loads((folder / f"{name}.json").read_bytes())
        with (folder / f"{name}.npy").open("rb") as file:
            repeats = [RepeatOutput(np.load(file), np.load(file), **one) for one in about["repeats"]]
        return cls(repeats, about["feature_spread"], tuple(about["notes"]), folder=folder)

    def weights(self, repeat: int) -> dict[str, Tensor]:
        """Those that the evaluator gave."""
        assert self.folder
        return load_file(self.folder / f"weights-{repeat}.safetensors")


@dataclass(frozen=True)
class Evaluate(Step[Outputs]):
    """An evaluator of frozen features, in every repeat."""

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
        device = "cuda" if context.hardware.device == "cuda" else "cpu"  # Apple's GPUs lack fp64
        features = torch.from_numpy(np.load(context.get(self.features))).to(device)
        classes, repeats, notes = len(splits.manifest.classes), [], list[str]()
        with (
            progress(context.title(self, f"Fitting {name} of"), len(splits.repeats)) as advance,
            watching(self.evaluator, self.config, folder),
        ):
            for number, split in enumerate(splits.repeats):
                torch.manual_seed(number)
                # All of it anew, since the next repeat tests on tiles that this one has learnt.
                task = FeatureTask(
                    features.clone(), _known_labels(splits, split), classes, deepcopy(split), number
                )
                found = self.evaluator(self.config).classify(task)
                repeats.append(_checked(name, found, split, classes))
                notes += found.notes
                _save_weights(folder, number, found)
                advance()
        Outputs(repeats, feature_spread(features[splits.repeats[0].train]), tuple(notes)).save(folder)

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
    """An evaluator that trains the encoder, in one repeat. Only the first repeat keeps its weights."""

    kind, trains = "fine-tuning", True

    evaluator: type[Evaluator]
    config: Settings
    model: Node[Weights]
    store: Node[TileStore]
    repeat: Repeat
    batch_size: int
    seed: int

    @property
    def verb(self) -> str:  # type: ignore[override]
        return self.evaluator.name

    def depends_on(self, context: Context) -> Mapping[str, object]:
        if not context.get(self.model).outcome.parameters:
            raise Skipped("It has no weights to fine-tune.")
        return {"number": self.repeat.number, **context.hardware.key}

    def key(self, context: Context) -> Mapping[str, object]:
        return with_side_files(self.kind, super().key(context), self.evaluator)

    def run(self, context: Context, folder: Path) -> None:
        splits, store = context.get(self.repeat), context.get(self.store)
        [split] = splits.repeats
        task = EncoderTask(
            method=context.get(self.model).method.name,
            encoder=context.get(self.model).encoder(),
            store=replace(store, manifest=replace(splits.manifest, labels=_known_labels(splits, split))),
            split=deepcopy(split),
            seed=int(digest([self.seed, self.repeat.number])[:8], 16),
            batch_size=self.batch_size,
            hardware=context.hardware,
            checkpoint=folder / CHECKPOINT,
            title=context.title(self, "Fine-tuning"),
        )
        torch.manual_seed(task.seed)
        with watching(self.evaluator, self.config, folder):
            found = self.evaluator(self.config).classify(task)
        if found.features is None:
            raise BenchError(
                f"{self.evaluator.name} trains the encoder. Have it give the test tiles' features."
            )
        output = _checked(self.evaluator.name, found, split, len(splits.manifest.classes))
        Outputs([output], feature_spread(found.features), found.notes).save(folder)
        if not self.repeat.number:
            _save_weights(folder, 0, found)

    def load(self, context: Context, folder: Path) -> Outputs:
        return Outputs.load(folder)

    def __str__(self) -> str:
        return f"{self.model} for {self.repeat}, repeat {self.repeat.number + 1}"


@dataclass(frozen=True)
class BestOfEach(Node[Outputs]):
    """For each repeat, the candidate with the best validation score; of equals, the first."""

    repeats: tuple[tuple[Train, ...], ...]

    def compute(self, context: Context) -> Outputs:
        best = [
            max(map(context.get, candidates), key=lambda outputs: outputs.repeats[0].validation or 0)
            for candidates in self.repeats
        ]
        spread = min(outputs.feature_spread for outputs in best)
        return replace(best[0], repeats=[outputs.repeats[0] for outputs in best], feature_spread=spread)


def _known_labels(splits: Splits, split: Split) -> NDArray[np.int64]:
    labels, known = np.full_like(splits.manifest.labels, -1), np.concatenate([split.train, split.validation])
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
    return RepeatOutput(split.test, probabilities, found.chosen, validation)


def _save_weights(folder: Path, repeat: int, found: Classified) -> None:
    if found.weights:
        copies = {name: tensor.detach().cpu().clone().contiguous() for name, tensor in found.weights.items()}
        (folder / f"weights-{repeat}.safetensors").write_bytes(save(copies))
