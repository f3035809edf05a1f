"""Ties as letters: a compact letter display."""

from collections.abc import Callable, Sequence
from itertools import combinations, combinations_with_replacement
from string import ascii_letters
from typing import TypeVar

T = TypeVar("T")


def letters(rows: Sequence[T], tie: Callable[[T, T], bool]) -> list[str]:
    """Those of each row. Two rows share one exactly if they tie. After z and Z come a2, b2 and so on."""
    places = range(len(rows))
    ties = [{place} for place in places]
    for a, b in combinations(places, 2):
        if tie(rows[a], rows[b]):
            ties[a].add(b)
            ties[b].add(a)

    def is_shown(a: int, b: int, among: Sequence[set[int]]) -> bool:
        return any(a in band and b in band for band in among)

    bands: list[set[int]] = []
    for a, b in combinations_with_replacement(places, 2):
        if b in ties[a] and not is_shown(a, b, bands):
            bands.append(band := {a, b})
            for other in places:
                if band <= ties[other]:
                    band.add(other)
    for band in bands[::-1]:  # later bands may show all that an earlier one did
        others = [other for other in bands if other is not band]
        if all(is_shown(a, b, others) for a, b in combinations_with_replacement(band, 2)):
            bands = others
    bands.sort(key=sorted)
    return ["".join(_letter(n) for n, band in enumerate(bands) if place in band) for place in places]


def _letter(number: int) -> str:
    turn, place = divmod(number, len(ascii_letters))
    return ascii_letters[place] + (str(turn + 1) if turn else "")
