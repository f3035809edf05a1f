"""Listing image folders as people leave them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.errors import BenchError, some
from bench.interfaces.dataset import Split

IMAGE_SUFFIXES = frozenset(
    {".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
SLIDE_SUFFIXES = (".bif", ".czi", ".mrxs", ".ndpi", ".scn", ".svs", ".svslide", ".tif", ".tiff", ".vms")
SYSTEM_FOLDERS = frozenset({"__macosx", "__pycache__", "$recycle.bin", "system volume information", "@eadir"})
SPLITS: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def entries(folder: Path) -> list[Path]:
    """Without what macOS, Windows, Jupyter and network drives leave behind."""
    names = sorted(path.name for path in folder.iterdir())
    return [folder / name for name in names if name[0] != "." and name.lower() not in SYSTEM_FOLDERS]


def files_in(folder: Path) -> Iterator[Path]:
    """At any depth."""
    for path in entries(folder):
        if path.is_dir():
            yield from files_in(path)
        else:
            yield path


def images_in(folder: Path) -> Iterator[Path]:
    """At any depth."""
    return (path for path in files_in(folder) if path.suffix.lower() in IMAGE_SUFFIXES)


def image_entries(folder: Path) -> list[Path]:
    """Its images, and its subfolders that hold some."""
    return [
        path
        for path in entries(folder)
        if (any(images_in(path)) if path.is_dir() else path.suffix.lower() in IMAGE_SUFFIXES)
    ]


def innermost(root: Path, name: str) -> Path | None:
    """The folder called `name` in or at `root`. Unzipping often puts it in another of that name."""
    inner = [path for path in entries(root) if path.is_dir() and path.name.lower() == name.lower()]
    if inner:
        return innermost(inner[0], name)
    return root if root.name.lower() == name.lower() else None


def named_folders(root: Path, names: Sequence[str]) -> Iterator[tuple[str, Path]]:
    """Each subfolder with the one of `names` that it bears, in any letter case. Stray images are refused."""
    known = {name.lower(): name for name in names}
    found = image_entries(root)
    if strays := [path.name for path in found if path.name.lower() not in known]:
        raise BenchError(
            f"{root} has images in {some(strays)}, but its folders should be among: {', '.join(names)}. "
            "Give the folder that holds those, or move the other images away."
        )
    return ((known[path.name.lower()], path) for path in found)
