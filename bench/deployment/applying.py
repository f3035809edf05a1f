"""What `embed` and `predict` have in common: running a model over its input, and claiming their files."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray

from bench.deployment.bundle import FILES, Model, load_model
from bench.deployment.inputs import Reading, read
from bench.errors import BenchError
from bench.evaluation.features import BATCH_SIZE, inference
from bench.outputs import Outputs
from bench.progress import note
from bench.storage import Place
from bench.tiles.registrations import dataset_files
from bench.training.hardware import choose_hardware

if TYPE_CHECKING:
    import pandas as pd

NAMING = [["path"], ["slide", "x", "y", "span"]]


class SlideOptions(TypedDict, total=False):
    """As for `bench tile`. `size` and `mpp` default to those of the tiles that the model was trained on."""

    size: int | None
    mpp: float | None
    slide_mpp: float | None
    min_tissue: float | None


@dataclass(frozen=True, eq=False)
class Embedding:
    features: NDArray[np.float32]
    tiles: "pd.DataFrame"
    """Row for row: `path`, or `slide` and the level-0 `x`, `y` and `span`."""


class Job:
    """One command on one input. Of several slides, one that fails does not stop the others."""

    def __init__(
        self,
        command: str,
        model: Model,
        place: Place,
        options: Mapping[str, Any],
        device: str,
        overwrite: bool,
        *,
        only_slides: bool = False,
    ) -> None:
        self.model, self.path = model, Path(place).expanduser()
        self.device = choose_hardware(device, "fp32").device
        self.given = {key: value for key, value in options.items() if value is not None}
        about = [model.folder or model.about, self.path, {key: float(n) for key, n in self.given.items()}]
        self.outputs = Outputs(command, about, overwrite)
        self.readings = read(self.path, model, self.given, only_slides=only_slides)
        self.failures: list[str] = []

    def claim(self, files: list[Path], recognises: Callable[[Path], bool] = lambda old: False) -> None:
        exported = [self.model.folder / name for name in FILES] if self.model.folder else []
        inputs = chain(*(reading.files for reading in self.readings), [self.path], exported)
        replace(self.outputs, recognises=recognises).claim(files, chain(inputs, dataset_files(files)))

    def features(self) -> Iterator[tuple[Reading, NDArray[np.float32]]]:
        if self.model.about.synthetic:
            note("SYNTHETIC: the model was trained on generated tiles, and says nothing about real tissue.")
        for reading in self.readings:
            try:
                values = self._features_of(reading)
            except BenchError as error:
                if len(self.readings) == 1:
                    raise
                note(f"Error: {error}")
                self.failures.append(str(error))
                continue
            yield reading, values
            reading.cut = None  # or a cohort's thumbnails would all stay in memory
        if self.failures and len(self.failures) == len(self.readings):
            self.require_all()

    def require_all(self) -> None:
        if self.failures:
            raise BenchError("\n".join(["These slides are missing from the output:", *self.failures]))

    def _features_of(self, reading: Reading) -> NDArray[np.float32]:
        parts = []
        with inference(self.model.encoder, self.device) as encoder:
            quick = replace(self.model, encoder=encoder)
            while batch := list(islice(reading.tiles, BATCH_SIZE)):
                parts.append(quick.features(torch.stack(batch).to(self.device)).cpu().numpy().copy())
                if not np.isfinite(parts[-1]).all():
                    raise BenchError("The model gave features that are not finite. Export it again in fp32.")
        self.model.encoder.cpu()
        features, crops = np.concatenate(parts), np.array(reading.crops)
        if len(features) > len(crops):
            features = np.add.reduceat(features, crops.cumsum() - crops) / crops[:, None].astype(np.float32)
        return features


def is_same(old: Embedding | None, new: Embedding) -> bool:
    """A file without a receipt is this job's output if it holds what the job has just computed."""
    if old is None or old.features.shape[1:] != new.features.shape[1:]:
        return False
    before, now = (
        {tuple(str(cell).removeprefix("'") for cell in row): n for n, row in enumerate(each.tiles.to_numpy())}
        for each in (old, new)
    )
    shared = [row for row in before if row in now]
    if "slide" in new.tiles:  # versions differ in what they take for tissue, so only places in both count
        places = {row[: len(NAMING[1])] for row in now}
        is_whole = len(shared) == sum(row[: len(NAMING[1])] in places for row in before) > 0
    else:
        is_whole = len(shared) == len(before) == len(now)
    if not is_whole:
        return False
    were, are = old.features[[before[row] for row in shared]], new.features[[now[row] for row in shared]]
    return bool(np.allclose(were, are, rtol=1e-3, atol=1e-3))


def opened(model: Place | Model) -> Model:
    return model if isinstance(model, Model) else load_model(model)


def destination(out: Place | None, suffix: str, otherwise: str = "") -> Path | None:
    if out is not None and (Path(out).suffix.lower() != suffix or Path(out).is_dir()):
        raise BenchError(f"--out {out} is not a {suffix} file. Give a name that ends in {suffix}{otherwise}.")
    return None if out is None else Path(out).expanduser()
