"""Reading other programs' checkpoints, safely and whole."""

import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from bench.errors import BenchError, some
from bench.suites.overrides import flat


class Mismatch(BenchError):
    """The tensors are not those of the network."""

    def __init__(self, problems: Mapping[str, Sequence[str]]) -> None:
        super().__init__("; ".join(f"{kind} {some(names)}" for kind, names in problems.items() if names))
        self.count = sum(map(len, problems.values()))


def _read(path: Path) -> object:
    """From safetensors, or a torch file of tensors and plain values. No object in it is ever run."""
    if path.is_dir() or not path.stat().st_size:
        raise BenchError(
            f"{path} is {'a folder' if path.is_dir() else 'empty'}. Give the file of the weights."
        )
    try:
        if path.suffix.lower() == ".safetensors":
            saved = load_file(path)
        else:
            with torch.serialization.safe_globals([Namespace]):  # trainers store their flags in one
                saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can raise nearly anything
        if foreign := re.search(r"GLOBAL (\S+)", str(error)):
            raise BenchError(
                f"{path} holds the object {foreign[1]}, and loading that could run code. "
                "Where you trust the file, save its tensors alone, and give that copy."
            ) from None
        raise BenchError(f"{path} is damaged or is no checkpoint. Copy or download it again.") from error
    return saved


def read_all_tensors(path: Path) -> dict[str, Tensor]:
    """At any depth, by their dotted names."""
    saved = _read(path)
    entries = flat(saved) if isinstance(saved, dict) else ()
    return {name: value for name, value in entries if isinstance(value, Tensor)}


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Those at its top, or under `model` or `state_dict`. No object in the file is ever run."""
    saved = _read(path)
    for wrapper in ("model", "state_dict"):
        if isinstance(saved, dict) and isinstance(inner := saved.get(wrapper), dict):
            saved = inner
    entries = saved.items() if isinstance(saved, dict) else ()
    # Saving from several processes, or after torch.compile, adds these prefixes.
    tensors = {
        re.sub(r"^(module\.|_orig_mod\.)+", "", str(k)): v for k, v in entries if isinstance(v, Tensor)
    }
    if not tensors:
        raise BenchError(f"{path} has no tensors at its top, or under `model` or `state_dict`. Give another.")
    return tensors


def load_strictly(
    network: nn.Module, tensors: Mapping[str, Tensor], *, prefix: str = "", unused: tuple[str, ...] = ()
) -> None:
    """Every tensor of `network` must be there, and no other but those whose names start with an `unused`.

    If any name bears `prefix`, only those that do are read.
    """
    if not any(name.startswith(prefix) for name in tensors):
        prefix = ""
    inside = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
    given = {name: value for name, value in inside.items() if not name.startswith(unused)}
    wanted = network.state_dict()
    # BatchNorm's step counter shapes no output, and older files lack it.
    given = {name: value for name, value in wanted.items() if name.endswith("num_batches_tracked")} | given
    shared = [name for name in wanted if name in given]
    problems = {
        "it lacks": [prefix + name for name in wanted if name not in given],
        "it has the unknown": [prefix + name for name in given if name not in wanted],
        "it has the wrong shape in": [
            f"{prefix}{name} ({list(given[name].shape)}, not {list(wanted[name].shape)})"
            for name in shared
            if given[name].shape != wanted[name].shape
        ],
        "it is not finite in": [prefix + name for name in shared if not given[name].isfinite().all()],
    }
    if any(problems.values()):
        raise Mismatch(problems)
    network.load_state_dict(given, strict=True)
