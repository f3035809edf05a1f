"""One pretraining on several devices: what the leader tells its workers, and what it gets back."""

import gc
import pkgutil
import sys
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import BaseModel, ValidationError
from safetensors.torch import load_file

from bench.cache import digest
from bench.codehash import code_digest
from bench.engine.curves import Curve
from bench.engine.team import JOB, work_on
from bench.errors import BenchError, Diverged
from bench.interfaces.method import Method, Setup, loss_scope
from bench.interfaces.settings import Settings
from bench.plugin_files import PREFIX, execute
from bench.tiles.store import TileStore
from bench.training.hardware import Hardware
from bench.training.loader import Loader
from bench.training.loop import History, train

TRAINED, HISTORY, FAILURE = ".trained.safetensors", ".history.json", ".failure.json"


class Job(BaseModel):
    method: str
    """As `module:class`."""
    file: Path | None
    """If the module is a plug-in's file."""
    config: dict[str, Any]
    stamp: str
    setup: Setup
    store: Path
    rows: list[int]
    hardware: Hardware
    seed: int
    checkpoint: Path
    title: str
    curve: Curve | None = None

    def method_and_config(self) -> tuple[type[Method], Settings]:
        if self.file:
            execute(self.file)
        method: type[Method] = pkgutil.resolve_name(self.method)
        config = method.Config.model_validate(self.config)
        if _stamp(method, config) != self.stamp:
            raise BenchError(
                f"A worker finds other code or settings for {method.name} than the run began with. "
                "Leave its files alone during a run, and install the same versions on all nodes."
            )
        return method, config

    def loader(self, labelled: bool) -> Loader:
        return Loader(TileStore.open(self.store), np.array(self.rows), self.setup.batch_size, labelled)


class Failure(BaseModel):
    kind: Literal["diverged", "mistake", "error"]
    message: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        if isinstance(error, Diverged | BenchError):
            return cls(kind="diverged" if isinstance(error, Diverged) else "mistake", message=str(error))
        return cls(kind="error", message=f"{type(error).__name__}: {error}")


class WorkerFailed(ChildProcessError):
    pass


def why_alone(method: type[Method], loader: Loader, devices: int) -> str | None:
    """The reason why this pretraining cannot be shared, if there is one."""
    if loss_scope(method) is None:
        return "its losses are marked neither @bench.per_tile nor @bench.gathering"
    if loader.batch_size % devices:
        return f"its {loader.batch_size} tiles do not divide among {devices} devices"
    found: object = sys.modules.get(method.__module__)
    for name in method.__qualname__.split("."):
        found = getattr(found, name, None)
    if method.__module__ == "__main__" or getattr(found, "name", None) != method.name:
        return "other processes cannot import its class; give the method as a file"
    return None


def train_jointly(
    model: Method,
    loader: Loader,
    hardware: Hardware,
    seed: int,
    checkpoint: Path,
    title: str,
    curve: Curve | None = None,
) -> History:
    """As `train` does. `checkpoint` lies in the unfinished cache entry, which all nodes must see."""
    method, folder, tiles = type(model), checkpoint.parent.absolute(), loader.store.tiles
    assert isinstance(tiles, np.memmap) and tiles.filename
    file = sys.modules[method.__module__].__file__ if method.__module__.startswith(PREFIX) else None
    job = Job(
        method=f"{method.__module__}:{method.__qualname__}",
        file=Path(file) if file else None,
        config=model.config.model_dump(),
        stamp=_stamp(method, model.config),
        setup=model.setup,
        store=Path(tiles.filename).parent,
        rows=loader.rows.tolist(),
        hardware=hardware,
        seed=seed,
        checkpoint=folder / checkpoint.name,
        title=title,
        curve=curve,
    )
    gc.collect()
    torch.cuda.empty_cache()  # the first worker shares this process's GPU
    try:
        (folder / JOB).write_text(job.model_dump_json())
        if death := work_on(folder, hardware.devices):
            raise _cause(folder / FAILURE, death)
        model.load_state_dict(load_file(folder / TRAINED))
        return History.model_validate_json((folder / HISTORY).read_bytes())
    finally:
        for name in (JOB, TRAINED, HISTORY, FAILURE):
            (folder / name).unlink(missing_ok=True)


def _cause(report: Path, death: str) -> Exception:
    try:
        failure = Failure.model_validate_json(report.read_bytes())
    except (FileNotFoundError, ValidationError):
        return WorkerFailed(f"{death}. A rerun goes on from the last checkpoint.")
    if failure.kind == "error":
        return WorkerFailed(f"{death}; the first error was {failure.message}")
    return Diverged(failure.message) if failure.kind == "diverged" else BenchError(failure.message)


def _stamp(method: type[Method], config: Settings) -> str:
    return digest([code_digest(method), code_digest(train), config])
