"""`bench.embed()` and `bench.predict()`."""

from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack

import numpy as np
import torch
from numpy.typing import NDArray

from bench.deployment.bundle import Model, load_model
from bench.deployment.heat_map import heat_map
from bench.deployment.inputs import Reading, is_slide, read
from bench.errors import BenchError
from bench.evaluation.features import BATCH_SIZE, inference
from bench.progress import note
from bench.results.figures import is_replaceable, save_figure
from bench.storage import Place, replacing, write_text
from bench.tiles.tables import inert
from bench.training.hardware import choose_hardware

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1


class SlideOptions(TypedDict, total=False):
    """As for `bench tile`. `size` and `mpp` default to those of the tiles that the model was fitted on."""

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
    **options: Unpack[SlideOptions],
) -> Embedding:
    """Of an image, of all images under a folder, or of a slide's tissue. `out` is an .npz file."""
    import pandas as pd

    file = _destination(out, ".npz")
    features, reading = _features(_opened(model), Path(path).expanduser(), device, options)
    if file:
        with replacing(file) as temporary, temporary.open("wb") as stream:
            np.savez(stream, format=FORMAT, features=features, **reading.columns)  # type: ignore[arg-type]
    return Embedding(features, pd.DataFrame(reading.columns))


def predict(
    model: Place | Model,
    path: Place,
    out: Place | None = None,
    *,
    device: str = "auto",
    **options: Unpack[SlideOptions],
) -> "pd.DataFrame":
    """A row for each tile, with the `predicted` class and each probability as `p_CLASS`.

    `out` is a .csv file. For a slide, the heat map is written beside it as .png.
    """
    import pandas as pd

    file, model = _destination(out, ".csv"), _opened(model)
    if model.head is None:
        raise BenchError("The model is an encoder without classes. Export a classifier with --target.")
    if (
        file
        and not is_replaceable(picture := file.with_suffix(".png"))
        and is_slide(Path(path).expanduser(), 0)
    ):
        raise BenchError(f"{picture} is in the place of a heat map. Choose another --out.")
    features, reading = _features(model, Path(path).expanduser(), device, options)
    with torch.no_grad():
        probabilities = model.head(torch.from_numpy(features)).double().softmax(dim=1).numpy()
    classes = model.about.classes
    columns = reading.columns | {"predicted": [classes[number] for number in probabilities.argmax(axis=1)]}
    table = pd.DataFrame(columns | {f"p_{name}": probabilities[:, n] for n, name in enumerate(classes)})
    if file:
        safe = table.map(lambda cell: inert(cell) if isinstance(cell, str) else cell)
        write_text(file, safe.to_csv(index=False, float_format="%.6g", lineterminator="\n"))
    if file and reading.slide:
        title = f"{Path(path).name}: {model.about.method}, fitted on {model.about.origin['target']}"
        corners = table[["x", "y"]].to_numpy()
        figure = heat_map(title, *reading.slide, corners, probabilities, classes, model.about.synthetic)
        save_figure(figure, file.with_suffix(".png"))
        note(f"Drew {file.with_suffix('.png')}")
    return table


def _opened(model: Place | Model) -> Model:
    return model if isinstance(model, Model) else load_model(model)


def _destination(out: Place | None, suffix: str) -> Path | None:
    if out is not None and (Path(out).suffix.lower() != suffix or Path(out).is_dir()):
        raise BenchError(f"--out {out} is not a {suffix} file. Give a name that ends in {suffix}.")
    return None if out is None else Path(out).expanduser()


def _features(
    model: Model, path: Path, device: str, options: SlideOptions
) -> tuple[NDArray[np.float32], Reading]:
    device = choose_hardware(device, "fp32").device
    if model.about.synthetic:
        note("SYNTHETIC: the model was fitted on generated tiles, and says nothing about real tissue.")
    reading, parts = read(path, model, options), []
    with inference(model.encoder, device) as encoder:
        quick = replace(model, encoder=encoder)
        while batch := list(islice(reading.tiles, BATCH_SIZE)):
            parts.append(quick.features(torch.stack(batch).to(device)).cpu().numpy().copy())
            if not np.isfinite(parts[-1]).all():
                raise BenchError("The model gave features that are not finite. Export it again in fp32.")
    model.encoder.cpu()
    return np.concatenate(parts), reading
