"""From a slide's outlines to the label of each tile."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from bench.errors import BenchError, some
from bench.slides.annotations import Outline, Ring, read_outlines
from bench.slides.job import NORMAL, TUMOR, Tiling

TUMOR_GROUPS = ("_0", "_1", "Tumor", "Tumour", "metastases")
NORMAL_GROUPS = ("_2", "Exclusion", "Normal")
EXCLUDED_GROUPS = ("Ignore*",)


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

    def label(self, tile: BaseGeometry, min_tumor: float, elsewhere: str | None) -> str | LeftOut:
        if _share(self.excluded, tile):
            return LeftOut.EXCLUDED
        if tumor := _share(self.tumor, tile):
            return TUMOR if tumor >= min_tumor else LeftOut.EDGE
        return elsewhere or (NORMAL if self.normal.contains(tile) else LeftOut.UNKNOWN)


def read_regions(path: Path, tiling: Tiling, origin: tuple[int, int] = (0, 0)) -> Regions:
    """Outlines are painted from the largest to the smallest, so a tumour island within a hole is tumour."""
    outlines = read_outlines(path, origin)
    shapes = []
    for outline, role in zip(outlines, _roles(path, outlines, tiling), strict=True):
        if role is Role.SKIPPED:
            continue
        if outline.is_line:
            raise BenchError(
                f"{path} has a line in the group {outline.group}. Close it to an area, or remove it."
            )
        outer, *holes = map(_filled, outline.rings)
        shapes.append((outer.difference(shapely.union_all(holes)), role))
    tumor = normal = shapely.union_all([])
    for shape, role in sorted(shapes, key=lambda item: (-item[0].area, item[1] is Role.NORMAL)):
        if role is Role.TUMOR:
            tumor, normal = tumor.union(shape), normal.difference(shape)
        elif role is Role.NORMAL:
            tumor, normal = tumor.difference(shape), normal.union(shape)
    excluded = shapely.union_all([shape for shape, role in shapes if role is Role.EXCLUDED])
    shapely.prepare([tumor, normal, excluded])
    return Regions(tumor, normal, excluded)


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
    if strange := sorted({outline.group for outline in outlines if outline.group.casefold() not in roles}):
        flags = ", ".join(f"--{role.value}-group" for role in Role)
        raise BenchError(f"{path} has the groups {some(map(repr, strange))}. Give each to one of {flags}.")
    return [roles[outline.group.casefold()] for outline in outlines]


def _filled(ring: Ring) -> BaseGeometry:
    """By the nonzero rule: where an outline crosses itself, all that it winds around is inside."""
    if len(ring) > 3 and (polygon := shapely.Polygon(ring)).is_valid:
        return polygon
    closed = np.vstack([ring, ring[:1]])
    line = shapely.LineString(closed)
    faces = shapely.get_parts(shapely.polygonize([shapely.node(line)]))
    inside = [face for face in faces if _windings(closed, face.point_on_surface())]
    # A dot has no area, but the tile that holds it is not free of tumour.
    return shapely.union_all(inside) if inside else shapely.MultiPoint(ring).convex_hull.buffer(0.5)


def _windings(closed: Ring, point: shapely.Point) -> int:
    angles = np.unwrap(np.arctan2(closed[:, 1] - point.y, closed[:, 0] - point.x))
    return round(float(angles[-1] - angles[0]) / (2 * np.pi))


def _share(region: BaseGeometry, tile: BaseGeometry) -> float:
    if not region.intersects(tile):
        return 0
    return 1 if region.contains(tile) else region.intersection(tile).area / tile.area
