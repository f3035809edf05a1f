"""`bench.predict()` and `bench.summarise_slides()`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np
import torch
from numpy.typing import NDArray

from bench.deployment.applying import NAMING, Embedding, Job, SlideOptions, destination, is_same, opened
from bench.deployment.bundle import WEIGHTS, Model
from bench.deployment.heat_map import attention_map, heat_map
from bench.deployment.inputs import Reading
from bench.deployment.qupath import geojson
from bench.errors import BenchError
from bench.evaluation.pooling import SlideClassifier
from bench.progress import note
from bench.results.figures import png
from bench.storage import Place
from bench.tiles.drawn import is_drawn
from bench.tiles.manifest import members_of
from bench.tiles.tables import as_csv
from bench.weights.exposure import HASH_DIGITS, tiles_trained_on

if TYPE_CHECKING:
    import pandas as pd

TRAINED_ON, OF_SLIDE = "trained_on", "slide_"
DIGITS = "%.6g"


class Maps(NamedTuple):
    picture: Path
    geojson: Path


def predict(
    model: Place | Model,
    path: Place,
    out: Place | None = None,
    *,
    device: str = "auto",
    overwrite: bool = False,
    **options: Unpack[SlideOptions],
) -> "pd.DataFrame":
    """A row for each tile, with the `predicted` class, each probability as `p_CLASS`, and `trained_on`.

    A model of slides gives each tile's `attention`, and its slide's `slide_predicted` and `slide_p_CLASS`.
    `out` is a .csv file. Beside it go a summary of the slides and, for each slide, a map and its GeoJSON.
    """
    import pandas as pd

    file, model = destination(out, ".csv"), opened(model)
    if model.head is None and model.pooling is None:
        raise BenchError("The model is an encoder without classes. Export a classifier with --target.")
    job, classes = Job("predict", model, path, options, device, overwrite), model.about.classes
    if model.pooling and not all(reading.slide or "slide" in reading.told for reading in job.readings):
        raise BenchError(
            f"The model classifies whole slides, and {path} does not tell each tile's. Give slides, the "
            "--out folder of `bench tile`, or a table with the columns path and slide."
        )

    def is_ours(old: Path) -> bool:
        return old == file or is_drawn(old)

    maps, earlier, summary = {}, None, None
    if file:
        maps = {reading: _maps(job, file, reading.slide) for reading in job.readings if reading.slide}
        if maps or "slide" in job.readings[0].told:
            summary = _side_file(job, file.with_name(f"{file.stem}-slides.csv"))
        earlier = _saved(file, classes)
        files = [file, *filter(None, [summary]), *(one for pair in maps.values() for one in pair)]
        job.claim(files, lambda old: earlier is not None and is_ours(old))

    known, parts = tiles_trained_on(model.folder / WEIGHTS) if model.folder else None, []
    for reading, features in job.features():
        answers = _answers(model, reading, features)
        if known is not None:
            answers[TRAINED_ON] = [pixels[:HASH_DIGITS] in known for pixels in reading.pixels]
        parts.append(_beside_its_names(reading, answers))
        if earlier and is_same(earlier, _as_saved(parts[-1], list(reading.columns), classes)):
            job.outputs = replace(job.outputs, recognises=is_ours)
        if file and len(job.readings) == 1:  # an earlier output that is not this job's keeps its map
            job.outputs.claim([file])
        if reading in maps:
            _draw(job, reading, answers, maps[reading])
    table = pd.concat(parts, ignore_index=True)
    if file:
        job.outputs.write(file, as_csv(table, DIGITS))
    if summary:
        job.outputs.write(summary, as_csv(summarise_slides(table), DIGITS))
        note(f"Wrote {summary}")
    job.require_all()
    return table


def summarise_slides(table: "pd.DataFrame") -> "pd.DataFrame":
    """A row for each slide of what `predict` gave.

    A model of slides gives its verdict. One of tiles gives the fraction of tiles in each class, and their
    mean probabilities, and no verdict: one tumour tile can decide a slide.
    """
    if "slide" not in table:
        raise BenchError("The table has no column slide. Predict on slides, or on a table that has one.")
    slides, names = table.groupby("slide", sort=False), list(map(str, table))
    summary = slides.size().to_frame("tiles")
    if f"{OF_SLIDE}predicted" in table:
        for name in (
            name for name in names if name == f"{OF_SLIDE}predicted" or name.startswith(f"{OF_SLIDE}p_")
        ):
            summary[name.removeprefix(OF_SLIDE)] = slides[name].first()
    else:
        scores = [name for name in names if name.startswith("p_")]
        for label in (name.removeprefix("p_") for name in scores):
            summary[f"fraction_{label}"] = (
                (table["predicted"].astype(str) == label).groupby(table["slide"]).mean()
            )
        summary[[f"mean_{name}" for name in scores]] = slides[scores].mean()
    if TRAINED_ON in table:
        summary[f"tiles_{TRAINED_ON}"] = slides[TRAINED_ON].sum()
    return summary.reset_index()


@torch.no_grad()
def _answers(model: Model, reading: Reading, features: NDArray[np.float32]) -> dict[str, Any]:
    if model.pooling:
        slides = [reading.slide] * len(features) if reading.slide else reading.told["slide"]
        probabilities, attention = _by_slide(model.pooling, torch.from_numpy(features), slides)
        return {"attention": attention} | _classified(probabilities, model.about.slide_classes, OF_SLIDE)
    assert model.head
    return _classified(
        model.head(torch.from_numpy(features)).double().softmax(dim=1).numpy(), model.about.classes
    )


def _by_slide(
    pooling: SlideClassifier, features: torch.Tensor, slides: Sequence[object]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """For each tile, its slide's probabilities and its own weight in them."""
    numbers = np.unique(np.array(slides), return_inverse=True)[1]
    verdicts, attention = [], np.empty(len(features))
    for rows in members_of(numbers):
        probabilities, weights = pooling.verdict(features[rows])
        verdicts.append(probabilities.numpy())
        attention[rows] = weights.numpy()
    return np.array(verdicts)[numbers], attention


def _classified(
    probabilities: NDArray[np.float64], classes: Sequence[str], prefix: str = ""
) -> dict[str, Any]:
    predicted = {f"{prefix}predicted": [classes[number] for number in probabilities.argmax(axis=1)]}
    return predicted | {f"{prefix}p_{name}": probabilities[:, n] for n, name in enumerate(classes)}


def _beside_its_names(reading: Reading, answers: dict[str, Any]) -> "pd.DataFrame":
    """A column of the user's table that could pass for an answer is renamed."""
    import pandas as pd

    told = {}
    for name, cells in reading.told.items():
        is_taken = name.removeprefix(OF_SLIDE) in ("predicted", "attention", TRAINED_ON, "path")
        told[f"table_{name}" if is_taken or name.removeprefix(OF_SLIDE).startswith("p_") else name] = cells
    return pd.DataFrame(reading.columns | told | answers)


def _maps(job: Job, file: Path, slide: str) -> Maps:
    folder, stem = file.parent, file.stem
    if len(job.readings) > 1:
        folder, stem = folder / f"{stem}-maps", slide
    # Not STEM.geojson, which may well hold the slide's outlines.
    return Maps(folder / f"{stem}.png", _side_file(job, folder / f"{stem}-tiles.geojson"))


def _side_file(job: Job, path: Path) -> Path:
    return path if job.outputs.overwrite else job.outputs.place_for(path)


def _draw(job: Job, reading: Reading, answers: dict[str, Any], maps: Maps) -> None:
    about, cut = job.model.about, reading.cut
    assert cut
    title = f"{reading.files[0].name}: {about.method}, trained on {about.origin['target']}"
    if job.model.pooling:
        verdict = answers[f"{OF_SLIDE}predicted"][0]
        title += f". Verdict: {verdict} ({answers[f'{OF_SLIDE}p_{verdict}'][0]:.2f})"
        figure = attention_map(title, cut, answers["attention"], about.synthetic)
        shapes = geojson(cut, {"attention": answers["attention"]})
    else:
        scores = {f"p_{name}": answers[f"p_{name}"] for name in about.classes}
        probabilities = np.column_stack(list(scores.values()))
        figure = heat_map(title, cut, probabilities, about.classes, about.synthetic)
        shapes = geojson(cut, scores, about.classes, probabilities.argmax(axis=1).tolist())
    job.outputs.write(maps.picture, png(figure))
    job.outputs.write(maps.geojson, shapes)
    note(f"Drew {maps.picture}, and {maps.geojson} for QuPath")


def _as_saved(table: "pd.DataFrame", names: list[str], classes: Sequence[str]) -> Embedding:
    return Embedding(
        table[[f"p_{name}" for name in classes]].to_numpy(np.float32), table[[*names, "predicted"]]
    )


def _saved(file: Path, classes: Sequence[str]) -> Embedding | None:
    """The probabilities and the other columns, if the file is laid out as a classifier of tiles has it."""
    import pandas as pd

    with suppress(OSError, ValueError):
        header = [name for name in pd.read_csv(file, nrows=0) if name != TRAINED_ON]
        for names in NAMING:
            if classes and header == [*names, "predicted", *(f"p_{name}" for name in classes)]:
                return _as_saved(pd.read_csv(file, dtype=str, keep_default_na=False), names, classes)
    return None
