"""Files of a Zenodo record."""

from bench import Download

NOT_THE_ARCHIVE = (
    "Scores on it are not comparable with published ones. The public archive does not reproduce it exactly, "
    "and a run on that forms a board of its own."
)


def zenodo(record: int, name: str, checksum: str, size: int | None = None) -> Download:
    url = f"https://zenodo.org/records/{record}/files/{name}?download=1"
    return Download(name=name, url=url, checksum=checksum, size=size)
