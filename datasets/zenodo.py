"""Files of a Zenodo record."""

from bench import Download


def zenodo(record: int, name: str, checksum: str, size: int | None = None) -> Download:
    url = f"https://zenodo.org/records/{record}/files/{name}?download=1"
    return Download(name=name, url=url, checksum=checksum, size=size)
