"""Public datasets in one zip file, with their credits. `bench data add` reads it."""

import os
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError, field_validator

from bench import archives, limits
from bench.errors import BenchError
from bench.progress import progress
from bench.storage import content_hash, home, require_format

FORMAT = 1
CONTENTS, CREDITS = "bench-pack.json", "CREDITS.txt"


class Packed(BaseModel):
    root: str
    """What `bench data add` takes, within the pack."""
    fingerprint: str

    @field_validator("root")
    @classmethod
    def _is_inside(cls, root: str) -> str:
        if archives.leaves_its_folder(root):
            raise ValueError("it leads out of the pack")
        return root


class Contents(BaseModel):
    format: int = FORMAT
    datasets: dict[str, Packed]


def write_pack(
    path: Path, roots: Mapping[str, tuple[Path, str]], files: Iterable[Path], credits: str
) -> None:
    """`roots` has each dataset's place and fingerprint. The same files give the same bytes."""
    files = sorted(set(files))
    base = Path(os.path.commonpath([place.parent for place, _ in roots.values()] + [f.parent for f in files]))
    datasets = {
        name: Packed(root=place.relative_to(base).as_posix(), fingerprint=fingerprint)
        for name, (place, fingerprint) in roots.items()
    }
    with zipfile.ZipFile(path, "w") as pack, progress("Packing", len(files)) as advance:

        def write(name: str, content: bytes | str) -> None:
            pack.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)

        write(CONTENTS, Contents(datasets=datasets).model_dump_json(indent=1))
        write(CREDITS, credits)
        for file in files:
            write(file.relative_to(base).as_posix(), file.read_bytes())
            advance()


def is_pack(path: Path) -> bool:
    if path.is_file():
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as pack:
            return CONTENTS in pack.namelist()
    return False


def contents_of(path: Path) -> dict[str, Packed]:
    try:
        with zipfile.ZipFile(path) as pack:
            limits.RECORD_BYTES.check(pack.getinfo(CONTENTS).file_size, path)
            contents = Contents.model_validate_json(pack.read(CONTENTS))
    except (zipfile.BadZipFile, ValidationError) as error:
        raise BenchError(f"{path} is damaged. Download it again.") from error
    require_format(path, contents.format, FORMAT)
    return contents.datasets


def unpacked(path: Path) -> Path:
    """The folder that holds its files from now on."""
    folder = home() / "data" / f"pack-{content_hash(path)[:8]}"
    archives.unpack(path, folder)
    return folder
