"""The Dataset interface."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Protocol

from PIL.Image import Image
from pydantic import Field

from bench.interfaces.plugin import Plugin
from bench.interfaces.settings import Settings

Part = Literal["train", "val", "test"]


class Download(Settings):
    name: str
    """Its path within the dataset's folder, and on a mirror."""
    url: str
    checksum: Annotated[str, Field(pattern=r"^(md5:[0-9a-f]{32}|sha256:[0-9a-f]{64})$")]
    size: int | None = None


class Archive(Settings):
    """Where a dataset is published. Sizes are in bytes."""

    folder: str
    """Its name on disk. Datasets that are read from the same files share it."""
    files: tuple[Download, ...]
    unpacked: int
    """About how much disk the finished dataset takes."""
    streamed: int = 0
    """What `fetch` downloads beyond `files`, and drops as it goes."""

    @property
    def size(self) -> int:
        return self.streamed + sum(file.size or 0 for file in self.files)


class Fetcher(Protocol):
    """What `Dataset.fetch` works with."""

    folder: Path

    def get(self, download: Download) -> Path:
        """The verified file."""

    def unpack(self, download: Download) -> None:
        """Puts the content of a zip, tar or gzip file in `folder`. Any other file stays there as it is."""

    def drop(self, file: Path) -> None:
        """Deletes a download that has been used, unless the user wants it kept or put it there."""


class DatasetInfo(Settings):
    disease: str | None
    """Two datasets that name different ones make a cross-disease cell."""
    organ: str | None
    microns_per_pixel: float | None
    classes: tuple[str, ...]
    """One list for all splits. Empty for an unlabelled pool."""
    licence: str
    citation: str
    group_kind: str = "group"
    """What a sample's group is: "patient" where that is known, else "slide"."""
    cohort: str | None = None
    """Datasets cut from the same slides share this name and their group ids, so that overlap can be found."""
    official_split: bool = True
    """False if its samples' split is only a proposal, for where it is also the source."""
    folds_by: str | None = None
    """A column, such as "hospital": each of its values is tested on in turn, and the others trained on."""
    tuning_hospitals: tuple[str, ...] = ()
    """Recipes are chosen on their tiles, which are therefore trained on and never scored."""
    synthetic: bool = False
    """Generated, not read from a folder. Its scores stay off the leaderboard."""
    layout: str = ""
    """What the folder given to `bench data add` holds."""
    archive: Archive | None = None


@dataclass(frozen=True)
class Sample:
    origin: str
    """Unique within the dataset, such as the file's relative path."""
    image: Path | Callable[[], Image]
    label: str | None = None
    group: str | None = None
    split: Part | None = None
    """The official split, if there is one."""
    container: Path | None = None
    """The file from which a callable `image` reads, so that a change of it is noticed."""
    slide: str | None = None
    """Where the group is a patient: a second id by which overlap with other datasets is found."""
    columns: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Anything else that is known of it, such as `{"hospital": "A"}`."""


class Dataset(Plugin):
    """Lists samples. It decodes nothing."""

    info: ClassVar[DatasetInfo]
    takes_file: ClassVar[bool] = False
    """Whether `root` may also be a file, such as a table of its images."""

    def samples(self, root: Path) -> Iterable[Sample]:
        """`root` is the folder given to `bench data add`; a synthetic dataset ignores it."""
        raise NotImplementedError(f"{type(self).__name__} needs samples()")

    def prepare(self, root: Path, workspace: Path) -> Path:
        """The folder for `samples`. A dataset of slides cuts its tiles into `workspace` and returns that."""
        return root

    def fetch(self, fetcher: Fetcher) -> Path:
        """Downloads the dataset, and returns a folder that `bench data add` takes."""
        assert self.info.archive
        for download in self.info.archive.files:
            fetcher.unpack(download)
        return fetcher.folder

    def caveats(self, samples: Sequence[Sample]) -> Sequence[str]:
        """Sentences that every table must show with scores on these samples."""
        return ()
