"""`bench.embed()` and `bench.embed_slides()`."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Unpack
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from bench.cache import digest
from bench.deployment.applying import NAMING, Embedding, Job, SlideOptions, destination, is_same, opened
from bench.deployment.bundle import Model
from bench.deployment.inputs import Cut, Reading
from bench.errors import BenchError
from bench.slides.job import VERSION
from bench.storage import Place

FORMAT = 1
H5_FORMAT = 1
MAGNIFICATIONS = {0.16: 80, 0.2: 60, 0.3: 40, 0.6: 20, 1.2: 10, 2.4: 5}
"""As TRIDENT names them, by the um/px that each lies below."""


def embed(
    model: Place | Model,
    path: Place,
    out: Place | None = None,
    *,
    device: str = "auto",
    overwrite: bool = False,
    **options: Unpack[SlideOptions],
) -> Embedding:
    """Of an image, of a folder or table of images, or of the tissue of slides. `out` is an .npz file."""
    import pandas as pd

    file = destination(out, ".npz", ", or a folder with --format h5")
    job = Job("embed", opened(model), path, options, device, overwrite)
    if file:
        job.claim([file], lambda old: _saved(old) is not None)
    parts = [(features, pd.DataFrame(reading.columns)) for reading, features in job.features()]
    found = Embedding(
        np.concatenate([one for one, _ in parts]), pd.concat([one for _, one in parts], ignore_index=True)
    )
    if file:
        outputs = replace(job.outputs, recognises=lambda old: is_same(_saved(old), found))
        with outputs.writing(file) as temporary, temporary.open("wb") as stream:
            np.savez(stream, format=FORMAT, features=found.features, **found.tiles.to_dict("list"))  # type: ignore[arg-type]
    job.require_all()
    return found


def embed_slides(
    model: Place | Model,
    slides: Place,
    out: Place,
    *,
    device: str = "auto",
    overwrite: bool = False,
    **options: Unpack[SlideOptions],
) -> list[Path]:
    """Writes `out`/SLIDE.h5 for a slide, or for each in a folder, as TRIDENT and CLAM read them.

    A second call goes on with the slides that are missing or have changed.
    """
    import h5py

    folder = Path(out).expanduser()
    if folder.suffix.lower() in (".h5", ".npz"):
        raise BenchError(f"--format h5 writes a file for each slide. Give --out a folder, not {out}.")
    job = Job("embed", opened(model), slides, options, device, overwrite, only_slides=True)
    files = {reading: folder / f"{reading.slide}.h5" for reading in job.readings}
    job.claim(list(files.values()))

    def key(reading: Reading) -> str:
        versions = [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, reading.files)]
        return digest([job.model.about, job.given, versions, VERSION])

    def is_done(reading: Reading) -> bool:
        if overwrite or not job.outputs.owns(files[reading]):
            return False
        with h5py.File(files[reading]) as saved:
            return bool(saved.attrs["bench_key"] == key(reading))

    job.readings = [reading for reading in job.readings if not is_done(reading)]
    for reading, features in job.features():
        assert reading.cut and reading.slide
        with job.outputs.writing(files[reading]) as temporary:
            _write_h5(temporary, reading.slide, features, reading.cut, job.model.about.method, key(reading))
    job.require_all()
    return list(files.values())


def _write_h5(file: Path, name: str, features: NDArray[np.float32], cut: Cut, encoder: str, key: str) -> None:
    import h5py

    with h5py.File(file, "w") as saved:
        saved.attrs.update(bench_format=H5_FORMAT, bench_key=key)
        saved.create_dataset("features", data=features).attrs.update(name=name, encoder=encoder)
        saved.create_dataset("coords", data=cut.corners).attrs.update(
            name=name,
            patch_size=cut.size,
            patch_size_level0=cut.survey.span,
            level0_magnification=_magnification(cut.mpp),
            target_magnification=_magnification(cut.mpp * cut.survey.span / cut.size),
            overlap=0,
            level0_width=cut.dimensions[0],
            level0_height=cut.dimensions[1],
        )


def _magnification(mpp: float) -> float:
    return next((power for limit, power in MAGNIFICATIONS.items() if mpp < limit), round(10 / mpp, 2))


def _saved(file: Path) -> Embedding | None:
    """If the file is laid out as `embed` does it."""
    import pandas as pd

    with suppress(OSError, ValueError, KeyError, EOFError, TypeError, BadZipFile), np.load(file) as saved:
        if (names := [name for name in saved if name not in ("format", "features")]) in NAMING:
            return Embedding(saved["features"], pd.DataFrame({name: saved[name] for name in names}))
    return None
