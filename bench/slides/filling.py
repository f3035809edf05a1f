"""The area within an outline, however it was drawn."""

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from bench import limits
from bench.slides.annotations import Ring

EDGES_AT_ONCE = 32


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
