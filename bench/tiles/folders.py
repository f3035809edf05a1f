"""Listing image folders as people leave them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.errors import BenchError, some

IMAGE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
SYSTEM_FOLDERS = frozenset({"__macosx", "__pycache__", "$recycle.bin", "system volume information", "@eadir"})


def _entries(folder: Path) -> list[Path]:
    """Without what macOS, Windows, Jupyter and network drives leave behind."""
    names = sorted(path.name for path in folder.iterdir())
    return [folder / name for name in names if name[0] != "." and name.lower() not in SYSTEM_FOLDERS]


def images_in(folder: Path) -> Iterator[Path]:
    """At any depth."""
    for path in _entries(folder):
        if path.is_dir():
            yield from images_in(path)
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            yield path


def named_folders(root: Path, names: Sequence[str]) -> Iterator[tuple[str, Path]]:
    """Each subfolder with the one of `names` that it bears, in any letter case. Stray images are refused."""
    known = {name.lower(): name for name in names}
    entries = _entries(root)
    strays = [path.name for path in entries if path.name.lower() not in known and _holds_images(path)]
    if strays:
        raise BenchError(
            f"{root} has images in {some(strays)}, but its folders should be among: {', '.join(names)}. "
            "Give the folder that holds those, or move the other images away."
        )
    for path in entries:
        if path.name.lower() in known and path.is_dir():
            yield known[path.name.lower()], path


def _holds_images(path: Path) -> bool:
    return any(images_in(path)) if path.is_dir() else path.suffix.lower() in IMAGE_SUFFIXES
