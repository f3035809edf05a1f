"""Whether this installation and this machine are fit for a run."""

import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, Literal

from rich.filesize import decimal

from bench.interfaces.settings import Settings
from bench.maintenance.pruning import cache_entries
from bench.storage import home

State = Literal["ok", "note", "fault"]
Examination = Callable[[], Iterator[tuple[State, str]]]
LITTLE_SPACE = 10 * 10**9
EXTRAS = {"hf": "transformers", "slurm": "submitit", "tensorboard": "tensorboard"}


class Finding(Settings):
    subject: str
    state: State
    """A `note` may limit what can be run; a `fault` needs mending."""
    text: str


def doctor() -> list[Finding]:
    """Tries the device, OpenSlide and the home folder, and looks for datasets. It uses no network."""
    examinations: dict[str, Examination] = {
        "Versions": _versions,
        "Device": _device,
        "OpenSlide": _openslide,
        "Home": _home,
        "Datasets": _datasets,
        "Plug-ins": _plug_ins,
        "Extras": _extras,
    }
    findings = []
    for subject, examine in examinations.items():
        try:
            for state, text in examine():
                findings.append(Finding(subject=subject, state=state, text=text))
        except Exception as error:  # a broken installation is what this is for
            findings.append(Finding(subject=subject, state="fault", text=f"{type(error).__name__}: {error}"))
    return findings


def _versions() -> Iterator[tuple[State, str]]:
    packages = (f"{name} {version(name)}" for name in ("gcmae-bench", "torch", "timm"))
    yield "ok", f"{', '.join(packages)}, Python {platform.python_version()}"


def _device() -> Iterator[tuple[State, str]]:
    import torch

    from bench.training.hardware import choose_hardware

    hardware = choose_hardware()
    layer = torch.nn.Conv2d(3, 8, 3, device=hardware.device)
    with hardware.autocast():
        layer(torch.ones(1, 3, 8, 8, device=hardware.device)).float().sum().backward()
    count = f" ({torch.cuda.device_count()} visible)" if hardware.device == "cuda" else ""
    yield "ok", f"{hardware.description}{count}; training precision {hardware.precision}"


def _openslide() -> Iterator[tuple[State, str]]:
    import openslide

    yield "ok", str(openslide.__library_version__)


def _home() -> Iterator[tuple[State, str]]:
    nearest = next(folder for folder in (home().absolute(), *home().absolute().parents) if folder.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        yield "fault", f"Cannot write in {nearest}: {error.strerror}. Set BENCH_HOME to another folder."
        return
    free, used = shutil.disk_usage(nearest).free, sum(entry.bytes for entry in cache_entries())
    yield "ok", f"{home()}: {decimal(free)} free; the cache takes {decimal(used)}"
    if free < LITTLE_SPACE:
        yield "note", "That is little room. Run `bench cache prune`, or set BENCH_HOME to a larger disk."


def _datasets() -> Iterator[tuple[State, str]]:
    from bench.registry import DATASETS
    from bench.tiles.registrations import is_gone, is_registered, read_registration

    absent = []
    for dataset in DATASETS.find("all"):
        if dataset.info.synthetic:
            continue
        if not is_registered(dataset.name):
            absent.append(dataset.name)
            continue
        saved = read_registration(dataset.name)
        if not is_gone(saved.root):
            yield "ok", f"{dataset.name}: {len(saved.manifest):,} tiles in {saved.root}"
        else:
            yield "note", f"{dataset.name}: {saved.root} is gone. Run `bench data add {dataset.name} PATH`."
    if absent:
        yield "note", f"Not added: {', '.join(absent)}. See `bench data --help`."


def _plug_ins() -> Iterator[tuple[State, str]]:
    from bench.registry import DATASETS, METHODS, PROTOCOLS, Registry

    registries: dict[str, Registry[Any]] = {"methods": METHODS, "datasets": DATASETS, "protocols": PROTOCOLS}
    yield "ok", ", ".join(f"{len(registry.installed)} {kind}" for kind, registry in registries.items())
    for registry in registries.values():
        for problem in registry.broken.values():
            yield "fault", str(problem)


def _extras() -> Iterator[tuple[State, str]]:
    if lacking := [extra for extra, module in EXTRAS.items() if find_spec(module) is None]:
        yield "note", f"Not installed: {', '.join(lacking)}. In the clone: pip install '.[{lacking[0]}]'"
    else:
        yield "ok", ", ".join(EXTRAS)
