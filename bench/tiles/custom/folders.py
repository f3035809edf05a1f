"""A user's folder: which of its levels are the split, the class and the patient."""

import re
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

from bench.errors import BenchError, Undecided, some
from bench.tiles.custom.groups import search
from bench.tiles.custom.listing import Listing, nests, template_fields
from bench.tiles.custom.possible_ids import OCCASION
from bench.tiles.custom.splits import split_of
from bench.tiles.folders import SLIDE_SUFFIXES, images_in
from bench.tiles.ids import ids_in_paths

CONTAINERS = frozenset({"images", "image", "img", "imgs", "tiles", "patches", "rgb"})
NO_CLASS = re.compile(r"(?i)(slide|wsi|scan|patient|subject|batch)([\W_\d].*)?|case[\W_]*\d.*")
CLASS_WORDS = re.compile(r"(?i)(class|label|cat|category|type|grade|g|cluster|stage|score)[\W_]*")
FEWEST_NUMBERED_IDS = 6
"""Fewer folders such as G1, G2 and G3 may as well be classes."""


def image_origins(root: Path) -> list[str]:
    return ["/".join(path.parts[len(root.parts) :]) for path in images_in(root)]


def read_folder(root: Path, origins: Sequence[str], template: str) -> Listing:
    """The images that fit the template. A field that stands twice, as in `{label}/{label}/*`, is joined."""
    pattern, fields = _compiled(template), template_fields(template)
    matches = [found for found in map(pattern.fullmatch, origins) if found]
    columns = {}
    for name in dict.fromkeys(fields):
        places = [number for number, field in enumerate(fields, 1) if field == name]
        columns[name] = ["/".join(found[place] for place in places) for found in matches]
    return Listing(root, [found.string for found in matches], columns)


def find_template(root: Path, origins: Sequence[str], labelled: bool | None, group: str | None) -> str:
    """How the folders are read where there is one reading. `group` is the pattern that the user gave."""
    folders = sorted({tuple(origin.split("/")[:-1]) for origin in origins})
    levels = list(zip(*folders, strict=False))  # those that every image has
    roles = ["*"] * len(levels)
    telling: list[int] = []
    for number, names in enumerate(levels):
        if _is_split(root, names) and "{split}" not in roles:
            roles[number] = "{split}"
        elif not _adds_nothing(number, levels, telling, roles):
            telling.append(number)
    _require_no_deeper_split(root, folders, len(levels))

    classes = [number for number in telling if not _are_no_classes(levels[number], alone=len(telling) == 1)]
    if len(classes) > 1 and group and (found := search(group, origins[0])):
        grouping = origins[0].count("/", 0, found.end(min(1, found.re.groups)) - 1)
        classes = [number for number in classes if number != grouping]
    if len(classes) > 1:
        classes = [number for number in classes if not _is_numbered(levels, number, classes[0])] or classes
    if labelled and not classes:
        classes = telling[:1]
    if labelled is not False:
        if len(classes) > 1:
            raise _which_level(root, levels, roles, classes)
        if classes:
            roles[classes[0]] = "{label}"
        else:
            _require_no_classes(root, origins, len(levels), labelled)
    ids = [number for number in telling if number not in classes and not _are_plain_ids(levels[number])]
    ids = [number for number in ids if not all(map(OCCASION.fullmatch, levels[number]))]
    if ids and "{label}" in roles:
        roles[ids[0]] = "{group}"
    while roles and roles[-1] == "*":
        roles.pop()
    return "/".join([*roles, "*"])


def _compiled(template: str) -> re.Pattern[str]:
    """A field or a star stays within one name, but a last `/*` takes any depth."""
    parts = []
    for piece in re.split(r"(\{[^{}]+\}|\*+)", template.replace("\\", "/").removeprefix("./")):
        if piece.startswith("{") and piece.endswith("}"):
            parts.append("([^/]+?)")
        else:
            parts.append("[^/]*" if piece.startswith("*") else re.escape(piece))
    if re.search(r"(^|[/\\])\*+$", template):
        parts.append(".*")
    return re.compile("".join(parts), re.DOTALL)


def _is_split(root: Path, names: Sequence[str]) -> bool:
    splits = sorted(filter(split_of, set(names)))
    if splits and (others := sorted(set(names) - set(splits))):
        raise BenchError(
            f"{root} has {splits[0]}/ and also images in {some(others)}, which is no split. "
            "Move those into train, val or test, or away."
        )
    return bool(splits)


def _adds_nothing(number: int, levels: Sequence[Sequence[str]], telling: list[int], roles: list[str]) -> bool:
    """As the folders that unzipping leaves: one around everything, or one within each split or class."""
    names = levels[number]
    if {name.lower() for name in names} <= CONTAINERS:
        return True
    is_last = number == len(levels) - 1
    if len(set(names)) == 1:
        return not (is_last and "{split}" in roles and not telling)
    above = [levels[earlier] for earlier in telling if not _are_no_classes(levels[earlier])]
    if "{split}" in roles and not is_last:
        above.append(levels[roles.index("{split}")])
    return any(nests(names, other) and nests(other, names) for other in above)


def _are_plain_ids(names: Collection[str]) -> bool:
    """Such ids are found in any part of a path, so the template need not name them."""
    return any(ids_in_paths([f"{name}/" for name in set(names)]))


def _are_no_classes(names: Collection[str], *, alone: bool = False) -> bool:
    """`alone` says that no other level could be the classes, so that a few long numbers are their codes."""
    if all(NO_CLASS.fullmatch(name) or name.lower().endswith(SLIDE_SUFFIXES) for name in names):
        return True
    may_be_codes = alone and len(set(names)) < FEWEST_NUMBERED_IDS
    if not may_be_codes and all(re.search(r"\d{4}", name) for name in names):
        return True
    return _are_plain_ids(names)


def _is_numbered(levels: Sequence[Sequence[str]], number: int, first: int) -> bool:
    """As S1 to S30. Folders that recur in every one of the `first` level may be its classes."""
    names = set(levels[number])
    stems = {re.sub(r"\d+", "", name) for name in names}
    if all(re.fullmatch(r"\d\d?", name) for name in names) or any(map(CLASS_WORDS.fullmatch, stems)):
        return False
    pairs = set(zip(levels[first], levels[number], strict=True))
    if number != first and len(pairs) == len(names) * len(set(levels[first])):
        return False
    numbered = all(re.search(r"\d", name) for name in names)
    return numbered and len(names) >= FEWEST_NUMBERED_IDS and len(stems) <= len(names) / 2


def _which_level(
    root: Path, levels: Sequence[Sequence[str]], roles: Sequence[str], classes: Sequence[int]
) -> BenchError:
    choices = {}
    for number in reversed(classes):
        template = "/".join([*roles[:number], "{label}", *roles[number + 1 :], "*"])
        choices[f"--path {shlex.quote(template)}"] = f"for the classes {some(sorted(set(levels[number])))}"
    return Undecided(
        f"{root} has folders within folders, and either may be the classes.",
        choices | {"--unlabelled": "if it has no classes"},
        "Write {patient} or {slide} for a level of those.",
    )


def _require_no_deeper_split(root: Path, folders: Sequence[Sequence[str]], depth: int) -> None:
    for folder in folders:
        if any(map(split_of, folder[depth:])):
            raise BenchError(
                f"{root.joinpath(*folder)} looks like a split, and other images lie outside any. "
                "Arrange the folders as SPLIT/CLASS/, or list the images in a table."
            )


def _require_no_classes(root: Path, origins: Sequence[str], depth: int, labelled: bool | None) -> None:
    """Some images may lie in class folders, and others beside those."""
    below = [origin.split("/")[depth:] for origin in origins]
    folders = {parts[0] for parts in below if len(parts) > 1 and parts[0].lower() not in CONTAINERS}
    if labelled or not _are_no_classes(folders):
        loose = [origin for origin, parts in zip(origins, below, strict=True) if len(parts) == 1]
        raise BenchError(
            f"{root} has images outside any class folder: {some(loose)}. "
            "Move them, or add --unlabelled if the folders are not classes."
        )
