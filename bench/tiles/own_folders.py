"""A user's folder: which of its levels are the split, the class and the patient."""

import re
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

from bench.errors import BenchError, some
from bench.tiles.folders import SLIDE_SUFFIXES, SPLITS, images_in
from bench.tiles.ids import ids_in_paths
from bench.tiles.listing import Listing, nests, template_fields
from bench.tiles.own_groups import search

CONTAINERS = frozenset({"images", "image", "img", "imgs", "tiles", "patches", "rgb"})
NO_CLASS = re.compile(r"(?i)(slide|wsi|scan|patient|case|subject|batch)([\W_\d].*)?|tcga-.*|.*\d{4}.*")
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

    classes = [number for number in telling if not _are_no_classes(levels[number])]
    if len(classes) > 1 and group and (found := search(group, origins[0])):
        grouping = origins[0].count("/", 0, found.end(min(1, found.re.groups)) - 1)
        classes = [number for number in classes if number != grouping]
    if len(classes) > 1:
        classes = [number for number in classes if not _is_numbered(set(levels[number]))] or classes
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
    splits = sorted({name for name in names if name.lower() in SPLITS})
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


def _are_no_classes(names: Collection[str]) -> bool:
    if all(NO_CLASS.fullmatch(name) or name.lower().endswith(SLIDE_SUFFIXES) for name in names):
        return True
    return _are_plain_ids(names)


def _is_numbered(names: Collection[str]) -> bool:
    if all(re.fullmatch(r"\d\d?", name) for name in names):
        return False
    stems = {re.sub(r"\d+", "", name) for name in names}
    numbered = all(re.search(r"\d", name) for name in names)
    return numbered and len(names) >= FEWEST_NUMBERED_IDS and len(stems) <= len(names) / 2


def _which_level(
    root: Path, levels: Sequence[Sequence[str]], roles: Sequence[str], classes: Sequence[int]
) -> BenchError:
    lines = []
    for number in reversed(classes):
        template = "/".join([*roles[:number], "{label}", *roles[number + 1 :], "*"])
        lines.append(f"  --path {shlex.quote(template)}  for the classes {some(sorted(set(levels[number])))}")
    return BenchError(
        f"{root} has folders within folders, and either may be the classes. Add it with one of:\n"
        + "\n".join(lines)
        + "\nWrite {patient} or {slide} for a level of those, or add --unlabelled if it has no classes."
    )


def _require_no_deeper_split(root: Path, folders: Sequence[Sequence[str]], depth: int) -> None:
    for folder in folders:
        if any(name.lower() in SPLITS for name in folder[depth:]):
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
