"""When two ids of a patient or slide are the same. Every guard against leaks compares them here."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import takewhile

from bench.tiles.folders import SLIDE_SUFFIXES
from bench.tiles.tables import tidy

BARCODE = r"(?i)(?<![a-z])(TCGA[-_.][a-z0-9]{2}[-_.][a-z0-9]{4})(?![a-z0-9])"
"""The part of a TCGA barcode that names the patient."""
WORDS = {
    "patient": ("patient", "participant", "subject", "donor", "case", "pat", "pt", "p"),
    "slide": ("slide", "wsi", "scan"),
}
"""They may stand before an id: `patient_8` is the patient `8` of a table."""
PREFIXES = {
    kind: re.compile(rf"(?:{'|'.join(words)})(?:[\W_]*id)?(?:[\W_]+|(?=\d))(?=.)")
    for kind, words in WORDS.items()
}
_ID = r"(?:[-_ ]?id)?(?:[-_ =][a-z]*\d[a-z0-9]*|\d+|[-_ ][a-z]+(?=/))"
IN_PATHS = (
    (BARCODE, "patient", 1),
    (rf"(?i)(?<![a-z])((?:patient|participant|subject|donor){_ID})", "patient", 1),
    (r"(?i)(?<![a-z])(case(?:[-_ ]?id)?[-_ ]?\d+)", "patient", 1),
    (r"(?:^|/)((?:[Pp]|[Pp]a?t|PA?T)[-_]?\d+)[-_ /]", "patient", 5),
    (rf"(?i)(?<![a-z])((?:slide|wsi){_ID})", "slide", 1),
)
"""Ids that a path states plainly: the pattern, its kind, and how many it takes. p16 and p53 are markers."""
YEAR = re.compile(r"\D+((19|20)\d\d[-_]\d|[12]\d[-_]\d{3})")
"""As in case_2021_004, where the id goes on."""
NUMBER = re.compile(r"[+-]?\d{1,20}([.,]\d{1,8})?(e[+-]?\d\d?)?")
THOUSANDS = re.compile(r"[1-9]\d{0,2}([, ']\d{3})+(\.0+)?")
_MONTHS = "Jan|Feb|Mar|Mrz|Apr|May|Mai|Jun|Jul|Aug|Sep|Oct|Okt|Nov|Dec|Dez"
MANGLED = re.compile(
    rf"(?i:\d([.,]\d{{1,5}})?e\+(1[1-9]|[2-9]\d)|\d\d?(-|\. ?)({_MONTHS})(-\d{{4}})?)|({_MONTHS})[- ]\d\d"
)
"""A long id that a spreadsheet has rounded, or one that it has taken for a date. Neither can be undone."""


def patient_in(name: str) -> str | None:
    """The patient that a TCGA barcode in `name` stands for."""
    found = re.search(BARCODE, name)
    return re.sub(r"[_.]", "-", found[1]).upper() if found else None


def ids_in_paths(paths: Sequence[str]) -> Iterator[tuple[str, str, list[str]]]:
    """Each pattern that finds a plain id in all the paths, with its kind and each path's key."""
    for pattern, kind, fewest in IN_PATHS:
        matches = list(takewhile(bool, map(re.compile(pattern).search, paths)))
        if len(matches) < len(paths):
            continue
        ids = [found[1] for found in matches if found]
        keys = {name: group_key(name) for name in set(ids)}
        is_one_word = len(keys) == 1 and not re.search(r"\d", ids[0])  # as in patient_tiles/
        is_year = len(keys) < 5 and all(
            YEAR.match(found.string, found.start(1)) for found in matches if found
        )
        if len(set(keys.values())) >= fewest and not is_one_word and not is_year:
            yield pattern, kind, [keys[name] for name in ids]


def number_in(text: str) -> Decimal | None:
    """Of `007`, `7.0`, `7,0` or `7.00E+00`: what a spreadsheet makes of one number."""
    text = text.lower()
    if THOUSANDS.fullmatch(text):
        text = re.sub(r"[, ']", "", text)
    return Decimal(text.replace(",", ".")).normalize() if NUMBER.fullmatch(text) else None


def value_key(value: str) -> Hashable:
    """Equal for labels or cells that differ only in letter case or spacing, or that are one number."""
    number = number_in(tidy(value))
    return tidy(value).casefold() if number is None else number


def usual_spellings(values: Iterable[str], key: Callable[[str], Hashable]) -> dict[str, str]:
    """For each value, the shortest and then the commonest of those with its key."""
    counts, chosen = Counter(values), dict[Hashable, str]()
    ordered = sorted(counts, key=lambda value: (len(tidy(value)), -counts[value], value))
    return {value: chosen.setdefault(key(value), tidy(value)) for value in ordered}


def slide_name(name: str) -> str:
    """Without letter case, a file's ending, or the apostrophe that keeps a cell from being a formula."""
    name = tidy(name).casefold().removeprefix("'")
    return name.rpartition(".")[0] if name.endswith(SLIDE_SUFFIXES) else name


def id_key(name: str) -> str:
    """Equal for all the ways in which people and spreadsheets write one id."""
    return _parsed(name)[1]


def names_a_slide(name: str) -> bool:
    return _parsed(name)[0] == "slide" or name.lower().endswith(SLIDE_SUFFIXES)


def group_key(name: str) -> str:
    """Equal for ids whose tiles must stay on one side of a split."""
    return patient_in(name) or id_key(name)


def shared_ids(ours: Iterable[str], theirs: Iterable[str]) -> set[str]:
    """Those of `ours` that are among `theirs`, or that begin one or begin with one, as S21-7 does S21-7-A.

    `8` may be `patient_8` or `slide_8`, but those two differ.
    """
    whole, begun = defaultdict(set), defaultdict(set)
    for name in filter(None, theirs):
        whole[group_key(name)].add(_parsed(name)[0])
        for beginning in _beginnings(name):
            begun[beginning].add(_parsed(name)[0])
    shared = set()
    for name in filter(None, ours):
        kind = _parsed(name)[0]
        known = begun[group_key(name)].union(*(whole[beginning] for beginning in _beginnings(name)))
        if known and (kind is None or known & {kind, None}):
            shared.add(name)
    return shared


def _beginnings(name: str) -> list[str]:
    """Its key among them. A word alone, such as `tumor`, begins no id."""
    runs = group_key(name).split("-")
    beginnings = ["-".join(runs[:count]) for count in range(1, len(runs))]
    return [*(text for text in beginnings if re.search(r"\d", text)), group_key(name)]


def _parsed(name: str) -> tuple[str | None, str]:
    """What it calls itself, if anything, and its key."""
    text, kind = slide_name(name), None
    for candidate, prefix in PREFIXES.items():
        if found := prefix.match(text):
            text, kind = text[found.end() :], candidate
    if re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", text):  # thousands, as much of Europe writes them
        text = text.replace(".", "")
    if (number := number_in(text)) is not None:
        digits = f"{number:f}"
        return kind, digits[:15].ljust(len(digits), "0")  # a spreadsheet keeps no more
    runs = re.findall(r"\d+|[^\W\d_]+", text)
    return kind, "-".join(run.lstrip("0") or "0" for run in runs) or text
