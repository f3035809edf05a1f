"""The published board's tiles as one archive."""

import os
from pathlib import Path

from bench.engine.run import dry_run
from bench.errors import BenchError, some
from bench.outputs import Outputs
from bench.progress import note
from bench.registry import DATASETS
from bench.results.published import PublishedBoard, published_boards
from bench.storage import Place
from bench.tiles.catalogue import OpenedDataset, open_dataset, require_added
from bench.tiles.folders import files_in, images_in
from bench.tiles.packs import write_pack

LEAD = "The tiles of the gcmae-bench leaderboard. Add them with: bench data add all FILE.zip"


def pack_board_data(out: Place, *, overwrite: bool = False) -> list[str]:
    """Writes the datasets of the published boards to a zip file, and returns their names.

    They must have been added, and be the very copies that the boards were run on.
    """
    out, outputs = Path(out), Outputs("leaderboard pack", overwrite=overwrite)
    if out.suffix.lower() != ".zip":
        raise BenchError(f"The pack is a zip file. Write to {out.name}.zip.")
    outputs.claim([out])
    names: set[str] = set()
    for board in published_boards():
        if new := {name for datasets in board.fingerprints.values() for name in datasets} - names:
            require_added(map(DATASETS.get, sorted(new)))
            _require_match(board)
            names |= new
    opened = {name: open_dataset(DATASETS.get(name)) for name in sorted(names)}
    roots = {name: (one.root, one.manifest.fingerprint) for name, one in opened.items()}
    files = [Path(os.path.normpath(file)) for one in opened.values() for file in _files(one)]
    with outputs.writing(out) as temporary:
        write_pack(temporary, roots, files, "\n\n".join([LEAD, *map(_credit, opened.values())]) + "\n")
    return list(opened)


def _require_match(board: PublishedBoard) -> None:
    sources, targets = (list(board.fingerprints[role]) for role in ("source", "target"))
    steps = dry_run(board.rivals, board.protocol, suite=board.suite, source=sources or None, target=targets)
    if not any(step.state == "matches" for step in steps):
        raise BenchError(
            f"The data that you have added are not those of the published board {board.name}. "
            f"`bench run --suite {board.suite} --dry-run` says which differ."
        )


def _files(opened: OpenedDataset) -> list[Path]:
    """Its images, and the tables that may label them. Nothing else in its folder is given away."""
    if not opened.samples:
        raise BenchError(f"The images of {opened.dataset.name} are no longer in {opened.root}. Add it again.")
    images = {file for one in opened.samples if isinstance(file := one.container or one.image, Path)}
    if opened.root.is_file():
        return [*images, opened.root]
    images.update(images_in(opened.root))  # a dataset may choose its tiles among them
    stems = {image.stem for image in images}
    tables = [file for file in files_in(opened.root) if file.suffix.lower() == ".csv"]
    if unexplained := [file.name for file in tables if file.stem not in stems]:
        note(
            f"With {opened.dataset.name}, the pack gets {some(unexplained)}. See that they may be published."
        )
    return [*images, *tables]


def _credit(opened: OpenedDataset) -> str:
    info = opened.dataset.info
    return "\n".join(
        [opened.dataset.name, f"Licence: {info.licence}", f"Cite: {info.citation}", *opened.caveats]
    )
