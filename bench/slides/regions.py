"""From a slide's outlines, in ASAP's XML or QuPath's GeoJSON, to the label of each tile."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.affinity import translate
from shapely.geometry.base import BaseGeometry

from bench import limits
from bench.errors import BenchError, some
from bench.slides.job import NORMAL, TUMOR, Tiling

UNCLASSIFIED = "None"
Ring = NDArray[np.float64]
TUMOR_GROUPS = ("_0", "_1", "Tumor", "Tumour", "metastases")
NORMAL_GROUPS = ("_2", "Exclusion", "Normal")
EXCLUDED_GROUPS = ("Ignore*",)
EDGES_AT_ONCE = 32


class Outline(NamedTuple):
    group: str
    rings: list[Ring]
    """Each (N, 2), in level-0 pixels: the outer one, then its holes. A dot is a ring of one point."""
    is_line: bool = False


def read_outlines(path: Path) -> list[Outline]:
    content, is_xml = limits.ANNOTATION_BYTES.read(path), path.suffix.lower() == ".xml"
    limits.VERTICES.check(content.count(b"Coordinate " if is_xml else b"["), path)  # before they take memory
    try:
        if is_xml:
            return list(_asap(content))
        objects = list(_geojson(json.loads(content), UNCLASSIFIED))
        if objects and not any(objects):
            raise ValueError("it has cells or other detections, but no annotations")
        return list(filter(None, objects))
    except (
        ElementTree.ParseError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise BenchError(
            f"{path} is not ASAP's XML or QuPath's GeoJSON ({cause}). Export the annotations again."
        ) from error


class _NoEntities(ElementTree.TreeBuilder):
    def doctype(self, name: str, pubid: str, system: str) -> None:
        raise ValueError("it has a DOCTYPE, which may define entities")


def _asap(content: bytes) -> Iterator[Outline]:
    root = ElementTree.fromstring(content.lstrip(), ElementTree.XMLParser(target=_NoEntities()))
    if root.tag.rpartition("}")[2] != "ASAP_Annotations":
        raise ValueError(f"its root is <{root.tag}>")
    for annotation in root.iterfind(".//{*}Annotation"):
        kind = annotation.get("Type", "Polygon").strip().lower()
        group = annotation.get("PartOfGroup", "").strip() or UNCLASSIFIED
        points = sorted(annotation.iterfind(".//{*}Coordinate"), key=lambda point: int(point.get("Order", 0)))
        # ASAP writes numbers as the computer's locale does.
        ring = _ring([[point.attrib[axis].replace(",", ".") for axis in "XY"] for point in points])
        if kind in ("dot", "pointset"):
            yield from (Outline(group, [point[None]]) for point in ring)
        elif kind != "measurement" and len(ring):
            yield Outline(group, [ring])


def _geojson(node: Any, group: str) -> Iterator[Outline | None]:
    """`None` stands for a detection."""
    if isinstance(node, list):
        for item in node:
            yield from _geojson(item, group)
        return
    match node["type"]:
        case "FeatureCollection":
            yield from _geojson(node["features"], group)
        case "Feature":
            about = node.get("properties") or {}
            kind = about.get("objectType") or about.get("object_type") or _old_kind(node.get("id"))
            if kind.lower() != "annotation":
                yield None
            elif node["geometry"]:
                yield from _geojson(node["geometry"], _class(about.get("classification")))
        case "GeometryCollection":
            yield from _geojson(node["geometries"], group)
        case "Polygon" | "MultiPolygon" as kind:
            polygons = [node["coordinates"]] if kind == "Polygon" else node["coordinates"]
            yield from (Outline(group, [_ring(ring) for ring in rings]) for rings in polygons if rings)
        case "Point" | "MultiPoint" as kind:
            points = [node["coordinates"]] if kind == "Point" else node["coordinates"]
            yield from (Outline(group, [_ring([point])]) for point in points)
        case "LineString" | "MultiLineString":
            yield Outline(group, [], is_line=True)
        case other:
            raise ValueError(f"it has the type {other!r}")


def _old_kind(identifier: object) -> str:
    """Before version 0.3, QuPath told cells and tiles from annotations by their id."""
    is_detection = identifier in ("PathDetectionObject", "PathCellObject", "PathTileObject")
    return "detection" if is_detection else "annotation"


def _class(classification: Any) -> str:
    if isinstance(classification, dict):
        classification = classification.get("name") or ": ".join(classification.get("names", ()))
    return str(classification or UNCLASSIFIED).strip()


def _ring(points: Any) -> Ring:
    ring = np.array([[float(point[0]), float(point[1])] for point in points]).reshape(-1, 2)
    if not (np.abs(ring) < 1e9).all():
        raise ValueError("a coordinate is no position")
    return ring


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
    if strange := sorted({outline.group for outline in outlines if outline.group.casefold() not in roles}):
        flags = ", ".join(f"--{role.value}-group" for role in Role)
        raise BenchError(f"{path} has the groups {some(map(repr, strange))}. Give each to one of {flags}.")
    return [roles[outline.group.casefold()] for outline in outlines]


def _fraction_in(region: BaseGeometry, tile: BaseGeometry) -> float:
    if not region.intersects(tile):
        return 0
    return 1 if region.contains(tile) else region.intersection(tile).area / tile.area
