"""Adding a dataset, and opening it only if it still is what was added."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path

from rich.filesize import decimal

from bench.cache import cached, digest
from bench.codehash import code_digest
from bench.errors import BenchError, Undecided, some, unknown
from bench.interfaces.dataset import Dataset, Sample
from bench.plugin_files import as_typed
from bench.progress import note
from bench.registry import DATASETS, require_name
from bench.storage import Place, home
from bench.tiles.custom import dataset as custom
from bench.tiles.custom.dataset import CustomDataset
from bench.tiles.custom.reading import Options
from bench.tiles.custom.settling import settle
from bench.tiles.folders import require_tiling_ended
from bench.tiles.images import load, pixel_hash
from bench.tiles.manifest import Manifest, scan, with_test_part
from bench.tiles.packs import contents_of, is_pack, unpacked
from bench.tiles.registrations import (
    Registration,
    is_gone,
    is_registered,
    read_registration,
    write_registration,
)

SPOT_CHECKS = 32
TILE_MPP = 0.05, 16


@dataclass(frozen=True)
class OpenedDataset:
    """A dataset as it is on this machine."""

    dataset: type[Dataset]
    manifest: Manifest
    caveats: tuple[str, ...]
    root: Path
    samples: Sequence[Sample]
    """Empty if the folder has gone; tile stores built before that still serve."""
    refusal: str | None = None
    """Why an earlier version's registration cannot be read by today's rules."""

    @property
    def question(self) -> str | None:
        """What the user has to say before its ids can be trusted."""
        if self.refusal or not issubclass(self.dataset, CustomDataset):
            return self.refusal
        return custom.question(self.dataset, self.root)

    @property
    def may_leak(self) -> bool:
        """Whether a split could part what the `question` is about."""
        if self.refusal or not issubclass(self.dataset, CustomDataset):
            return bool(self.refusal)
        reading = self.dataset.description.reading
        return reading is not None and reading.may_leak


def add_dataset(
    name: str | type[Dataset],
    path: Place,
    *,
    labelled: bool | None = None,
    label: str | None = None,
    group: str | None = None,
    split: str | None = None,
    hospital: str | None = None,
    template: str | None = None,
    patients: Place | None = None,
    disease: str | None = None,
    cohort: str | None = None,
    mpp: float | None = None,
) -> None:
    """Checks every image at `path` and remembers the place as dataset `name`. No image is copied.

    Under a new name, `path` is a folder, table or container of your own, and the other arguments apply. They
    are the options of `bench data add`, with `template` for `--path`. If the name was added before, they keep
    their values unless given anew. A pack from `bench leaderboard pack` is unpacked, and "all" adds each
    dataset in it.
    """
    root = Path(path).expanduser().absolute()
    root = root.parent.resolve() / root.name if root.is_file() else root.resolve()  # a table may be a link
    if not root.exists():
        raise BenchError(f"There is no folder or file {path}. Check the path.")
    if mpp is not None and not TILE_MPP[0] <= mpp <= TILE_MPP[1]:
        raise BenchError(f"--mpp {mpp:g} is no tile's. Give micrometres per pixel, such as 0.5 for 20x.")
    options = Options(
        labelled=labelled,
        label=label,
        group=group,
        split=split,
        hospital=hospital,
        path=template,
        patients=str(Path(patients).expanduser().absolute()) if patients else None,
        disease=disease,
        cohort=cohort,
        mpp=mpp,
    )
    if is_pack(root):
        if options != Options():
            raise BenchError(f"The datasets in {path} know their labels and groups. Leave those options out.")
        _add_packed(name if isinstance(name, str) else name.name, root)
        return
    if isinstance(name, str) and _is_custom(name):
        _add_custom(name.lower(), root, options)
        return
    dataset = DATASETS.get(name)
    if options != Options():
        raise BenchError(f"{dataset.name} knows its labels, groups and disease. Leave those options out.")
    root = _prepared(dataset, root)
    samples = _list(dataset, root)
    _save(dataset, root, samples, scan(dataset, samples))


def _add_packed(name: str, pack: Path) -> None:
    contents = contents_of(pack)
    for one in contents:  # a name could be that of a Python file in the pack
        if one not in DATASETS.installed:
            raise unknown(f"dataset in {pack.name}:", one, DATASETS.installed)
    if name.lower() not in ("all", *contents):
        raise unknown(f"dataset in {pack.name}:", name, ["all", *contents])
    folder = unpacked(pack)
    for one, packed in contents.items():
        if name.lower() in ("all", one):
            add_dataset(one, folder / packed.root)
            if read_registration(one).manifest.fingerprint != packed.fingerprint:
                note(f"{one} is not read here as it was when it was packed, so its runs form another board.")


def _add_custom(name: str, path: Path, options: Options) -> None:
    require_name(name)
    if name not in custom.names() and (near := get_close_matches(name, DATASETS.installed, 1, 0.85)):
        note(f"{name} is added as data of your own. If you meant {near[0]}, add it under that name.")
    moved = True
    with suppress(BenchError):
        moved = not is_registered(name) or not _is_at(read_registration(name).root, path)
    _keep_custom(_read_custom(name, path, custom.with_earlier(name, options, moved=moved)))


def _is_at(root: Path, path: Path) -> bool:
    """A folder may have been read through its table."""
    return root == path or (root.is_file() and root.parent == path)


def _read_custom(name: str, path: Path, options: Options) -> OpenedDataset:
    try:
        settled = settle(path, options)
    except Undecided as question:
        raise BenchError(question.proposing(partial(custom.command, name, path, options))) from question
    dataset = custom.describe(name, settled, options)
    _require_some(dataset, settled.root, settled.samples)
    return OpenedDataset(dataset, scan(dataset, settled.samples), (), settled.root, settled.samples)


def _keep_custom(opened: OpenedDataset) -> None:
    assert issubclass(opened.dataset, CustomDataset)
    _save(opened.dataset, opened.root, opened.samples, opened.manifest)
    custom.save(opened.dataset)


def _is_custom(name: str) -> bool:
    plug_ins = {pattern.partition(":")[0] for pattern in DATASETS.installed} | DATASETS.broken.keys()
    return name.lower() in custom.names() or not (
        name.endswith(".py") or name.lower().partition(":")[0] in plug_ins
    )


def _prepared(dataset: type[Dataset], root: Path) -> Path:
    if dataset.info.synthetic:
        raise BenchError(f"{dataset.name} is generated and needs no folder. Use it as it is.")
    if dataset.name in custom.names():
        raise BenchError(f"You have added other data as {dataset.name}. Register another name.")
    if not root.is_dir() and not dataset.takes_file:
        raise BenchError(f"{root} is not a folder. {_expects(dataset)}")
    return dataset().prepare(root, home() / "tiles" / dataset.name)


def how_to_get(dataset: type[Dataset]) -> str:
    add = f"`bench data add {as_typed(dataset)} PATH`"
    if not (archive := dataset.info.archive):
        where = f"Its paper says where to get it: {dataset.info.citation}. " if dataset.info.citation else ""
        return f"{where}Run {add}. {_expects(dataset)}"
    fetch = f"`bench data fetch {as_typed(dataset)}` ({decimal(archive.size)})"
    return f"Run {fetch} or, if you have it, {add}. {_expects(dataset)}"


def is_ready(dataset: type[Dataset]) -> bool:
    return dataset.info.synthetic or is_registered(dataset.name)


def never_added(
    targets: Sequence[type[Dataset]], sources: Sequence[type[Dataset]]
) -> dict[type[Dataset], str]:
    """Those of a suite's targets that can be skipped, each with what to tell the user. A source cannot."""
    needed = {*(source.name for source in sources), *custom.names()}  # one's own were all added once
    absent = [target for target in targets if not is_ready(target) and target.name not in needed]
    unchecked = ", so no source was checked for its test tiles" if sources else ""
    return {one: f"It has not been added{unchecked}. {how_to_get(one)}" for one in absent}


def require_added(datasets: Iterable[type[Dataset]]) -> None:
    if missing := [dataset for dataset in datasets if not is_ready(dataset)]:
        raise BenchError(
            "\n".join(f"The dataset {kind.name} has not been added. {how_to_get(kind)}" for kind in missing)
        )


def open_dataset(dataset: type[Dataset]) -> OpenedDataset:
    opened = _generated(dataset) if dataset.info.synthetic else _added(dataset)
    if not opened.samples:
        return opened
    manifest = opened.manifest.with_columns(opened.samples, opened.dataset.info.group_kind)
    return replace(opened, manifest=manifest)


def _added(dataset: type[Dataset]) -> OpenedDataset:
    require_added([dataset])
    saved = read_registration(dataset.name, as_typed(dataset))
    root, manifest = saved.root, saved.manifest
    if issubclass(dataset, CustomDataset):
        dataset = custom.load(dataset.name)  # it may have been added again since
    if is_gone(root):
        require_tiling_ended(root.parent)
        note(f"{root} is gone; using {dataset.name} as it was when it was added.")
        return OpenedDataset(dataset, manifest, saved.caveats, root, ())
    if issubclass(dataset, CustomDataset) and dataset.description.reading is None:
        return _migrated(dataset, saved)
    samples = _list(dataset, root)
    if _listing(dataset, samples) != saved.listing or manifest.sketches is None:
        now = scan(dataset, samples)
        if _content(now) != _content(manifest):
            raise _changed(dataset, root, {str(row[0]) for row in _rows(now) ^ _rows(manifest)})
        manifest = now
        _save(dataset, root, samples, manifest)
    return OpenedDataset(dataset, manifest, tuple(dataset().caveats(samples)), root, samples)


def _migrated(dataset: type[CustomDataset], saved: Registration) -> OpenedDataset:
    """Version 1 passed over ids, splits and masks. Its images are read anew, if they are still the same."""
    note(f"{dataset.name} was added by an earlier version, and is read again.")
    try:
        opened = _read_custom(dataset.name, saved.root, dataset.description.options)
    except BenchError as error:
        return OpenedDataset(dataset, saved.manifest, saved.caveats, saved.root, (), refusal=str(error))
    assert issubclass(opened.dataset, CustomDataset) and opened.dataset.description.reading
    before, now = (_pictures(manifest) for manifest in (saved.manifest, opened.manifest))
    changed = {origin for origin, _ in before ^ now} - set(opened.dataset.description.reading.masks)
    if saved.root.is_file() and not changed:
        changed = _relabelled(saved.manifest, opened.manifest)
    if changed:
        raise _changed(dataset, saved.root, changed)
    _keep_custom(opened)
    return opened


def _pictures(manifest: Manifest) -> set[tuple[str, str]]:
    return set(zip(manifest.origins.tolist(), manifest.pixels.tolist(), strict=True))


def _relabelled(before: Manifest, now: Manifest) -> set[str]:
    """The tiles of classes that have been divided. Today's rules only join classes, or drop them."""
    labels = dict(zip(now.origins.tolist(), now.labels.tolist(), strict=True))
    pairs = {
        origin: (label, labels[origin])
        for origin, label in zip(before.origins.tolist(), before.labels.tolist(), strict=True)
    }
    usual = dict(reversed([pair for pair, _ in Counter(pairs.values()).most_common()]))
    return {origin for origin, (old, new) in pairs.items() if usual[old] != new}


def _changed(dataset: type[Dataset], root: Path, origins: set[str]) -> BenchError:
    return BenchError(
        f"{dataset.name} has changed since it was added: {some(sorted(origins)) or 'its classes'}. "
        f"Restore {root}, or run `bench data add {as_typed(dataset)} PATH` to use it as it is now."
    )


def _generated(dataset: type[Dataset]) -> OpenedDataset:
    samples = _list(dataset, Path())

    def build(folder: Path) -> None:
        (folder / "manifest.json").write_text(json.dumps(scan(dataset, samples).to_json(measured=True)))

    inputs = {
        "code": code_digest(dataset, scan),
        "listing": _listing(dataset, samples),
        # The code may depend on values that its text does not show.
        "pixels": [pixel_hash(load(sample)) for sample in samples[:: max(1, len(samples) // SPOT_CHECKS)]],
    }
    entry = cached("generated", inputs, build, subject=dataset.name)
    manifest = Manifest.from_json(json.loads((entry / "manifest.json").read_bytes()))
    return OpenedDataset(dataset, manifest, tuple(dataset().caveats(samples)), Path(), samples)


def _expects(dataset: type[Dataset]) -> str:
    return f"The folder should hold {dataset.info.layout or 'its images'}."


def _list(dataset: type[Dataset], root: Path) -> list[Sample]:
    samples = list(dataset().samples(root))
    _require_some(dataset, root, samples)
    return samples


def _require_some(dataset: type[Dataset], root: Path, samples: Sequence[Sample]) -> None:
    if not samples:
        raise BenchError(f"{root} holds no images of {dataset.name}. {_expects(dataset)}")


def _listing(dataset: type[Dataset], samples: Sequence[Sample]) -> str:
    """Tells, without decoding, that nothing has changed."""

    def stamp(image: object) -> tuple[int, int, int] | None:
        if not isinstance(image, Path):
            return None
        try:
            status = image.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    rows = [(s.origin, s.label, s.group, s.split, s.slide, stamp(s.container or s.image)) for s in samples]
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
