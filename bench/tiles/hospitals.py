"""Which hospital a tile is from, and how much that alone tells of its class."""

import re
from collections.abc import Collection, Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from bench.tiles.ids import number_in, patient_in, value_key
from bench.tiles.tables import heading

HOSPITAL = "hospital"
"""The column that holds it in every manifest, wherever it was found."""
_ENDING = r"(_?(id|name|code|no|nr|number))?"
HEADINGS = (
    re.compile(HOSPITAL),
    re.compile(rf"((medical|source|clinical)_?)?(hospital|cent(re|er)|institut(e|ion)|clinic)s?{_ENDING}"),
    re.compile(r"lab(oratory)?(_?name)?|data_?provider|tissue_?source_?site|tss"),
)
"""The surest first."""
SITE = re.compile(rf"site{_ENDING}")
"""It may also be the organ, so barcodes come before it."""
TELLING = 0.25
"""Of the way from chance to a perfect score. A hospital that tells more of the class is warned of."""


def hospital_column(headings: Collection[str], *, has_barcodes: bool = False) -> str | None:
    patterns = HEADINGS if has_barcodes else (*HEADINGS, SITE)
    return next((name for pattern in patterns for name in headings if pattern.fullmatch(name)), None)


def hospital_key(name: str) -> Hashable:
    """Equal for `St. Mary` and `st mary`. A hospital under two names would be learnt from while held out."""
    return heading(name) if number_in(name) is None else value_key(name)


def barcode_sites(ids: Sequence[str]) -> list[str] | None:
    """The tissue source site in each TCGA barcode. `None` unless every id holds one."""
    sites = {}
    for name in set(ids):
        if (patient := patient_in(name)) is None:
            return None
        sites[name] = patient.split("-")[1]
    return [sites[name] for name in ids]


def score_by_hospital_alone(counts: NDArray[np.int64]) -> float:
    """From tiles by (hospital, class): the best balanced accuracy of a guess that knows only the hospital."""
    counts = counts[:, counts.any(axis=0)]
    return float((counts / counts.sum(axis=0)).max(axis=1).sum() / counts.shape[1])


def go_together(counts: NDArray[np.int64]) -> bool:
    if (classes := counts.any(axis=0).sum()) < 2:
        return False
    chance = 1 / classes
    return bool(score_by_hospital_alone(counts) >= chance + TELLING * (1 - chance))
