"""The files of added datasets, which no output may replace."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from bench.errors import BenchError
from bench.outputs import written_in
from bench.tiles.custom import dataset as custom
from bench.tiles.drawn import is_drawn
from bench.tiles.folders import IMAGE_SUFFIXES
from bench.tiles.registrations import Registration, registrations


def dataset_files(outputs: Sequence[Path]) -> Iterator[Path]:
    """Every file of an added dataset that could be one of these outputs."""
    for name, saved in registrations():
        yield saved.root
        if any(path.suffix.lower() in IMAGE_SUFFIXES and path.exists() for path in outputs):
            yield from image_files(saved)
        if name in custom.names():
            with suppress(BenchError):
                if patients := custom.load(name).description.options.patients:
                    yield Path(patients)
            continue
        for path in outputs:  # a plug-in may read any file in its folder
            is_output = path.name in written_in(path.parent) or is_drawn(path)
            if path.resolve().is_relative_to(saved.root.resolve()) and not is_output:
                yield path


def image_files(saved: Registration) -> Iterator[Path]:
    """Where its origins point. Those of a plug-in need not be paths."""
    folder = saved.root.parent if saved.root.is_file() else saved.root
    return (folder / origin for origin in saved.manifest.origins.tolist())
