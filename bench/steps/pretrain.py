"""The pretraining step, and its snapshots."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from pydantic import Field

from bench.cache import CHECKPOINT, VERDICT
from bench.codehash import own_packages
from bench.engine.distributed import ListedRows, StoredTiles, run_distributed, why_not_distributed
from bench.engine.step import Context, Node, Step
from bench.errors import BenchError, Diverged
from bench.interfaces.method import Method, Setup
from bench.interfaces.settings import Architecture, Settings
from bench.progress import note
from bench.readout import read_out, readout_notes
from bench.side_files import read_in
from bench.steps.origin import Origin
from bench.steps.watching import watching, with_side_files
from bench.storage import content_hash, flush
from bench.suites.overrides import differences
from bench.training.checkpoint import load_weights, save_weights
from bench.training.continued import built
from bench.training.loader import Loader
from bench.training.loop import History, reseed, train
from bench.training.sharing import rank
from bench.weights.checkpoints import Mismatch, read_tensors

if TYPE_CHECKING:
    from bench.interfaces.encoder import Encoder
    from bench.steps.search import LrChoice
    from bench.steps.start import Start
    from bench.tiles.manifest import Subset
    from bench.tiles.store import TileStore

WEIGHTS = "weights.safetensors"


class Outcome(Settings):
    """What a finished pretraining says of itself."""

    setup: Setup
    parameters: int
    """Of the encoder."""
    seconds: float
    device: str
    content: str
    """A hash of the weights. Later steps key on it, since training on a GPU is not exactly repeatable."""
    notes: tuple[str, ...]
    final_loss: float | None = None
    chance: float | None = None
    settings: dict[str, Any] = Field(default_factory=dict)
    """Those that the method filled in as it was built."""
    input_size: int | None = None
    """Set for an encoder that gets tiles at their own resolution."""
    outside_data: str | None = None
    licence: str | None = None


@dataclass(frozen=True, eq=False)
class Weights:
    """A finished pretraining, or a snapshot of it. The model is built only if a later step needs it."""

    method: type[Method]
    config: Settings
    file: Path
    outcome: Outcome
    steps: int
    """Taken so far."""

    @property
    def side_files(self) -> list[str]:
        """Hashes of the files that the method read, apart from its `Path` settings."""
        return sorted(read_in(self.file.parent).values())

    @property
    def key(self) -> object:
        """A file that only the encoder reads changes no weight, and yet its features."""
        return [self.file.parent.name, self.outcome.content, self.side_files]

    @property
    def log(self) -> list[dict[str, Any]]:
        """The entries that training logged, in order."""
        return list(map(json.loads, self.file.with_name("log.jsonl").read_bytes().splitlines()))

    def load(self) -> Method:
        model = built(self.method, self.config, self.outcome.setup)
        load_weights(self.file, model)
        return model

    def encoder(self) -> Encoder:
        """As every evaluation gets it."""
        return read_out(self.load().encoder(), self.outcome.setup)


@dataclass(frozen=True)
class Initialise(Step[Weights]):
    """Builds a method that does not train, or loads its checkpoint."""

    kind, verb = "pretraining", "load"

    method: type[Method]
    config: Settings
    sizes: Architecture
    seed: int
    label: str = field(default="", compare=False)

    def key(self, context: Context) -> Mapping[str, object]:
        downloads = [content_hash(path) for path in self.method.downloads(self.config)]
        own = {"config": self.final_config(context), "lr": None, "downloads": downloads}
        return with_side_files(self.kind, {**super().key(context), **own}, self.method)

    def final_config(self, context: Context) -> Settings:
        return self.config

    def build(self) -> Method:
        reseed(self.seed)
        return _loaded(self.method, self.config, Setup(**dict(self.sizes)))

    def run(self, context: Context, folder: Path) -> None:
        with watching(self.method, self.config, folder):
            model = self.build()
            self._save(context, folder, model, History(), Origin.of(model, self.sizes.tile_size))

    def load(self, context: Context, folder: Path) -> Weights:
        outcome = Outcome.model_validate_json((folder / "outcome.json").read_bytes())
        return Weights(
            self.method, self.final_config(context), folder / WEIGHTS, outcome, outcome.setup.steps
        )

    def content(self, context: Context) -> object:
        return context.get(self).key

    def _save(self, context: Context, folder: Path, model: Method, history: History, origin: Origin) -> None:
        config, device = self.final_config(context), context.hardware.description
        if context.fabric:
            device += f", {context.hardware.devices} processes"
        outcome = Outcome(
            setup=model.setup,
            parameters=sum(parameter.numel() for parameter in model.encoder().parameters()),
            seconds=history.seconds,
            device=device,
            content=save_weights(folder / WEIGHTS, model),
            notes=(*model.notes(), *readout_notes(model.encoder(), model.setup)),
            final_loss=history.final_loss if history.log else None,
            chance=model.chance() if history.log else None,
            settings=differences(config, model.config) if isinstance(model.config, type(config)) else {},
            input_size=origin.input_size,
            outside_data=origin.outside_data,
            licence=origin.licence,
        )
        if own_packages(self.method):
            # So that the files which the encoder reads are noticed. If it fails, a later step will say so.
            size = model.setup.tile_size
            with suppress(Exception), torch.no_grad():
                model.encoder().cpu().eval()(torch.zeros(2, 3, size, size, dtype=torch.uint8))
        (folder / "outcome.json").write_text(outcome.model_dump_json(indent=1))
        (folder / "log.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in history.log))

    def __str__(self) -> str:
        return self.label or self.method.name


@dataclass(frozen=True, kw_only=True)
class Pretrain(Initialise):
    verb = "pretrain"
    trains = distributes = True

    store: Node[TileStore]
    tiles: Node[Subset]
    epochs: int
    batch_size: int
    lr: Node[LrChoice] | None = None
    init: Start | None = None
    length: float = 1.0
    """As a fraction of the epochs."""
    snapshots: tuple[int, ...] = ()
    """The epochs after which it keeps the weights."""
    curve: str | None = field(default=None, compare=False)
    """The start of the name of its loss curve."""

    def depends_on(self, context: Context) -> Mapping[str, object]:
        return context.hardware.key

    def final_config(self, context: Context) -> Settings:
        config = self.init.fill_in(self.config, context) if self.init else self.config
        if self.lr is None:
            return config
        return config.model_copy(update={"learning_rate": context.get(self.lr).lr})

    def run(self, context: Context, folder: Path) -> None:
        loader, title = self._loader(context), context.title(self, "Pretraining")
        try:
            if self.epochs and context.hardware.devices > 1 and not context.fabric:
                if not (
                    reason := why_not_distributed(self.method, loader.batch_size, context.hardware.devices)
                ):
                    run_distributed(self._for_workers(context), context, folder)
                    return
                note(f"{title}: on one device, since {reason}.")
            self._train(context, folder, loader, title)
        except Diverged as error:
            if context.fabric:
                raise
            text = f"{error}. Lower method.learning_rate or use --precision fp32."
            if (folder / CHECKPOINT).exists():
                text += f" The last good checkpoint is {folder / CHECKPOINT}."
            (folder / VERDICT).write_text(text)
            raise Diverged(text) from None

    def load(self, context: Context, folder: Path) -> Weights:
        weights = super().load(context, folder)
        self._write_curve(context, folder, weights.log)
        return weights

    def _train(self, context: Context, folder: Path, loader: Loader, title: str) -> None:
        config, steps = self.final_config(context), 0
        if self.epochs:
            steps = max(len(self.method.stages), round(self.length * self.epochs * loader.steps_per_epoch))
        start = context.get(self.init) if self.init else None
        mean, std = (start.replaces["mean"], start.replaces["std"]) if start else loader.statistics()
        setup = Setup(
            **dict(self.sizes),
            tiles=len(loader.rows),
            classes=len(loader.store.manifest.classes) if loader.labelled else 0,
            batch_size=loader.batch_size,
            steps=steps,
            mean=mean,
            std=std,
        )

        def after_epoch(epoch: int) -> None:
            if epoch in self.snapshots and not rank():
                save_weights(file := folder / f"epoch-{epoch}.safetensors", model)
                flush(file)

        with watching(self.method, config, folder):
            reseed(self.seed)
            model = start.build(self.method, config, setup) if start else self.method(config, setup)
            history = History()
            after_epoch(0)
            if steps:
                history = train(
                    model,
                    loader,
                    context.hardware,
                    self.seed,
                    folder / CHECKPOINT,
                    title,
                    fabric=context.fabric,
                    report=lambda log: self._write_curve(context, folder, log),
                    after_epoch=after_epoch,
                )
            if not rank():
                self._save(context, folder, model, history, start.origin if start else Origin.of(model))

    def _loader(self, context: Context) -> Loader:
        store, rows = context.get(self.store), context.get(self.tiles).rows
        if self.method.supervised:
            rows = rows[store.manifest.labels[rows] >= 0]
            if len(np.unique(store.manifest.labels[rows])) < 2:
                raise BenchError(
                    f"{self.method.name} trains on labels, and {self.store} has too few. "
                    "Choose another source."
                )
        return Loader(store, rows, min(self.batch_size, len(rows)), labelled=self.method.supervised)

    def _for_workers(self, context: Context) -> Pretrain:
        """With its inputs spelt out, so that no worker opens a dataset or looks for leaks again."""
        assert isinstance(self.store, Step)
        tiles = ListedRows(
            StoredTiles(context.entry(self.store).absolute()), tuple(context.get(self.tiles).rows.tolist())
        )
        return replace(self, config=self.final_config(context), lr=None, store=tiles.store, tiles=tiles)

    def _write_curve(self, context: Context, folder: Path, log: Any) -> None:
        if context.output and self.curve:
            context.output.write_curve(f"{self.curve}_{folder.name[:6]}", log)


@dataclass(frozen=True, kw_only=True)
class Trial(Pretrain):
    """Of the learning-rate search."""

    verb = "trial"
    may_diverge = True


@dataclass(frozen=True)
class Snapshot(Node[Weights]):
    pretraining: Pretrain
    epoch: int

    def compute(self, context: Context) -> Weights:
        final = context.get(self.pretraining)
        setup, file = final.outcome.setup, final.file.with_name(f"epoch-{self.epoch}.safetensors")
        steps = self.epoch * (setup.tiles // setup.batch_size)
        facts = {
            "content": content_hash(file),
            "seconds": final.outcome.seconds * steps / max(1, setup.steps),
        }
        return replace(final, file=file, outcome=final.outcome.model_copy(update=facts), steps=steps)

    def content(self, context: Context) -> object:
        return context.get(self).key

    def __str__(self) -> str:
        return f"{self.pretraining} at epoch {self.epoch}"


def _loaded(method: type[Method], config: Settings, setup: Setup) -> Method:
    if (path := getattr(config, "checkpoint", None)) is None:
        return method(config, setup)
    tensors, mismatches = read_tensors(path), []
    others = [
        setup.model_copy(update=dict(sizes) | {"readout": setup.readout}) for sizes in method.checkpoint_sizes
    ]
    for sizes in dict.fromkeys([setup, *others]):
        model = method(config, sizes)
        try:
            model.load_checkpoint(tensors)
        except Mismatch as error:
            mismatches.append(error.with_traceback(None))
        else:
            return model
    nearest = min(mismatches, key=lambda error: error.count)
    raise BenchError(
        f"{path} does not fit {method.name}: {nearest}. Give a whole checkpoint of this method, "
        "or --set the backbone's sizes to the file's."
    )
