"""Parts of names, and columns, that tiles share and that may be a patient or a slide.

Nothing here decides a split. It finds what to ask the user before a score is given.
"""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from bench.interfaces.settings import Settings
from bench.tiles.custom.listing import Listing, nests
from bench.tiles.custom.tables import kind_of
from bench.tiles.ids import BARCODE, id_key, shared_ids, slide_name

LEAST_SHARED = 0.1
"""Of the tiles. Random names also agree now and then."""
SLIDES_PER_PATIENT = 6
"""On average, at most. What more slides share is a year or a hospital."""
FEW_TILES = 3
"""Groups that have fewer on average may only number the tiles."""
SAMPLED, MOST_PARTS, SHOWN = 200, 12, 3
COORDINATES = re.compile(
    r"(?i)x[-_=]?\d+[-_, ]*y[-_=]?\d+|y[-_=]?\d+[-_, ]*x[-_=]?\d+|[whd]=\d+|(?<![a-z\d])\d\d?\d?x(?![a-z\d])"
    r"|(?<![a-z])(r(ow)?[-_= ]?\d+[-_, ]*c(ol)?|c(ol)?[-_= ]?\d+[-_, ]*r(ow)?)[-_= ]?\d+"
    r"|(?<![a-z])(left|top|right|bottom|level|mag|size|class|label)[-_= ]?\d+"
)
UUID = re.compile(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
NO_IDS = re.compile(
    r"(\w+_)?(x|y|z|w|h|row|col|column|left|top|right|bottom|width|height|size|level|mpp|magnification|age|sex"
    r"|gender|grade|stage|score|count|area|percent|diagnosis|(sub)?type|organ|tissue|year|notes?|comments?)"
    r"(_?(coord|min|max|px|pos))?|i|j|index|idx"
    r"|(\w+_)?(label|class|hospital|cent(re|er)|site|scanner|stain|tile|patch)(_?(id|name|no|nr|number|index|idx))?"
)
LETTERED = re.compile(r"(?<![^\W_])\d{4,}[A-Za-z]{1,3}(?![^\W_])")
OCCASION = re.compile(r"(?i)(scan|batch|run|day).*|(19|20)\d\d([-_.]?\d\d){0,2}")
"""Not a slide, which may well be scanned on several."""
WITHIN_A_SLIDE = re.compile(
    r"(?i)(tile|patch|crop|roi|region|fov|field|node|block|section|idx|[xyrc])[-_ ]?\d+"
)


class Proposal(Settings):
    group: str | None
    """The value for `--group`, if one finds this in every tile."""
    count: int
    examples: tuple[str, ...]

    def __str__(self) -> str:
        found = f"{self.count:,} ids such as {', '.join(self.examples)}"
        if self.count == 1:
            found = f"the id {self.examples[0]}"
        if self.group:
            return f"--group {shlex.quote(self.group)}  for {found}"
        return f"a table with a column patient, or --patients FILE, for {found}"


@dataclass(frozen=True)
class Candidate:
    group: str | None
    values: Sequence[str]
    """Empty for a tile that lacks the part."""
    end: float = 0
    """Where the part ends in a path. A slide's name tends to stand before a tile's number."""

    @cached_property
    def distinct(self) -> list[str]:
        return sorted(set(self.values) - {""})

    @cached_property
    def has_digits(self) -> bool:
        return sum(bool(re.search(r"\d", value)) for value in self.distinct) > len(self.distinct) / 2

    @cached_property
    def numbers(self) -> list[int]:
        """If every value is one."""
        if all(re.fullmatch(r"[0-9]{1,18}", value) for value in self.distinct):
            return sorted(set(map(int, self.distinct)))
        return []

    @property
    def is_counter(self) -> bool:
        return bool(self.numbers) and self.numbers[0] <= 1 and self.numbers[-1] <= len(self.numbers)

    @property
    def rank(self) -> tuple[float, ...]:
        """Lowest for the likeliest id."""
        few = len(self.distinct) < 4
        # Where names differ in length, a place holds unrelated parts, above all one counted from the end.
        sample = self.values[:: max(1, len(self.values) // SAMPLED)]
        shapes = Counter(value[:1].isdigit() for value in sample)
        is_mixed = max(shapes.values()) < 0.85 * len(sample) and not UUID.search(sample[0])
        from_end = str(self.group).endswith("}$")
        is_occasion = all(map(OCCASION.fullmatch, self.distinct))
        faults = "" in self.values, is_occasion, self.is_counter, few, is_mixed, not self.has_digits, from_end
        return *faults, self.end, len(self.distinct)

    def proposal(self) -> Proposal:
        group = None if "" in self.values else self.group
        return Proposal(group=group, count=len(self.distinct), examples=tuple(self.distinct[:2]))


def shared_by_tiles(listing: Listing, unread: Sequence[str], cells: Sequence[Hashable]) -> list[Candidate]:
    """The likeliest first. Tiles of one of the `cells` have the same class and split."""
    found = [
        one
        for one in _candidates(listing, unread)
        if _is_shared(one.values, cells) or _recurs(one, listing.origins, cells)
    ]
    return _likeliest(found)


def shared_by_slides(
    listing: Listing, unread: Sequence[str], slides: Sequence[str], labels: Sequence[Hashable]
) -> list[Candidate]:
    """What a few slides each have in common, as those of one patient would."""
    count, found = len(set(slides)), []
    for one in (*_candidates(listing, unread), *_beginnings(slides)):
        is_coarser = max(2, count / SLIDES_PER_PATIENT) <= len(one.distinct) < count and "" not in one.values
        is_id = one.has_digits or one.group in unread
        if is_coarser and is_id and nests(slides, one.values) and not nests(labels, one.values):
            found.append(one)
    return _different(found)


def in_table_of_slides(
    columns: Mapping[str, Sequence[str]], slides: Sequence[str], labels: Sequence[Hashable]
) -> list[Candidate]:
    """Its columns that may be the patient, under a heading that is not known as that."""
    found = []
    for name, cells in columns.items():
        one = Candidate(None, [cell or slide for cell, slide in zip(cells, slides, strict=True)])
        is_id = kind_of(name) or (not NO_IDS.fullmatch(name) and _looks_like_ids(one))
        if is_id and len(one.distinct) < len(set(slides)) and not nests(labels, one.values):
            found.append(one)
    return found


def shared_across(
    listing: Listing, unread: Sequence[str], groups: Sequence[str], end: float
) -> list[Candidate]:
    """What cuts across the groups, as the 1044 of `1044_slide_2` does. Their ids end at `end` in a path.

    Bare numbers after that are the tile's place.
    """
    count, found = len(set(groups)), []
    for one in _candidates(listing, unread):
        places = sum(value.isdigit() or bool(WITHIN_A_SLIDE.fullmatch(value)) for value in one.values)
        is_place = one.end >= end and places > len(one.values) / 2
        is_index = one.is_counter and count >= min(len(one.distinct), SLIDES_PER_PATIENT)
        is_id = one.has_digits and len(one.distinct) >= 4 and not is_place and not is_index
        if is_id and _is_shared(one.values, groups) and not nests(one.values, groups):
            found.append(one)
    return _likeliest(found)


def named_after(ids: Collection[str], origins: Sequence[str]) -> Proposal | None:
    """The folders or file names that are another dataset's `ids`. Short numbers are classes or tiles."""
    depth = min(origin.count("/") for origin in origins)
    places = dict.fromkeys(_folder_patterns(depth, depth), r"\d\d\d|[^\W\d_]")
    places[r"([^/]+)\.\w+$"] = r"[^\W\d_]"
    for pattern, telling in places.items():
        names = _found_by(pattern, origins).distinct
        if shared := sorted(shared_ids(names, [name for name in ids if re.search(telling, id_key(name))])):
            return Proposal(group=pattern, count=len(names), examples=tuple(shared[:2]))
    return None


def end_of(pattern: str, listing: Listing) -> float:
    return _found_by(pattern, listing.origins).end


def _candidates(listing: Listing, unread: Sequence[str]) -> Iterator[Candidate]:
    for column in unread:
        one = Candidate(column, listing.columns[column])
        if not NO_IDS.fullmatch(column) and _looks_like_ids(one):
            yield one
    depths = {origin.count("/") for origin in listing.origins}
    for pattern in _folder_patterns(min(depths), max(depths)):
        yield _found_by(pattern, listing.origins)
    sample = listing.origins[:: max(1, len(listing.origins) // SAMPLED)]
    for pattern in dict.fromkeys(_name_patterns(sample)):
        if _may_name_a_slide(pattern, sample):
            one = _found_by(pattern, listing.origins)
            if (one.has_digits or len(one.distinct) >= 3) and not _is_grid(one.numbers):
                yield one


def _looks_like_ids(column: Candidate) -> bool:
    if any(re.fullmatch(r"-?\d?[.,]\d*[1-9]\d*(e-?\d+)?", value) for value in column.distinct[:SAMPLED]):
        return False  # a measurement
    if column.has_digits and not column.numbers:
        return True
    return len(column.distinct) >= 4 and not _is_grid(column.numbers)


def _is_grid(numbers: Sequence[int]) -> bool:
    """Of the corners of tiles, whose sides are multiples of 16."""
    return len(numbers) > 2 and all(number % 16 == 0 for number in numbers)


def _folder_patterns(least: int, most: int) -> Iterator[str]:
    for level in range(least):
        yield "^" + "[^/]+/" * level + "([^/]+)/"
    if most > least:
        yield "^(.*)/"


def _name_patterns(origins: Sequence[str]) -> Iterator[str]:
    stems = [origin.rpartition("/")[2].rpartition(".")[0] for origin in origins]
    yield BARCODE
    for words in (r"(?:[A-Za-z]+-)*[A-Za-z]+", r"[A-Za-z]+"):  # what a word introduces, as in HE-03
        counts = Counter(
            word for stem in stems for word in set(re.findall(rf"(?<![^\W_])({words}[-_ ]?)\d", stem))
        )
        for word in sorted(word for word, count in counts.items() if count >= 0.9 * len(stems)):
            yield rf"({word}\d+)" if len(word) > 2 else rf"(?<![^\W_])({word}\d+)"
    marks = set(re.findall(r"[\W_]", "".join(stems))) | {"."}
    choices = [marks - {"-"}] if any(map(UUID.search, stems)) else [marks - {"-"}, marks]
    for separators in choices:
        escaped = re.sub(r"[][\\^-]", r"\\\g<0>", "".join(sorted(separators)))
        part, gap = f"[^/{escaped}]+", f"[{escaped}]+"
        lengths = {len(re.findall(part, stem)) for stem in stems}
        for place in range(min(max(lengths), MOST_PARTS) if max(lengths) > 1 else 0):
            before = f"(?:{part}{gap}){{{place}}}" if place else ""
            yield f"(?:^|/){before}({part}){gap}[^/]*$"
            if len(lengths) > 1:
                yield f"(?<!{part[:-1]})({part})(?:{gap}{part}){{{place + 1}}}$"
    if not any(map(UUID.fullmatch, stems)):
        yield r"([^/]+?)(?:[-_ ]\d+){1}\.\w+$"
        yield r"([^/]+?)(?:[-_ ]\d+){2}\.\w+$"
    yield r"(?i)([^/]+?)[-_ ]?(?:x[-_=]?\d+[-_, ]*y|tile|patch)[^/]*$"
    if sum(map(bool, map(LETTERED.search, stems))) > len(stems) / 10:
        yield r"(\d{4,})[^/]*$"  # a case's number, without the letters of its slides
    shapes = Counter(re.sub(r"\d+", "9", re.sub(r"[^\W\d_]+", "a", stem)) for stem in stems)
    shape, count = shapes.most_common(1)[0]
    if count >= 0.9 * len(stems) and shape == "a9":
        yield r"([^/\d]+)\d+\.\w+$"
    elif count >= 0.9 * len(stems) and "9a9" in shape:
        yield r"(?:^|/)([^/\d]*\d+)[^/]*$"


def _may_name_a_slide(pattern: str, sample: Sequence[str]) -> bool:
    matches = [found for found in map(re.compile(pattern).search, sample) if found]

    def is_coordinate(found: re.Match[str]) -> bool:
        spans = (other.span() for other in COORDINATES.finditer(found.string))
        return any(start <= found.start(1) < end or start < found.end(1) <= end for start, end in spans)

    return sum(map(is_coordinate, matches)) < len(matches) / 2


def _found_by(pattern: str, origins: Sequence[str]) -> Candidate:
    matches = list(map(re.compile(pattern).search, origins))
    ends = [found.end(1) for found in matches if found]
    values = [found[1] if found else "" for found in matches]
    return Candidate(pattern, values, sum(ends) / max(1, len(ends)))


def _beginnings(slides: Sequence[str]) -> Iterator[Candidate]:
    """Slides' names without their block or section, as in S21-104-B2 or 104b."""
    for ending in (r"(?<=\d)[a-z]{1,2}\d?$", r"[\W_]+[^\W_]+$", r"([\W_]+[^\W_]+){2}$"):
        cut = {name: re.sub(ending, "", slide_name(name)) for name in set(slides)}
        yield Candidate(None, [cut[name] for name in slides])


def _is_shared(values: Sequence[str], cells: Sequence[Hashable]) -> bool:
    """Within a class and split, since tiles are often numbered anew in each, or named after it."""
    counts = Counter(zip(cells, values, strict=True))
    repeated = {key: count for key, count in counts.items() if count > 1 and key[1]}
    divides_a_cell = len({cell for cell, _ in repeated}) < len(repeated)
    return divides_a_cell and sum(repeated.values()) >= LEAST_SHARED * len(values)


def _recurs(one: Candidate, origins: Sequence[str], cells: Sequence[Hashable]) -> bool:
    """In other classes or splits under other numbers: `B7_031` and `B7_412`, not `tumor_7` and `normal_7`."""
    if not 4 <= len(one.distinct) <= (1 - LEAST_SHARED) * len(origins) or nests(cells, one.values):
        return False
    names = origins
    if one.end:
        names = [re.sub(r"\D+", " ", origin.rpartition("/")[2]).strip() for origin in origins]
    counts = Counter(value for value, _ in set(zip(one.values, names, strict=True)) if value)
    return sum(count for count in counts.values() if count > 1) >= LEAST_SHARED * len(origins)


def _likeliest(found: Sequence[Candidate]) -> list[Candidate]:
    ranked = sorted(found, key=lambda one: one.rank)
    return _different([_core_of(ranked[0], ranked), *ranked]) if ranked else []


def _core_of(best: Candidate, found: Sequence[Candidate]) -> Candidate:
    """The 12 of `tumor_12` and `normal_12`, which may well be one slide."""
    cores = [
        one
        for one in found
        if one.has_digits
        and len(one.distinct) >= 4
        and all(part and part in whole for part, whole in zip(one.values, best.values, strict=True))
        and nests(best.values, one.values)
    ]
    return min([best, *cores], key=lambda one: len(one.distinct))


def _different(found: Sequence[Candidate]) -> list[Candidate]:
    """Without those that only divide a likelier one."""
    kept: list[Candidate] = []
    for one in found:
        if not any(nests(one.values, other.values) for other in kept):
            kept.append(one)
        if len(kept) == SHOWN:
            break
    return kept
