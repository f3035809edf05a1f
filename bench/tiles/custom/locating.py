"""Finding the image that each row of a table stands for."""

import posixpath
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from heapq import nlargest
from itertools import islice
from pathlib import Path

from bench import limits
from bench.errors import BenchError, Undecided, some
from bench.progress import note
from bench.tiles.custom.listing import Listing, fill, joined, template_fields
from bench.tiles.custom.masks import find_masks
from bench.tiles.custom.splits import split_in
from bench.tiles.custom.tables import PATHS, filled, read_columns
from bench.tiles.folders import IMAGE_SUFFIXES, entries, files_in
from bench.tiles.hospitals import hospital_column
from bench.tiles.tables import no_header, tidy

SAMPLED, EXAMPLES, MOST_TEMPLATES, MOST_CHOICES = 40, 4, 200, 20
LEVELS_UP, MOST_FILES_ABOVE = 2, 1_000_000
"""How far beyond its own folder a table's images are looked for."""
TOKEN = re.compile(r"\d+|[^\W\d_]+|.")
Columns = Mapping[str, Sequence[str]]


def read_listing(table: Path, template: str | None = None) -> Listing:
    """`template` makes each image's path from its row, as `train/{id}.tif` does."""
    template = template or find_template(table)
    if not (fields := template_fields(template)):
        raise BenchError(f"--path {template} names no column. Write it like 'train/{{id}}.tif'.")
    listing = read_columns(table, "path" if fields[0] in PATHS else fields[0])
    origins = _origins(listing, re.sub(r"\*+/|\.\*$", "", template.replace("\\", "/")))
    if len(fields) == 1 and fields[0] in PATHS:
        del listing.columns[fields[0]]
    return replace(listing, origins=origins)


def read_listings(folder: Path, templates: Mapping[str, str]) -> Listing:
    """Of a folder's tables, whose names give the split. `templates` has that of each."""
    parts = {name: read_listing(folder / name, template) for name, template in templates.items()}
    origins, lines, tables, titles = list[str](), list[int](), list[str](), dict[str, str]()
    for name, part in parts.items():
        origins += [posixpath.normpath(posixpath.join(name, "..", origin)) for origin in part.origins]
        lines += part.lines or []
        tables += [name] * len(part.origins)
        titles |= part.titles
        part.columns.setdefault("split", [part_of(name)] * len(part.origins))
    columns = joined([one.columns for one in parts.values()], [len(one.origins) for one in parts.values()])
    listing = Listing(folder, origins, columns, lines, tables, titles=titles)
    _require_one_each(listing, origins, [[origin] for origin in origins])
    return listing


def part_of(table: str) -> str:
    """Of a split, by the table's name or else by its folder's."""
    return split_in(posixpath.basename(table)) or split_in(table)


def find_template(table: Path) -> str:
    """The one way in which the table's columns name image files."""
    listing = read_columns(table)
    assert listing.lines
    step = max(1, len(listing.lines) // SAMPLED)
    sample = {name: cells[::step] for name, cells in listing.columns.items()}
    usual = [f"{{{name}}}" for name in PATHS if name in sample]
    if usual and any((listing.folder / path).is_file() for path in _paths(usual[0], sample)):
        return usual[0]
    if not usual and IMAGE_SUFFIXES & {*re.findall(r"\.\w+", " ".join(listing.titles.values()).lower())}:
        raise no_header(table, "path")

    images = _nearest_images(listing.folder, len(listing.lines))
    fitting = _fitting(usual, sample, images)
    if not fitting:
        fitting = _fitting([*(f"{{{name}}}" for name in sample), *_composed(sample, images)], sample, images)
    fitting = _fitting(fitting, listing.columns, images) or fitting
    for template in fitting:
        _require_one_image_a_row(listing, template, images)
    fitting = _of_its_part(table, fitting, sample, images)
    templates = [images.anchored(template, listing.columns) for template in fitting]
    if len(templates) > 1:
        examples = (next(filter(None, images.found_by(template, sample)), "") for template in fitting)
        choices = {
            f"--path {shlex.quote(template)}": f"for images such as {images.folder}{example}"
            for template, example in zip(templates[:5], examples, strict=False)
        }
        raise Undecided(f"The rows of {table} fit several sets of images.", choices)
    if fitting:
        [first] = images.found_by(fitting[0], {name: [title] for name, title in listing.titles.items()})
        if first and first not in images.found_by(fitting[0], listing.columns):
            raise no_header(table, "path")
    if not templates and not usual:
        near = f"such as {images.folder}{images.origins[0]}" if images.origins else "in or near its folder"
        raise BenchError(
            f"{table} has no header with a column 'path', and its columns {some(sample, 20)} name no images "
            f"{near}. Say how a row gives its file, as in --path 'images/{{{next(iter(sample))}}}.png'."
        )
    return (templates or usual)[0]


def note_unlisted(listing: Listing) -> None:
    """Of the images that lie beside the listed ones."""
    listed, unlisted = set(listing.origins), []
    for folder in sorted(set(map(posixpath.dirname, listed))):
        names = (file.name for file in entries(listing.folder / folder) if image_stem(file.name) != file.name)
        unlisted += sorted({posixpath.join(folder, name) for name in names} - listed)
    if unlisted:
        note(f"Left out {len(unlisted):,} images that have no row: {some(unlisted, 2)}.")


class Images:
    """Those below a `folder`, which is relative to the `base` and ends in a slash unless it is empty."""

    def __init__(self, base: Path, folder: str, most: int = limits.TABLE_ROWS.most) -> None:
        self.root, self.folder, self.origins = base / folder, folder, list[str]()
        self._by_name: dict[str, list[str]] = defaultdict(list)
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            for file in islice(files_in(self.root), most):
                if file.suffix.lower() in IMAGE_SUFFIXES:
                    self.origins.append("/".join(file.parts[len(self.root.parts) :]))
                    self._by_name[_loose(file.name)].append(self.origins[-1])

    @cached_property
    def masks(self) -> set[str]:
        return find_masks(self.root, self.origins)

    def fitting(self, path: str) -> list[str]:
        """Those that end in the path, or that it ends in, as a path from another computer does."""
        name, loose = posixpath.basename(path), f"/{_loose(path)}"
        namesakes = {origin: f"/{_loose(origin)}" for origin in self._by_name.get(_loose(name), ())}
        found = [origin for origin, its in namesakes.items() if its.endswith(loose)]
        if not found:
            endings = [origin for origin, its in namesakes.items() if loose.endswith(its)]
            found = [one for one in endings if one.count("/") == max(other.count("/") for other in endings)]
        if found:
            found = [origin for origin in found if origin not in self.masks]
        if len(set(map(posixpath.dirname, found))) == 1:
            return [one for one in found if name in (Path(one).name, Path(one).stem)] or found
        return found

    def found_by(self, template: str, columns: Columns) -> list[str]:
        """For each row its one image, or nothing."""
        return [found[0] if len(found) == 1 else "" for found in map(self.fitting, _paths(template, columns))]

    def anchored(self, template: str, columns: Columns) -> str:
        """From the base, through the deepest folder that holds all its images."""
        pairs = zip(_paths(template, columns), self.found_by(template, columns), strict=True)
        above = {"/".join(origin.split("/")[: -1 - path.count("/")]) for path, origin in pairs if origin}
        return posixpath.join(self.folder, posixpath.commonpath(list(above) or [""]), template)


def _origins(listing: Listing, template: str) -> list[str]:
    """A path that is no file is looked for below the template's leading folder."""
    columns = {field: filled(listing, listing.column(field)) for field in template_fields(template)}
    written = _paths(template, columns)
    found = [[path] if (listing.folder / path).is_file() else [] for path in written]
    if not all(found):
        folder = template[: template.rfind("/", 0, template.index("{")) + 1]
        images, are_spelt_out = Images(listing.folder, folder), any(found)
        for row, ending in enumerate(_paths(template.removeprefix(folder), columns)):
            if not found[row]:
                found[row] = [posixpath.normpath(folder + origin) for origin in images.fitting(ending)]
            if are_spelt_out:  # a namesake in another folder is then another image
                found[row] = [origin for origin in found[row] if _loose(origin) == _loose(written[row])]
    _require_one_each(listing, written, found)
    return [origins[0] for origins in found]


def _require_one_each(listing: Listing, written: Sequence[str], found: Sequence[Sequence[str]]) -> None:
    missing, first_row = [], dict[str, int]()
    for row, origins in enumerate(found):
        if not origins:
            missing.append(f"{written[row]} ({listing.place(row)})")
        elif len(origins) > 1:
            raise BenchError(
                f"{listing.root}, {listing.place(row)}: {written[row]} may be any of {some(origins)}. "
                "Say which with --path, or write the whole path."
            )
        elif first_row.setdefault(origins[0], row) != row:
            places = f"{listing.place(first_row[origins[0]])} and {listing.place(row)}"
            raise BenchError(f"{listing.root} lists {origins[0]} in {places}. Remove one.")
    if missing:
        raise BenchError(
            f"{listing.root} lists files that are not there: {some(missing)}. Paths start at its folder."
        )


def _require_one_image_a_row(listing: Listing, template: str, images: Images) -> None:
    """`{id}_0.png` also fits a table of slides, and would take one tile of each."""
    spelt = re.fullmatch(r"(?:[^{]*/)?([^{/]*)\{(\w+)\}([^{/]*\d[^{/]*)", template)
    if not spelt:
        return
    before, field, after = spelt.groups()
    numbered = re.sub(r"\d+", r"\\d+", re.escape(after))
    pattern, ids = f"{re.escape(before)}([^/]+?){numbered}$", set(listing.columns[field])
    matches = (re.match(pattern, posixpath.basename(origin)) for origin in images.origins)
    if sum(found[1] in ids for found in matches if found) <= len(listing.columns[field]):
        return
    given = [images.root, "--patients", listing.root, "--group", f"(?:^|/){pattern}"]
    command, choices = shlex.join(map(str, given)), {}
    for name, cells in listing.columns.items():
        if 1 < len(set(cells)) < min(len(cells), MOST_CHOICES) and not hospital_column([name]):
            choices[f"{command} --label {name}"] = f"to give each tile its slide's {name}"
    raise Undecided(
        f"Each row of {listing.root} has several images.",
        choices | {f"{command} --unlabelled": "for pretraining"},
    )


def _of_its_part(table: Path, templates: Sequence[str], sample: Columns, images: Images) -> list[str]:
    """Ids may start anew in each part. A test part may be drawn from `train/`, but not the reverse."""
    part = part_of(f"{table.parent.name}/{table.name}")
    parts = {
        template: {
            split_in(posixpath.dirname(origin)) for origin in images.found_by(template, sample) if origin
        }
        for template in templates
    }
    own = [template for template in templates if part and parts[template] == {part}]
    return own or [template for template in templates if (part, parts[template]) != ("train", {"test"})]


def _nearest_images(base: Path, rows: int) -> Images:
    """A table often has a folder of its own, beside that of the images."""
    images = Images(base, "")
    for level, above in enumerate(list(base.resolve().parents)[:-1][:LEVELS_UP], 1):
        if 2 * len(images.origins) > rows or Path.home().is_relative_to(above):
            break
        images = Images(base, "../" * level, MOST_FILES_ABOVE)
    return images


def _fitting(templates: Sequence[str], columns: Columns, images: Images) -> list[str]:
    """Those that find the most images, and for over half of the rows. Of those that agree, the first."""
    by_images: dict[tuple[str, ...], str] = {}
    for template in dict.fromkeys(templates):
        by_images.setdefault(tuple(images.found_by(template, columns)), template)
    counts = {found: len(set(found) - {""}) for found in by_images}
    return [
        template
        for found, template in by_images.items()
        if counts[found] == max(counts.values()) and 2 * counts[found] > len(found)
    ]


def _composed(sample: Columns, images: Images) -> list[str]:
    """Templates that spell, from a row's cells, a path that holds many of them. The simplest come first."""
    paths = {origin: f"\0{_key(origin)}\0" for origin in images.origins}
    rows = [dict(zip(sample, cells, strict=True)) for cells in zip(*sample.values(), strict=True)]
    templates = []
    for row in rows[:: -max(1, len(rows) // EXAMPLES)]:
        cells = {name: _key(image_stem(cell)) for name, cell in row.items() if cell}
        parts = {f"\0{cell}\0" for cell in cells.values()}
        lengths = {origin: sum(len(part) for part in parts if part in path) for origin, path in paths.items()}
        for origin in nlargest(EXAMPLES, filter(lengths.get, lengths), key=lengths.__getitem__):
            if origin in images.masks:
                continue
            for spelt in islice(_spellings(TOKEN.findall(image_stem(origin)), cells), MOST_TEMPLATES):
                has_ending = any(
                    spelt.endswith(f"{{{name}}}") and image_stem(row[name]) != row[name] for name in row
                )
                levels = (spelt if has_ending else spelt + posixpath.splitext(origin)[1]).split("/")
                starts = [number for number, level in enumerate(levels) if "{" in level]
                templates += ["/".join(levels[start:]) for start in (*starts, 0) if "{" in levels[-1]]
    return sorted(templates, key=lambda template: (len(template_fields(template)), template.count("/")))


def _spellings(tokens: Sequence[str], cells: Mapping[str, str]) -> Iterator[str]:
    """Each way of putting fields in the place of tokens, those with the most fields first."""
    if not tokens:
        yield ""
        return
    for name, cell in cells.items():
        length = cell.count("\0") + 1
        if _key("".join(tokens[:length])) == cell:
            yield from (f"{{{name}}}{rest}" for rest in _spellings(tokens[length:], cells))
    yield from (tokens[0] + rest for rest in _spellings(tokens[1:], cells))


def _paths(template: str, columns: Columns) -> list[str]:
    fields = template_fields(template)
    rows = (
        dict(zip(fields, cells, strict=True)) for cells in zip(*map(columns.__getitem__, fields), strict=True)
    )
    return [posixpath.normpath(fill(template, row).replace("\\", "/")) for row in rows]


def image_stem(path: str) -> str:
    stem, suffix = posixpath.splitext(path)
    return stem if suffix.lower() in IMAGE_SUFFIXES else path


def _loose(path: str) -> str:
    """Without letter case, the image's format, or the zeros that a spreadsheet takes from a number."""
    return re.sub(r"(?<!\d)0+(?=\d)", "", tidy(image_stem(path)).casefold())


def _key(text: str) -> str:
    """Its loose tokens, so that one key lies within another only as whole words and numbers."""
    return "\0".join(TOKEN.findall(_loose(text)))
