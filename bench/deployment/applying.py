"""`bench.embed()` and `bench.predict()`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack
from zipfile import BadZipFile

import numpy as np
import torch
from numpy.typing import NDArray

from bench.deployment.bundle import CONFIG, WEIGHTS, Model, load_model
from bench.deployment.heat_map import heat_map
from bench.deployment.inputs import Reading, read
from bench.errors import BenchError
from bench.evaluation.features import BATCH_SIZE, inference
from bench.outputs import Outputs
from bench.progress import note
from bench.results.figures import png
from bench.storage import Place
from bench.tiles.drawn import is_drawn
from bench.tiles.registrations import dataset_files
from bench.tiles.tables import inert
from bench.training.hardware import choose_hardware

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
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


def embed(
    model: Place | Model,
    path: Place,
    out: Place | None = None,
    *,
    device: str = "auto",
    overwrite: bool = False,
    **options: Unpack[SlideOptions],
) -> Embedding:
    """Of an image, of all images under a folder, or of a slide's tissue. `out` is an .npz file."""
    import pandas as pd

    file, model = _destination(out, ".npz"), _opened(model)
    outputs, reading = _job("embed", model, path, options, overwrite)
    if file:
        _claim(replace(outputs, recognises=lambda old: _saved(old) is not None), [file], model, reading)
    found = Embedding(_features(model, reading, device), pd.DataFrame(reading.columns))
    if file:
        outputs = replace(outputs, recognises=lambda old: _is_same(_saved(old), found))
        with outputs.writing(file) as temporary, temporary.open("wb") as stream:
            np.savez(stream, format=FORMAT, features=found.features, **reading.columns)  # type: ignore[arg-type]
    return found


def predict(
    model: Place | Model,
    path: Place,
    out: Place | None = None,
    *,
    device: str = "auto",
    overwrite: bool = False,
    **options: Unpack[SlideOptions],
) -> "pd.DataFrame":
    """A row for each tile, with the `predicted` class and each probability as `p_CLASS`.

    `out` is a .csv file. For a slide, the heat map is written beside it as .png.
    """
    import pandas as pd

    file, model = _destination(out, ".csv"), _opened(model)
    if model.head is None:
        raise BenchError("The model is an encoder without classes. Export a classifier with --target.")
    outputs, reading = _job("predict", model, path, options, overwrite)
    classes = model.about.classes

    def is_ours(old: Path) -> bool:
        return old == file or is_drawn(old)

    if file:
        picture, earlier = file.with_suffix(".png"), _saved_predictions(file, classes)
        files = [file, picture] if reading.is_slide else [file]
        claiming = replace(outputs, recognises=lambda old: earlier is not None and is_ours(old))
        _claim(claiming, files, model, reading)
    features = _features(model, reading, device)
    with torch.no_grad():
        probabilities = model.head(torch.from_numpy(features)).double().softmax(dim=1).numpy()
    columns = reading.columns | {"predicted": [classes[number] for number in probabilities.argmax(axis=1)]}
    table = pd.DataFrame(columns | {f"p_{name}": probabilities[:, n] for n, name in enumerate(classes)})
    if not file:
        return table
    if _is_same(earlier, Embedding(probabilities, pd.DataFrame(columns))):
        outputs = replace(outputs, recognises=is_ours)
    safe = table.map(lambda cell: inert(cell) if isinstance(cell, str) else cell)
    outputs.write(file, safe.to_csv(index=False, float_format="%.6g", lineterminator="\n"))
    if reading.survey:
        title = f"{Path(path).name}: {model.about.method}, trained on {model.about.origin['target']}"
        (bounds, survey), corners = reading.survey, table[["x", "y"]].to_numpy()
        figure = heat_map(title, bounds, survey, corners, probabilities, classes, model.about.synthetic)
        outputs.write(picture, png(figure))
        note(f"Drew {picture}")
    return table


def _job(
    command: str, model: Model, place: Place, options: SlideOptions, overwrite: bool
) -> tuple[Outputs, Reading]:
    path = Path(place).expanduser()
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    job = [model.folder or model.about, path, {key: float(value) for key, value in given.items()}]
    return Outputs(command, job, overwrite), read(path, model, given)


def _claim(outputs: Outputs, files: list[Path], model: Model, reading: Reading) -> None:
    exported = [model.folder / name for name in (CONFIG, WEIGHTS)] if model.folder else []
    outputs.claim(files, chain(reading.files, exported, dataset_files(files)))


def _saved(file: Path) -> Embedding | None:
    """If the file is laid out as `embed` does it."""
    import pandas as pd

    with suppress(OSError, ValueError, KeyError, EOFError, TypeError, BadZipFile), np.load(file) as saved:
        if (names := [name for name in saved if name not in ("format", "features")]) in NAMING:
            return Embedding(saved["features"], pd.DataFrame({name: saved[name] for name in names}))
    return None


def _saved_predictions(file: Path, classes: Sequence[str]) -> Embedding | None:
    """The probabilities and the other columns, if the file is laid out as `predict` does it."""
    import pandas as pd

    scores = [f"p_{name}" for name in classes]
    with suppress(OSError, ValueError):
        if list(pd.read_csv(file, nrows=0)) in [[*names, "predicted", *scores] for names in NAMING]:
            table = pd.read_csv(file, dtype=str, keep_default_na=False)
            return Embedding(table[scores].to_numpy(np.float32), table.drop(columns=scores))
    return None


def _is_same(old: Embedding | None, new: Embedding) -> bool:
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


def _opened(model: Place | Model) -> Model:
    return model if isinstance(model, Model) else load_model(model)


def _destination(out: Place | None, suffix: str) -> Path | None:
    if out is not None and (Path(out).suffix.lower() != suffix or Path(out).is_dir()):
        raise BenchError(f"--out {out} is not a {suffix} file. Give a name that ends in {suffix}.")
    return None if out is None else Path(out).expanduser()


def _features(model: Model, reading: Reading, device: str) -> NDArray[np.float32]:
    device = choose_hardware(device, "fp32").device
    if model.about.synthetic:
        note("SYNTHETIC: the model was trained on generated tiles, and says nothing about real tissue.")
    parts = []
    with inference(model.encoder, device) as encoder:
        quick = replace(model, encoder=encoder)
        while batch := list(islice(reading.tiles, BATCH_SIZE)):
            parts.append(quick.features(torch.stack(batch).to(device)).cpu().numpy().copy())
            if not np.isfinite(parts[-1]).all():
                raise BenchError("The model gave features that are not finite. Export it again in fp32.")
    model.encoder.cpu()
    features, crops = np.concatenate(parts), np.array(reading.crops)
    if len(features) > len(crops):
        features = np.add.reduceat(features, crops.cumsum() - crops) / crops[:, None].astype(np.float32)
    return features
