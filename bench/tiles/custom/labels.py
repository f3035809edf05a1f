"""Which columns of a user's table hold its classes."""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice

from bench.errors import BenchError, Undecided, some
from bench.tiles.custom import folders
from bench.tiles.custom.listing import Listing
from bench.tiles.custom.splits import FLAG_HEADING, NO, PART_HEADING, YES, split_of
from bench.tiles.custom.tables import LABELS, role_of, values
from bench.tiles.hospitals import hospital_column
from bench.tiles.tables import MISSING, SHEET, heading

ARRAY = "array"
"""The column that tells a file's arrays of images apart, if nothing else is known of them."""
NAMES_A_LABEL = re.compile(
    r"(\w+_)?(label|class(ification)?|diagnosis|dx|target|category|ground_?truth)s?(_(id|name))?"
)
NO_LABEL = re.compile(
    rf"column_\d+|{SHEET}|unnamed_\d+|{ARRAY}|i|j|w|h|z|sex|gender|age|coords?(_\d+)?"
    r"|(\w+_)?(x|y|row|col|left|top|right|bottom|width|height|index|idx|mpp|magnification|scanner|batch|date|year"
    r"|notes?|comments?)(_?(coord|min|max|px|pos))?s?"
    r"|((tile|patch|image|img|file|slide|pyramid|zoom)_)?(size|level|stain)(_px)?"
)
FEW_CLASSES, MOST_CLASSES, MOST_FLAGS = 5, 20, 200
"""Under a heading that does not tell, more numbers than the first or words than the second may be ids."""
UNLABELLED = {"--unlabelled": "if it has no classes, and is for pretraining"}


def given_label(listing: Listing, typed: str) -> tuple[str, ...]:
    """What `--label` names: a column, or one for each class."""
    if heading(typed) in listing.columns:
        return (heading(typed),)
    return tuple(listing.column(name) for name in typed.split(","))


def usual_label(listing: Listing) -> tuple[str, ...]:
    return next(((name,) for name in LABELS if name in listing.columns), ())


def find_label(listing: Listing, taken: Collection[str], fields: Collection[str]) -> tuple[str, ...]:
    """For a table without a usual heading. It is empty only if every column is known to be no label.

    The `fields` name its images, and count only if their heading is that of a label, or nothing else does.
    """
    unexplained = {
        name: {cell for cell in set(cells) if not MISSING.fullmatch(cell)}
        for name, cells in listing.columns.items()
        if name not in taken and not _has_another_role(name, set(cells))
    }
    unexplained = {
        name: its
        for name, its in unexplained.items()
        if len(its) > 1 or (its and NAMES_A_LABEL.fullmatch(name))
    }
    repeating = {name: its for name, its in unexplained.items() if len(its) < len(listing.origins)}
    if not repeating and unexplained.keys() <= set(fields):
        for name in (listing.columns.keys() - set(taken)) & {SHEET, ARRAY}:
            if not all(map(split_of, names := set(listing.columns[name]))):
                choices = {_flag([name]): f"for the classes {some(sorted(names))}"}
                raise Undecided(f"{listing.root} has no labels, but several {name}s.", choices | UNLABELLED)
        return ()
    if repeating.keys() - set(fields):
        repeating = {
            name: its
            for name, its in repeating.items()
            if name not in fields or NAMES_A_LABEL.fullmatch(name)
        }
    named = [name for name in repeating if NAMES_A_LABEL.fullmatch(name)]
    # Beside `tissue`, `quality_label` is no more likely to be the class.
    rivals = [name for name, its in repeating.items() if name not in named and _are_words(its)]
    if len(named) == 1 and not (rivals and NAMES_A_LABEL.sub(r"\1", named[0])):
        return (named[0],)
    flags = [name for name, its in repeating.items() if {cell.lower() for cell in its} <= {*YES, *NO}]
    one_hot = _one_hot(listing, flags)
    columns = [name for name, its in repeating.items() if len(its) > 1 and not (one_hot and name in flags)]
    if len(one_hot) == 1 and not columns:
        return one_hot[0]
    if len(columns) == 1 and not one_hot and _are_few(repeating[columns[0]]):
        return (columns[0],)

    choices = {_flag(names): "for a class in each of these columns" for names in one_hot}
    for name in sorted(columns, key=lambda name: (name not in named, len(repeating[name])))[:6]:
        choices[_flag([name])] = f"for the classes {some(sorted(repeating[name]))}"
    hint = "--label A,B,C reads a column for each class." if len(flags) > 1 and not one_hot else ""
    cause = f"{listing.root} has no column label, and {some(unexplained, 20)} may hold its classes."
    raise Undecided(cause, choices | UNLABELLED, hint)


def may_have_labels(listing: Listing, fields: Collection[str]) -> bool:
    try:
        return bool(usual_label(listing) or find_label(listing, (), fields))
    except Undecided as question:
        return question.choices != UNLABELLED


def read_one_hot(listing: Listing, columns: Sequence[str]) -> list[str]:
    """The heading of the column that marks each row."""
    labels = [""] * len(listing.origins)
    for name in columns:
        for row, cell in enumerate(values(listing, name)):
            if cell.lower() in ("", *NO):
                continue
            if cell.lower() not in (*YES, "x"):
                problem = f"{name} is '{cell}', and neither 0 nor 1"
            elif labels[row]:
                problem = f"both {labels[row]} and {name} are marked"
            else:
                labels[row] = listing.titles.get(name, name)
                continue
            raise BenchError(f"{listing.root}, {listing.place(row)}: {problem}. Give each tile one class.")
    return labels


def class_folders(listing: Listing, labelled: bool | None) -> str | None:
    """For a table without labels, the template by which the folders in its paths give them."""
    try:
        template = folders.find_template(listing.folder, listing.origins, labelled, None)
    except BenchError as error:
        if labelled:
            raise BenchError(
                f"No one level of the folders in {listing.root} gives the classes. Add a column label."
            ) from error
        raise Undecided(
            f"{listing.root} has no column label, and its folders may be classes.",
            UNLABELLED,
            "Or add that column.",
        ) from error
    if "{label}" not in template:
        return None
    if not labelled:
        choices = {
            "--labelled": f"for the classes {some(sorted(set(read_class_folders(listing, template))))}"
        }
        raise Undecided(
            f"{listing.root} has no column label, and its folders may be classes.", choices | UNLABELLED
        )
    return template


def read_class_folders(listing: Listing, template: str) -> list[str]:
    found = folders.read_folder(listing.folder, listing.origins, template)
    if found.origins != listing.origins:
        raise BenchError(f"The paths in {listing.root} no longer fit {template}. Add the data again.")
    return found.columns["label"]


def _are_words(cells: Collection[str]) -> bool:
    return 1 < len(cells) <= MOST_CLASSES and not any(re.search(r"\d", cell) for cell in cells)


def _has_another_role(name: str, cells: Collection[str]) -> bool:
    is_split = PART_HEADING.fullmatch(name) or FLAG_HEADING.fullmatch(name) or all(map(split_of, cells))
    return bool(is_split or role_of(name) or hospital_column([name]) or NO_LABEL.fullmatch(name))


def _are_few(cells: Collection[str]) -> bool:
    has_digits = any(re.search(r"\d", cell) for cell in cells)
    return len(cells) <= (FEW_CLASSES if has_digits else MOST_CLASSES)


def _one_hot(listing: Listing, flags: Sequence[str]) -> list[tuple[str, ...]]:
    """The sets of columns of which exactly one marks each row."""
    if len(flags) > MOST_FLAGS:
        return []
    marks = {
        name: int("".join("1" if cell.lower() in YES else "0" for cell in listing.columns[name]), 2)
        for name in flags
    }
    everything = 2 ** len(listing.origins) - 1
    some_rows = {name: rows for name, rows in marks.items() if 0 < rows < everything}
    covers = islice(_exact_covers(everything, some_rows), 4)
    return [tuple(name for name in flags if name in cover) for cover in covers]


def _exact_covers(rows: int, marks: Mapping[str, int]) -> Iterator[set[str]]:
    """Sets of rows are the bits of a number."""
    if not rows:
        yield set()
        return
    for name, its in marks.items():
        if its & rows & -rows and not its & ~rows:  # it has the last of the rows, and no others than them
            yield from ({name, *cover} for cover in _exact_covers(rows & ~its, marks))


def _flag(columns: Sequence[str]) -> str:
    return f"--label {shlex.quote(','.join(columns))}"
