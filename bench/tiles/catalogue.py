"""Adding a dataset, and opening it only if it still is what was added."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from rich.filesize import decimal

from bench.cache import cached, digest
from bench.codehash import code_digest
from bench.errors import BenchError, some
from bench.interfaces.dataset import Dataset, Sample
from bench.plugin_files import as_typed
from bench.progress import note
from bench.registry import DATASETS, require_name
from bench.storage import home
from bench.tiles import own
from bench.tiles.images import load, pixel_hash
from bench.tiles.manifest import Manifest, scan, with_test_part
from bench.tiles.own_reading import Reading, require_tiling_ended
from bench.tiles.registrations import (
    Registration,
    is_gone,
    is_registered,
    read_registration,
    write_registration,
)

SPOT_CHECKS = 32


@dataclass(frozen=True)
class Holding:
    """A dataset as it is on this machine."""

    dataset: type[Dataset]
    manifest: Manifest
    caveats: tuple[str, ...]
    root: Path
    samples: Sequence[Sample]
    """Empty if the folder has gone; tile stores built before that still serve."""


def add_dataset(
    name: str | type[Dataset],
    path: str | os.PathLike[str],
    *,
    labelled: bool | None = None,
    group: str | None = None,
    patients: str | os.PathLike[str] | None = None,
    disease: str | None = None,
    cohort: str | None = None,
) -> None:
    """Checks every image at `path` and remembers the place as dataset `name`. No image is copied.

    Under a new name, `path` is a folder or table of your own, and the other arguments apply. `labelled` says
    whether to read classes. `group` is a regular expression that finds the patient or slide in an image's
    path. `patients` is a table of each slide's patient. Datasets of one `cohort` mean the same by an id.
    If the name was added before, these last four keep their values unless given anew.
    """
    root = Path(path).expanduser().absolute()
    root = root.parent.resolve() / root.name if root.is_file() else root.resolve()  # a table may be a link
    if not root.exists():
        raise BenchError(f"There is no folder or file {path}. Check the path.")
    dataset: type[Dataset]
    if isinstance(name, str) and _is_own(name):
        require_name(name.lower())
        if name.lower() not in own.names() and (
            near := get_close_matches(name.lower(), DATASETS.installed, 1, 0.85)
        ):
            note(f"{name} is added as data of your own. If you meant {near[0]}, add it under that name.")
        table = str(Path(patients).expanduser().absolute()) if patients else None
        options = own.with_earlier(name.lower(), own.Options(group, table, disease, cohort))
        reading = Reading(labelled=labelled, group_pattern=options.group, patients=options.patients)
        dataset, root = own.describe(name.lower(), root, reading, options.disease, options.cohort)
    else:
        dataset = DATASETS.get(name)
        if (labelled, group, patients, disease, cohort) != (None,) * 5:
            raise BenchError(f"{dataset.name} knows its labels, groups and disease. Leave those options out.")
        root = _prepared(dataset, root)
    samples = _list(dataset, root)
    _save(dataset, root, samples, scan(dataset, samples))
    if issubclass(dataset, own.OwnDataset):
        own.remember(dataset)


def _is_own(name: str) -> bool:
    plug_ins = {pattern.partition(":")[0] for pattern in DATASETS.installed} | DATASETS.broken.keys()
    return name.lower() in own.names() or not (
        name.endswith(".py") or name.lower().partition(":")[0] in plug_ins
    )


def _prepared(dataset: type[Dataset], root: Path) -> Path:
    if dataset.info.synthetic:
        raise BenchError(f"{dataset.name} is generated and needs no folder. Use it as it is.")
    if dataset.name in own.names():
        raise BenchError(f"You have added other data as {dataset.name}. Register another name.")
    if not root.is_dir():
        raise BenchError(f"{root} is not a folder. {_expects(dataset)}")
    return dataset().prepare(root, home() / "tiles" / dataset.name)


def how_to_get(dataset: type[Dataset]) -> str:
    add = f"`bench data add {as_typed(dataset)} PATH`"
    if not (archive := dataset.info.archive):
        return f"Run {add}. {_expects(dataset)}"
    fetch = f"`bench data fetch {as_typed(dataset)}` ({decimal(archive.size)})"
    return f"Run {fetch} or, if you have it, {add}. {_expects(dataset)}"


def is_ready(dataset: type[Dataset]) -> bool:
    return dataset.info.synthetic or is_registered(dataset.name)


def require_added(datasets: Iterable[type[Dataset]]) -> None:
    if missing := [dataset for dataset in datasets if not is_ready(dataset)]:
        raise BenchError(
            "\n".join(f"The dataset {kind.name} has not been added. {how_to_get(kind)}" for kind in missing)
        )


def open_dataset(dataset: type[Dataset]) -> Holding:
    if dataset.info.synthetic:
        return _generated(dataset)
    require_added([dataset])
    saved = read_registration(dataset.name, as_typed(dataset))
    root, manifest, again = saved.root, saved.manifest, f"bench data add {as_typed(dataset)} PATH"
    if is_gone(root):
        require_tiling_ended(root.parent)
        note(f"{root} is gone; using {dataset.name} as it was when it was added.")
        return Holding(dataset, manifest, saved.caveats, root, ())
    samples = _list(dataset, root)
    if _listing(dataset, samples) != saved.listing or manifest.sketches is None:
        now = scan(dataset, samples)
        if _content(now) != _content(manifest):
            changed = sorted({str(row[0]) for row in _rows(now) ^ _rows(manifest)})
            raise BenchError(
                f"{dataset.name} has changed since it was added: {some(changed) or 'its classes'}. "
                f"Restore {root}, or run `{again}` to use it as it is now."
            )
        manifest = now
        _save(dataset, root, samples, manifest)
    return Holding(dataset, manifest, tuple(dataset().caveats(samples)), root, samples)


def _generated(dataset: type[Dataset]) -> Holding:
    samples = _list(dataset, Path())

    def build(folder: Path) -> None:
        (folder / "manifest.json").write_text(json.dumps(scan(dataset, samples).to_json(measured=True)))

    inputs = {
        "code": code_digest(dataset, scan),
        "listing": _listing(dataset, samples),
        # The code may draw on values that its text does not show.
        "pixels": [pixel_hash(load(sample)) for sample in samples[:: max(1, len(samples) // SPOT_CHECKS)]],
    }
    entry = cached("generated", inputs, build, subject=dataset.name)
    manifest = Manifest.from_json(json.loads((entry / "manifest.json").read_bytes()))
    return Holding(dataset, manifest, tuple(dataset().caveats(samples)), Path(), samples)


def _expects(dataset: type[Dataset]) -> str:
    return f"The folder should hold {dataset.info.layout or 'its images'}."


def _list(dataset: type[Dataset], root: Path) -> list[Sample]:
    samples = list(dataset().samples(root))
    if not samples:
        raise BenchError(f"{root} holds no images of {dataset.name}. {_expects(dataset)}")
    return samples


def _listing(dataset: type[Dataset], samples: Sequence[Sample]) -> str:
    """Tells, without decoding, that nothing has changed."""

    def stamp(image: object) -> tuple[int, int, int] | None:
        if not isinstance(image, Path) or not image.exists():
            return None
        status = image.stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    rows = [
        (
            sample.origin,
            sample.label,
            sample.group,
            sample.split,
            sample.slide,
            stamp(sample.container or sample.image),
        )
        for sample in samples
    ]
    return digest([dataset.info.classes, rows])


def _rows(manifest: Manifest) -> set[tuple[object, ...]]:
    origins, labels, groups, pixels = (
        column.tolist() for column in (manifest.origins, manifest.labels, manifest.groups, manifest.pixels)
    )
    return set(zip(origins, labels, groups, with_test_part(manifest.splits.tolist()), pixels, strict=True))


def _content(manifest: Manifest) -> object:
    """Equal if files were only renamed."""
    return manifest.classes, Counter(row[1:] for row in _rows(manifest))


def _save(dataset: type[Dataset], root: Path, samples: Sequence[Sample], manifest: Manifest) -> None:
    caveats = tuple(dataset().caveats(samples))
    write_registration(dataset.name, Registration(root, _listing(dataset, samples), caveats, manifest))
