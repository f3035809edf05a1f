"""The pretraining step."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field

from bench.cache import CHECKPOINT, VERDICT, cached, digest
from bench.codehash import code_digest, own_packages
from bench.engine.curves import Curve
from bench.engine.data import Source
from bench.engine.joint import train_jointly, why_alone
from bench.engine.resolution import own_input_size
from bench.engine.watching import watching, with_side_files
from bench.errors import BenchError, Diverged
from bench.interfaces.encoder import Encoder
from bench.interfaces.method import Method, Setup
from bench.interfaces.settings import Settings
from bench.progress import note
from bench.side_files import read_in
from bench.storage import content_hash
from bench.suites.overrides import differences
from bench.suites.suite import Budget
from bench.tiles.manifest import UNLABELLED, Rows
from bench.training.checkpoint import load_weights, save_weights
from bench.training.hardware import Hardware
from bench.training.loader import Loader
from bench.training.loop import History, reseed, train
from bench.weights.checkpoints import Mismatch, read_tensors

VERSION = 2
"""Of this step. Raise it with any change in this file that can move a weight."""
LOOP_CODE = code_digest(train)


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
    settings: dict[str, Any] = Field(default_factory=dict)
    """Those that the method filled in as it was built."""
    input_size: int | None = None
    """Set for an encoder that gets tiles at their own resolution."""


@dataclass(frozen=True, eq=False)
class Weights:
    """A finished pretraining. The model is built only if a later step needs it."""

    method: type[Method]
    config: Settings
    folder: Path

    @property
    def outcome(self) -> Outcome:
        return Outcome.model_validate_json((self.folder / "outcome.json").read_bytes())

    @property
    def side_files(self) -> list[str]:
        """Hashes of the files that the method read, apart from its `Path` settings."""
        return sorted(read_in(self.folder).values())

    @property
    def key(self) -> str:
        """For later steps. A file that only the encoder reads changes no weight."""
        return digest([self.folder.name, self.side_files])

    @property
    def log(self) -> list[dict[str, Any]]:
        """The entries that training logged, in order."""
        return list(map(json.loads, (self.folder / "log.jsonl").read_bytes().splitlines()))

    def load(self) -> Method:
        model = self.method(self.config, self.outcome.setup)
        load_weights(self.folder / "weights.safetensors", model)
        return model

    def encoder(self) -> Encoder:
        return self.load().encoder().eval()


def pretrain(
    method: type[Method],
    config: Settings,
    source: Source | None,
    budget: Budget,
    hardware: Hardware,
    seed: int,
    *,
    title: str,
    length: float = 1.0,
    rows: Rows | None = None,
    curve: Curve | None = None,
) -> Weights:
    """Without a source the method is only initialised. `length` and `rows` cut a search's trials down."""
    setup = Setup(**dict(budget.architecture))
    inputs: dict[str, object] = {"version": VERSION, "code": [code_digest(method), LOOP_CODE]}
    inputs |= {"method": method.name, "config": config, "seed": seed}
    inputs |= {"downloads": [content_hash(path) for path in method.downloads(config)]}
    loader = None
    if source:
        loader = _feed(method, source, source.rows if rows is None else rows, budget.batch_size)
        manifest = loader.store.manifest
        steps = max(len(method.stages), round(length * budget.epochs * loader.steps_per_epoch))
        setup = setup.model_copy(
            update={
                "tiles": len(loader.rows),
                "classes": len(manifest.classes) if loader.labelled else 0,
                "batch_size": loader.batch_size,
                "steps": steps if budget.epochs else 0,
            }
        )
        inputs |= {
            "tiles": loader.store.content,
            "rows": manifest.take(loader.rows).fingerprint,
            "hardware": hardware.key,
        }

    def build(folder: Path) -> None:
        verdict = folder / VERDICT
        checkpoint, history, told = folder / CHECKPOINT, History(), setup
        if loader:
            mean, std = loader.store.statistics(loader.rows)
            told = setup.model_copy(update={"mean": tuple(mean), "std": tuple(std)})
        jointly = loader is not None and setup.steps > 0 and _shares(method, loader, hardware.devices, title)
        with hardware.private_randomness(), watching(method, config, folder):
            reseed(seed)
            model = _start(method, config, told)
            try:
                if loader and jointly:
                    history = train_jointly(model, loader, hardware, seed, checkpoint, title, curve)
                elif loader and told.steps:
                    report = curve.write if curve else None
                    history = train(model, loader, hardware, seed, checkpoint, title, report=report)
            except Diverged as error:
                kept = f" The last good checkpoint is {checkpoint}." if checkpoint.exists() else ""
                verdict.write_text(f"{error}. Lower method.learning_rate or use --precision fp32.{kept}")
                raise Diverged(verdict.read_text()) from None
            parameters = sum(parameter.numel() for parameter in model.encoder().parameters())
            input_size = None if source else own_input_size(model, budget.tile_size)
            content = save_weights(folder / "weights.safetensors", model)
            notes = (*model.notes(), *_guessing(model, history))
            if own_packages(method):
                _try_encoder(model)
        outcome = Outcome(
            setup=model.setup,
            parameters=parameters,
            seconds=history.seconds,
            device=hardware.description + f", {hardware.devices} processes" * jointly,
            content=content,
            settings=differences(config, model.config) if isinstance(model.config, type(config)) else {},
            input_size=input_size,
            notes=notes,
        )
        (folder / "outcome.json").write_text(outcome.model_dump_json(indent=1))
        (folder / "log.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in history.log))

    key = with_side_files("pretraining", inputs | {"setup": setup}, method)
    entry = cached("pretraining", key, build, resumes=True, subject=title)
    weights = Weights(method, config, entry)
    if curve:
        curve.write(weights.log)
    return weights


def _try_encoder(model: Method) -> None:
    """So that the files which it reads are noticed. If it fails, the step that needs it will say so."""
    size = model.setup.tile_size
    with suppress(Exception), torch.no_grad():
        model.encoder().cpu().eval()(torch.zeros(2, 3, size, size, dtype=torch.uint8))


def _shares(method: type[Method], loader: Loader, devices: int, title: str) -> bool:
    if devices > 1 and (reason := why_alone(method, loader, devices)):
        note(f"{title}: on one device, since {reason}.")
        return False
    return devices > 1


def _guessing(model: Method, history: History) -> list[str]:
    """A small network can fail so at a low temperature, while its features still vary."""
    if not history.log or (chance := model.chance()) is None or history.final_loss < chance:
        return []
    return [
        f"its loss ended at {history.final_loss:.1f}, no better than the {chance:.1f} of guessing, "
        "so try a higher temperature or a longer run"
    ]


def _start(method: type[Method], config: Settings, setup: Setup) -> Method:
    if (path := getattr(config, "checkpoint", None)) is None:
        return method(config, setup)
    tensors, mismatches = read_tensors(path), []
    for sizes in dict.fromkeys([setup, *(Setup(**dict(sizes)) for sizes in method.checkpoint_sizes)]):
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


def _feed(method: type[Method], source: Source, rows: Rows, batch_size: int) -> Loader:
    if method.supervised:
        rows = rows[source.store.manifest.labels[rows] != UNLABELLED]
        if len(np.unique(source.store.manifest.labels[rows])) < 2:
            raise BenchError(
                f"{method.name} trains on labels, and {source.name} has too few. Choose another source."
            )
    return Loader(source.store, rows, min(batch_size, len(rows)), labelled=method.supervised)
