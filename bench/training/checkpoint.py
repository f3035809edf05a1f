"""Weights of a finished run, and the state from which an unfinished one goes on."""

import pickle
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from bench.progress import note
from bench.storage import buffered, content_hash, replacing, require_format

FORMAT = 1


class Checkpoint(NamedTuple):
    step: int
    """Steps done."""
    seconds: float
    log: list[dict[str, Any]]
    method: dict[str, Tensor]
    optimiser: dict[str, Any]
    scaler: dict[str, Any]


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    with replacing(path) as temporary, buffered(temporary) as file:
        torch.save({"format": FORMAT, **checkpoint._asdict()}, file)


def load_checkpoint(path: Path) -> Checkpoint | None:
    if not path.exists():
        return None
    content = BytesIO(path.read_bytes())  # a disk that fails for a moment is no reason to start again
    try:
        with ZipFile(content) as packed:
            if name := packed.testzip():  # torch writes checksums, and does not check them
                raise BadZipFile(name)
        content.seek(0)
        saved = torch.load(content, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, ValueError, BadZipFile, pickle.UnpicklingError):
        note(f"The checkpoint {path} is damaged; training from the start.")
        return None
    require_format(path, saved.pop("format"), FORMAT)
    return Checkpoint(**saved)


def save_weights(path: Path, model: nn.Module) -> str:
    """Returns a hash of the file."""
    # Copied, because safetensors refuses tensors that share memory.
    state = {name: tensor.cpu().clone().contiguous() for name, tensor in model.state_dict().items()}
    path.write_bytes(save(state, metadata={"bench_format": str(FORMAT)}))
    return content_hash(path)


def load_weights(path: Path, model: nn.Module) -> None:
    with safe_open(path, "pt") as file:
        require_format(path, int(file.metadata()["bench_format"]), FORMAT)
    model.load_state_dict(load_file(path), strict=True)
