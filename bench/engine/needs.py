"""Estimates of each step's memory, disk and time, and the check that a run fits before it trains."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from rich.filesize import decimal

from bench.cache import NotCached, cache_folder, digest, only_looking
from bench.engine.distributed import why_not_distributed
from bench.engine.step import Context, Node, Step
from bench.errors import BenchError
from bench.evaluation.features import BATCH_SIZE, CPU_BATCH_SIZE
from bench.evaluation.finetune import FineTuning
from bench.evaluation.recipes import FineTuneRecipe
from bench.interfaces.encoder import Encoder
from bench.interfaces.method import Method, Setup
from bench.readout import read_out
from bench.steps.bags import EvaluateBags
from bench.steps.data import Store
from bench.steps.evaluate import Evaluate, Train
from bench.steps.features import Features
from bench.steps.pretrain import Initialise, Pretrain, Snapshot
from bench.steps.stain import Normalise
from bench.storage import require_space
from bench.training.footprint import Footprint, fitting, of_features
from bench.training.hardware import Hardware, flops_per_second, memory_of

OF_PEAK = 0.45
"""The fraction of a device's peak that a network reaches. On a CPU in fp32, `small` has 0.4 to 0.6."""
UNKNOWN_TILES = 100_000
"""They size a memory bank while the source has not been added."""
UNKNOWN_MEMORY = 22 * 2**30
"""What a card of 24 GB has. It stands for a device that is not here."""
DECODING = 4e-4, 2e-8
"""Seconds of one core for a tile, and for each of its pixels."""
PROBE_PASSES = 4000
"""About how many products of its features and classes a path of penalties is worth, at `OF_PEAK`."""


class Needs(NamedTuple):
    """In bytes and seconds. What cannot be told yet is `None`."""

    memory: int | None = None
    disk: int | None = None
    seconds: float | None = None


class Estimator:
    def __init__(self, context: Context, *, is_here: bool = True) -> None:
        """Unless the device `is_here`, as on a login node, neither its speed nor its memory is known."""
        self.context, self.is_here, wanted = context, is_here, context.hardware
        device = {"auto": "cuda", "mps": "cpu"}.get(wanted.device, wanted.device)
        self.hardware = replace(wanted, device=device, precision=wanted.precision.replace("auto", "bf16"))
        self.memory = memory_of(wanted) if is_here else None
        self._counted: dict[str, Any] = {}

    def of(self, step: Node[Any]) -> Needs:
        """A plug-in need not be countable, and no score depends on this."""
        with suppress(Exception), only_looking(), torch.random.fork_rng(devices=[]):
            if isinstance(step, Store | Normalise):
                return self._store(step)
            if isinstance(step, Pretrain):
                return self._pretraining(step)
            if isinstance(step, Train):
                return self._fine_tuning(step)
            if isinstance(step, Features):
                return self._features(step)
            if isinstance(step, Evaluate) and not isinstance(step, EvaluateBags):
                return self._evaluation(step)
        return Needs()

    def excess(self, step: Node[Any], needs: Needs) -> str | None:
        """Why the step cannot run here."""
        if isinstance(step, Evaluate):  # which takes the CPU if the GPU is too small
            most = max(self.memory or 0, memory_of(Hardware("cpu", "fp32")) or 0) if self.is_here else None
            hint = "Use a machine with more, or cap the tiles with --set max_training_tiles=N."
        else:
            most = self.memory if isinstance(step, Step) and step.trains else None
            hint = "Use a larger device or more --devices. A smaller batch_size makes a board of its own."
        if most and needs.memory and needs.memory > most:
            return f"It needs about {decimal(needs.memory)} of memory, and there are {decimal(most)}. {hint}"
        return None

    def _store(self, step: Store | Normalise) -> Needs:
        tiles, side = self._count(step), self._side(step)
        return Needs(
            None, 3 * tiles * side**2, tiles * (DECODING[0] + DECODING[1] * side**2) / (os.cpu_count() or 1)
        )

    def _pretraining(self, step: Pretrain) -> Needs:
        hardware = self.hardware
        if why_not_distributed(step.method, step.batch_size, hardware.devices):
            hardware = replace(hardware, devices=1)
        if (key := _identity(step)) not in self._counted:
            model = self._model(step)
            side = model.setup.tile_size if step.init else self._side(step.store)
            weights = sum(tensor.nbytes for tensor in model.state_dict().values())
            self._counted[key] = fitting(model, hardware, side, self.memory or UNKNOWN_MEMORY), weights
        footprint, weights = self._counted[key]
        seen = step.length * step.epochs * (self._training_tiles(step) or 0) / hardware.devices
        return Needs(footprint.memory, weights * (1 + len(step.snapshots)), self._seconds(footprint, seen))

    def _fine_tuning(self, step: Train) -> Needs:
        recipe, side = step.config, self._side(step.store)
        if not isinstance(recipe, FineTuneRecipe):
            return Needs()
        if (
            key := digest(["fine-tuning", _identity(step.model), side, step.batch_size])
        ) not in self._counted:
            setup = Setup().model_copy(
                update={"tile_size": side, "classes": 2, "batch_size": step.batch_size}
            )
            tuning = FineTuning(recipe, setup, self._encoder(step.model), lambda _: 0)
            weights = sum(tensor.nbytes for tensor in tuning.classifier.state_dict().values())
            self._counted[key] = (
                fitting(tuning, replace(self.hardware, devices=1), side, self.memory or UNKNOWN_MEMORY),
                weights,
            )
        (footprint, weights), seen = self._counted[key], 0
        with suppress(NotCached, BenchError):
            [split] = self.context.get(step.fold).folds
            seen = max(recipe.epochs * len(split.train), recipe.least_steps * step.batch_size)
        trainings = 2 if step.probe else 1  # one chooses the epochs
        return Needs(
            footprint.memory, 0 if step.fold.number else weights, self._seconds(footprint, trainings * seen)
        )

    def _features(self, step: Features) -> Needs:
        (footprint, width), tiles = self._encoding(step), self._count(step.store)
        return Needs(footprint.memory, 4 * tiles * width, self._seconds(footprint, tiles, exact=True))

    def _evaluation(self, step: Evaluate) -> Needs:
        """As for the probe, which needs the most: the features, their training rows, and its own copy."""
        splits, width = self.context.get(step.splits), self._encoding(step.features)[1]
        classes, known = len(splits.manifest.classes), max(len(one.labelled) for one in splits.folds)
        memory = 4 * width * (2 * len(splits.manifest) + 2 * known) + (32 + 4 * classes) * width**2
        fitted = sum(len(inner.train) for one in splits.folds for inner in one.inner)
        seconds = self._seconds(Footprint(0, PROBE_PASSES * width * classes), fitted, exact=True)
        disk = 8 * classes * sum(len(one.test) + width for one in splits.folds)
        return Needs(memory, disk, seconds if step.evaluator.name == "probe" else None)

    def _encoding(self, step: Features) -> tuple[Footprint, int]:
        side, device = self._side(step.store), self.hardware.device
        if (key := digest(["features", _identity(step.model), side])) not in self._counted:
            rows = CPU_BATCH_SIZE if device == "cpu" else BATCH_SIZE
            self._counted[key] = of_features(self._encoder(step.model), device, side, rows)
        found: tuple[Footprint, int] = self._counted[key]
        return found

    def _encoder(self, step: Node[Any]) -> Encoder:
        model = self._model(step)
        return read_out(model.encoder(), model.setup)

    def _model(self, step: Node[Any]) -> Method:
        step = step.pretraining if isinstance(step, Snapshot) else step
        assert isinstance(step, Initialise)
        if not isinstance(step, Pretrain):
            return step.build()
        tiles = self._training_tiles(step) or UNKNOWN_TILES
        setup = Setup(
            **dict(step.sizes), tiles=tiles, classes=2, batch_size=min(step.batch_size, tiles), steps=1000
        )
        if step.init:
            config = step.init.fill_in(step.config, self.context)
            return self.context.get(step.init).build(step.method, config, setup)
        return step.method(step.config, setup)

    def _training_tiles(self, step: Pretrain) -> int | None:
        """The part that a trial learns from is known only once the trial can start."""
        with suppress(NotCached, BenchError):
            return len(self.context.get(step.tiles).rows)
        return None

    def _count(self, store: Node[Any]) -> int:
        return len(self.context.get(_plain(store).tiles).manifest)

    def _side(self, store: Node[Any]) -> int:
        size = _plain(store).size
        return self.context.get(size) if isinstance(size, Node) else size

    def _seconds(self, footprint: Footprint, tiles: float, *, exact: bool = False) -> float | None:
        if not (self.is_here and tiles):
            return None
        return footprint.flops * tiles / (OF_PEAK * self._peaks[exact])

    @cached_property
    def _peaks(self) -> tuple[float, float]:
        """In training, and in fp32. On a CPU, bf16 speeds up too little of a step to count."""
        hardware = self.context.hardware
        exact = flops_per_second(replace(hardware, precision="fp32"))
        return exact if hardware.device == "cpu" else flops_per_second(hardware), exact


def require_room(nodes: Iterable[Node[Any]], context: Context) -> None:
    """Of the steps that are not in the cache."""
    estimator, disk = Estimator(Context(context.hardware, context.chip)), 0
    for step in (node for node in nodes if isinstance(node, Step)):
        try:
            with only_looking():
                estimator.context.get(step)
        except NotCached:
            needs = estimator.of(step)
            if excess := estimator.excess(step, needs):
                raise BenchError(
                    f"Nothing was trained, since one step cannot run: {step.verb} {step}. {excess}"
                ) from None
            disk += needs.disk or 0
        except Exception:  # the run reports it in its place
            continue
    if disk:
        cache_folder().mkdir(parents=True, exist_ok=True)
        require_space(cache_folder(), disk, "The run")


def _plain(store: Node[Any]) -> Store:
    store = store.plain if isinstance(store, Normalise) else store
    assert isinstance(store, Store)
    return store


def _identity(step: Node[Any]) -> str:
    """Equal for the seeds and trials of one model."""
    step = step.pretraining if isinstance(step, Snapshot) else step
    assert isinstance(step, Initialise)
    config = step.config.model_dump(exclude={"learning_rate"})
    data = [step.store.id, step.batch_size, step.init and step.init.id] if isinstance(step, Pretrain) else []
    return digest([step.method.name, config, step.sizes, data])
