"""From a slide's outlines to the label of each tile."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import numpy as np
import shapely
from shapely.affinity import translate
from shapely.geometry.base import BaseGeometry

from bench import limits
from bench.errors import BenchError, some
from bench.slides.job import NORMAL, TUMOR, Tiling
from bench.slides.outlines import Outline, Ring, read_outlines

TUMOR_GROUPS = ("_0", "_1", "Tumor", "Tumour", "metastases")
NORMAL_GROUPS = ("_2", "Exclusion", "Normal")
EXCLUDED_GROUPS = ("Ignore*",)
EDGES_AT_ONCE = 32


class Role(Enum):
    """Each has a flag of its name."""

    TUMOR = "tumor"
    NORMAL = "normal"
    EXCLUDED = "exclude"
    SKIPPED = "skip"


class LeftOut(Enum):
    EDGE = "at a tumour's edge"
    EXCLUDED = "excluded"
    UNKNOWN = "not annotated"


@dataclass(frozen=True)
class Regions:
    tumor: BaseGeometry
    normal: BaseGeometry
    """Where an outline says so."""
    excluded: BaseGeometry

    @property
    def outlined(self) -> BaseGeometry:
        return shapely.union_all([self.tumor, self.normal, self.excluded])

    def moved(self, x: float, y: float) -> "Regions":
        shapes = [translate(shape, x, y) for shape in (self.tumor, self.normal, self.excluded)]
        shapely.prepare(shapes)
        return Regions(*shapes)

    def label(self, tile: BaseGeometry, min_tumor: float, elsewhere: str | None) -> str | LeftOut:
        if _fraction_in(self.excluded, tile):
            return LeftOut.EXCLUDED
        if tumor := _fraction_in(self.tumor, tile):
            return TUMOR if tumor >= min_tumor else LeftOut.EDGE
        return elsewhere or (NORMAL if self.normal.contains(tile) else LeftOut.UNKNOWN)


def read_regions(path: Path, tiling: Tiling) -> Regions:
    """Outlines are painted from the largest to the smallest, so a tumour island within a hole is tumour."""
    try:
        return _painted(path, read_outlines(path), tiling)
    except shapely.errors.GEOSException as error:
        raise BenchError(f"{path} has an outline that cannot be filled ({error}). Draw it again.") from error


def _painted(path: Path, outlines: Sequence[Outline], tiling: Tiling) -> Regions:
    shapes = []
    for outline, role in zip(outlines, _roles(path, outlines, tiling), strict=True):
        if role is Role.SKIPPED:
            continue
        if outline.is_line:
            raise BenchError(
                f"{path} has a line in the group {outline.group}. Close it to an area, or remove it."
            )
        outer, *holes = (filled(ring, f"An outline in {path}") for ring in outline.rings)
        shapes.append((outer.difference(shapely.union_all(holes)), role))
    painted = [(shape, role) for shape, role in shapes if role is not Role.EXCLUDED]
    painted.sort(key=lambda item: (-item[0].area, item[1] is Role.NORMAL))
    tumor, normal = _left_showing(painted, Role.TUMOR), _left_showing(painted, Role.NORMAL)
    excluded = shapely.union_all([shape for shape, role in shapes if role is Role.EXCLUDED])
    shapely.prepare([tumor, normal, excluded])
    return Regions(tumor, normal, excluded)


def filled(ring: Ring, subject: str) -> BaseGeometry:
    """By the nonzero rule: where an outline crosses itself, all that it winds around is inside."""
    if len(ring) > 3 and (polygon := shapely.Polygon(ring)).is_valid:
        return polygon
    closed = np.vstack([ring, ring[:1]])
    _require_few_crossings(closed, subject)
    line = shapely.LineString(closed)
    faces = shapely.get_parts(shapely.polygonize([shapely.union_all(line)]))
    points = shapely.get_coordinates(shapely.point_on_surface(faces))
    inside = [face for face, point in zip(faces, points, strict=True) if _windings(closed, *point)]
    # A dot or a stroke has no area, but the tile that holds it is not free of tumour.
    return shapely.union_all(inside) if inside else line.buffer(0.5)


def _require_few_crossings(closed: Ring, subject: str) -> None:
    """A scribble's crossings grow as the square of its vertices, so the count stops at the limit."""
    if len(closed) ** 2 <= limits.CROSSINGS.most:
        return
    edges = np.asarray(shapely.linestrings(np.stack([closed[:-1], closed[1:]], axis=1)))
    tree, both_ways = shapely.STRtree(edges), 0
    for start in range(0, len(edges), EDGES_AT_ONCE):
        both_ways += tree.query(edges[start : start + EDGES_AT_ONCE], predicate="crosses").shape[1]
        limits.CROSSINGS.check(both_ways // 2, subject)


def _windings(closed: Ring, x: float, y: float) -> int:
    """The edges that pass to the right of the point upwards, less those that pass downwards."""
    above = closed[:, 1] > y
    [passing] = np.nonzero(above[:-1] != above[1:])
    (x0, y0), (x1, y1) = closed[passing].T, closed[passing + 1].T
    return int(np.sign(y1 - y0)[x0 + (y - y0) / (y1 - y0) * (x1 - x0) > x].sum())


def _left_showing(painted: Sequence[tuple[BaseGeometry, Role]], wanted: Role) -> BaseGeometry:
    """The shapes of one role, less what those of the other paint over later."""
    tree, parts = shapely.STRtree([shape for shape, _ in painted]), []
    for number, (shape, role) in enumerate(painted):
        if role is wanted:
            later = (painted[other] for other in tree.query(shape) if other > number)
            covered = shapely.union_all([over for over, its in later if its is not role])
            parts.append(shape.difference(covered))
    return shapely.union_all(parts)


def _roles(path: Path, outlines: Sequence[Outline], tiling: Tiling) -> list[Role]:
    named = [
        (Role.TUMOR, TUMOR_GROUPS),
        (Role.NORMAL, NORMAL_GROUPS),
        (Role.EXCLUDED, EXCLUDED_GROUPS),
        (Role.TUMOR, tiling.tumor_groups),
        (Role.NORMAL, tiling.normal_groups),
        (Role.EXCLUDED, tiling.excluded_groups),
        (Role.SKIPPED, tiling.skipped_groups),
    ]
    roles = {group.strip().casefold(): role for role, groups in named for group in groups}
    groups = [
        one.layer if one.group.casefold() not in roles and one.layer.casefold() in roles else one.group
        for one in outlines
    ]
    if strange := sorted({group for group in groups if group.casefold() not in roles}):
        flags = ", ".join(f"--{role.value}-group" for role in Role)
        raise BenchError(f"{path} has the groups {some(map(repr, strange))}. Give each to one of {flags}.")
    return [roles[group.casefold()] for group in groups]


def _fraction_in(region: BaseGeometry, tile: BaseGeometry) -> float:
    if not region.intersects(tile):
        return 0
    return 1 if region.contains(tile) else region.intersection(tile).area / tile.area
