"""Dataset registrations: which folder holds a dataset, and what it held when it was added."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.cache import cached, digest
from bench.codehash import code_digest
from bench.errors import BenchError, some
from bench.interfaces.dataset import Dataset, Sample
from bench.plugin_files import as_typed
from bench.progress import note
from bench.registry import DATASETS
from bench.storage import home, require_format, write_text
from bench.tiles.images import load, pixel_hash
from bench.tiles.manifest import Manifest, scan

FORMAT = 1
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


def add_dataset(name: str | type[Dataset], path: str | os.PathLike[str]) -> None:
    """Checks every image under `path` and remembers the folder as dataset `name`. Nothing is copied."""
    dataset = DATASETS.get(name)
    root = Path(path).expanduser().resolve()
    if dataset.info.synthetic:
        raise BenchError(f"{dataset.name} is generated and needs no folder. Use it as it is.")
    if not root.is_dir():
        raise BenchError(f"{path} is not a folder. {_expects(dataset)}")
    samples = _list(dataset, root)
    _save(dataset, root, samples, scan(dataset, samples))


def is_ready(dataset: type[Dataset]) -> bool:
    return dataset.info.synthetic or _registration(dataset).exists()


def open_dataset(dataset: type[Dataset]) -> Holding:
    if dataset.info.synthetic:
        return _generated(dataset)
    file, again = _registration(dataset), f"bench data add {as_typed(dataset)} PATH"
    if not file.exists():
        raise BenchError(f"The dataset {dataset.name} has not been added. Run `{again}`. {_expects(dataset)}")
    try:
        saved = json.loads(file.read_bytes())
        require_format(file, saved["format"], FORMAT)
        root, manifest = Path(saved["root"]), Manifest.from_json(saved["manifest"])
        listing, caveats = saved["listing"], tuple(saved["caveats"])
    except (ValueError, KeyError, TypeError) as error:
        raise BenchError(f"The registration {file} is damaged. Run `{again}`.") from error
    if not root.is_dir():
        note(f"{root} is gone; using {dataset.name} as it was when it was added.")
        return Holding(dataset, manifest, caveats, root, ())
    samples = _list(dataset, root)
    if _listing(dataset, samples) != listing:
        now = scan(dataset, samples)
        if now.fingerprint != manifest.fingerprint:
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
        (folder / "manifest.json").write_text(json.dumps(scan(dataset, samples).to_json()))

    inputs = {
        "code": code_digest(dataset, scan),
        "listing": _listing(dataset, samples),
        # The code may draw on values that its text does not show.
        "pixels": [pixel_hash(load(sample)) for sample in samples[:: max(1, len(samples) // SPOT_CHECKS)]],
    }
    entry = cached("generated", inputs, build)
    manifest = Manifest.from_json(json.loads((entry / "manifest.json").read_bytes()))
    return Holding(dataset, manifest, tuple(dataset().caveats(samples)), Path(), samples)


def _registration(dataset: type[Dataset]) -> Path:
    return home() / "datasets" / f"{dataset.name}.json"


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
        (sample.origin, sample.label, sample.group, sample.split, stamp(sample.image)) for sample in samples
    ]
    return digest([dataset.info.classes, rows])


def _rows(manifest: Manifest) -> set[tuple[object, ...]]:
    columns = (manifest.origins, manifest.labels, manifest.groups, manifest.splits, manifest.pixels)
    return set(zip(*(column.tolist() for column in columns), strict=True))


def _save(dataset: type[Dataset], root: Path, samples: Sequence[Sample], manifest: Manifest) -> None:
    registration = {
        "format": FORMAT,
        "root": str(root),
        "listing": _listing(dataset, samples),
        "caveats": list(dataset().caveats(samples)),
        "manifest": manifest.to_json(),
    }
    write_text(_registration(dataset), json.dumps(registration))
