"""The split that a user's table or folders give."""

import re

from bench.errors import Undecided, some
from bench.interfaces.dataset import Part
from bench.tiles.custom.listing import Listing
from bench.tiles.custom.tables import SPLIT_HEADINGS, filled

IN_PATH = "/"
"""Stands for a column, where the folders in a table's paths give the split."""
PART_HEADING = re.compile(r"(\w+_)?(split|partition|k?fold)s?(_?(\d+|id|no|nr|index|name))?|set|train_test")
FLAG_HEADING = re.compile(
    r"(?:is|in|for)?_?(train|test|val|valid|hold_?out|held_?out)(?:ing|ation)?(?:_?set)?"
)
PARTS: dict[Part, str] = {
    "train": "train(ing)?",
    "val": "val(id(ation)?)?|dev",
    "test": "test(ing)?|h[eo]ld[-_ ]?out",
}
ENDING = r"([-_ ]?(set|data|images|imgs|tiles|patches|split|(19|20)\d\d))?"
RANDOM = {"--split none": "for random splits"}
YES, NO = ("1", "1.0", "true", "yes", "y", "t"), ("0", "0.0", "false", "no", "n", "f")


def split_of(name: str) -> Part | None:
    """Of a folder or a cell such as `Training` or `test_set`."""
    return next((part for part, words in PARTS.items() if re.fullmatch(f"(?i)({words}){ENDING}", name)), None)


def split_in(name: str) -> str:
    """The part that a word of a file's name gives, as in `train_labels.csv`. Empty unless there is one."""
    found = set(filter(None, map(split_of, re.findall(r"[^\W\d_]+", name))))
    return found.pop() if len(found) == 1 else ""


def find_split(listing: Listing, label: str | None) -> str | None:
    """The column that gives the split. One that may give it is never passed over."""
    columns = {name: {cell.lower() for cell in cells} for name, cells in listing.columns.items()}
    columns.pop(label or "", None)
    columns = {name: cells for name, cells in columns.items() if len(cells) > 1 or split_of(min(cells))}
    if usual := next((name for name in SPLIT_HEADINGS if name in columns), None):
        return usual
    found = [name for name, cells in columns.items() if len(cells) <= 8 and any(map(split_of, cells))]
    if not found:
        found = [name for name, cells in columns.items() if len(cells) > 1 and _may_be_parts(name, cells)]
    # `is_valid` may as well mark the tiles that passed a check.
    if len(found) > 1 or (found and "valid" in found[0] and _is_flag(found[0], columns[found[0]])):
        choices = {f"--split {name}": "to keep that split" for name in found}
        raise Undecided(f"{listing.root} may give a split in the column {some(found)}.", choices | RANDOM)
    if found:
        return found[0]
    in_paths = set(_in_paths(listing))
    if listing.lines is not None and None not in in_paths and "train" in in_paths and len(in_paths) > 1:
        return IN_PATH
    return None


def read_splits(listing: Listing, column: str) -> list[Part | None]:
    if column == IN_PATH:
        return _in_paths(listing)
    cells = [cell.lower() for cell in filled(listing, column)]
    if _is_flag(column, set(cells)):
        marks_training = "train" in column
        return ["train" if (cell in YES) == marks_training else "test" for cell in cells]
    splits = {cell: split_of(cell) for cell in set(cells)}
    for row, cell in enumerate(cells):
        if not splits[cell]:
            raise Undecided(
                f"{listing.root}, {listing.place(row)}: the {column} '{cell}' is not train, val or test.",
                RANDOM,
                "Or write those words in the column, to keep its split.",
            )
    return [splits[cell] for cell in cells]


def _may_be_parts(column: str, cells: set[str]) -> bool:
    return _is_flag(column, cells) or bool(PART_HEADING.fullmatch(column))


def _is_flag(column: str, cells: set[str]) -> bool:
    return bool(FLAG_HEADING.fullmatch(column)) and cells <= {*YES, *NO}


def _in_paths(listing: Listing) -> list[Part | None]:
    folders = [origin.rpartition("/")[0] for origin in listing.origins]
    splits = {
        folder: next(filter(None, map(split_of, reversed(folder.split("/")))), None)
        for folder in set(folders)
    }
    return [splits[folder] for folder in folders]
