"""The samples of a user's folder: class folders or a pool, with or without train, val and test above them."""

import re
from collections.abc import Iterator
from pathlib import Path

from bench.errors import BenchError, some
from bench.interfaces.dataset import Sample, Split
from bench.tiles.folders import SPLITS, image_entries, images_in

NO_CLASS = re.compile(
    r"(slide|wsi|scan|patient|case|subject|batch)([\W_\d].*)?|tcga-.*|images|tiles|patches", re.I
)


def has_classes(root: Path) -> bool:
    """Whether its images lie in folders that may be classes, and are not named like slides or patients."""
    names = {path.name for _, part in _parts(root) for path in image_entries(part) if path.is_dir()}
    return not all(NO_CLASS.fullmatch(name) for name in names)


def read_samples(root: Path, labelled: bool) -> Iterator[Sample]:
    for split, part in _parts(root):
        if labelled and (loose := [path.name for path in image_entries(part) if not path.is_dir()]):
            raise BenchError(
                f"{part} has images outside any class folder: {some(loose)}. "
                "Move them, or add --unlabelled if the folders are not classes."
            )
        for path in images_in(part):
            label = path.relative_to(part).parts[0] if labelled else None
            yield Sample(path.relative_to(root).as_posix(), path, label, split=split)


def _parts(root: Path) -> list[tuple[Split | None, Path]]:
    """The folders of the splits, or else the one that holds everything."""
    found = image_entries(root)
    splits = [path for path in found if path.name.lower() in SPLITS]
    if splits and (others := [path.name for path in found if path not in splits]):
        raise BenchError(
            f"{root} has {splits[0].name}/ and also images in {some(others)}, which is no split. "
            "Move those into train, val or test, or away."
        )
    if splits:
        return [(SPLITS[path.name.lower()], path) for path in splits]
    if len(found) == 1 and found[0].is_dir():  # as unzipping leaves it
        return _parts(found[0])
    inner = (path for folder in found if folder.is_dir() for path in image_entries(folder))
    if misplaced := next((path for path in inner if path.name.lower() in SPLITS), None):
        raise BenchError(
            f"{misplaced} looks like a split within a class or dataset. Arrange the folders as SPLIT/CLASS/, "
            "or list the images in a table."
        )
    return [(None, root)]
