"""Reading a slide's outlines from the XML of ASAP or ImageScope, or from QuPath's GeoJSON."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import shapely
from numpy.typing import NDArray

from bench import limits
from bench.errors import BenchError

UNCLASSIFIED = "None"
Ring = NDArray[np.float64]
AREAS, ELLIPSE, RECTANGLE = ("0", "polygon"), ("2", "ellipse"), ("1", "rectangle")
MEASURES, DOTS = ("3", "4", "arrow", "ruler"), ("5", "pin")
"""The types of ImageScope's regions, by number or name."""


class Outline(NamedTuple):
    group: str
    rings: list[Ring]
    """Each (N, 2), in level-0 pixels: the outer one, then its holes. A dot is a ring of one point."""
    is_line: bool = False
    layer: str = ""
    """Its group, if `group` is only a remark on it."""


def is_asap(path: Path) -> bool:
    with path.open("rb") as file:
        return b"ASAP_Annotations" in file.read(4096)


def read_outlines(path: Path) -> list[Outline]:
    content, is_xml = limits.ANNOTATION_BYTES.read(path), path.suffix.lower() == ".xml"
    marks = (b"Coordinate ", b"<Vertex ", b"<V ") if is_xml else (b"[",)
    limits.VERTICES.check(sum(map(content.count, marks)), path)  # before they take memory
    try:
        if is_xml:
            return list(_xml(content))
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
            f"{path} is not ASAP's or ImageScope's XML or QuPath's GeoJSON ({cause}). "
            "Export the annotations again."
        ) from error


class _NoEntities(ElementTree.TreeBuilder):
    def doctype(self, name: str, pubid: str, system: str) -> None:
        raise ValueError("it has a DOCTYPE, which may define entities")


def _xml(content: bytes) -> Iterator[Outline]:
    root = ElementTree.fromstring(content.lstrip(), ElementTree.XMLParser(target=_NoEntities()))
    if (
        reader := {"ASAP_Annotations": _asap, "Annotations": _imagescope}.get(root.tag.rpartition("}")[2])
    ) is None:
        raise ValueError(f"its root is <{root.tag}>")
    return reader(root)


def _imagescope(root: ElementTree.Element) -> Iterator[Outline]:
    """A negative region is a hole in the larger ones of its layer, or else an exclusion from any."""
    for layer in root:
        if layer.find("{*}Regions") is None:  # or another program's file would outline nothing
            raise ValueError(f"its root is <Annotations>, with an <{layer.tag}> that has no <Regions>")
        name = layer.get("Name", "").strip() or _attribute(layer, "Value") or _attribute(layer, "Name")
        name = name or f"Layer {layer.get('Id', '')}".strip()
        drawn = [(region, ring) for region in layer.iterfind(".//{*}Region") for ring in _rings(region)]
        holes = [ring for region, ring in drawn if region.get("NegativeROA") == "1"]
        boxes, lone = shapely.STRtree([_box(ring) for ring in holes]), set(range(len(holes)))
        for region, ring in drawn:
            if region.get("NegativeROA") != "1":
                box = _box(ring)
                its = [n for n in boxes.query(box).tolist() if boxes.geometries[n].area < box.area]
                lone.difference_update(its)
                group = region.get("Text", "").strip() or _attribute(region, "Value") or name
                yield Outline(group, [ring, *(holes[n] for n in its)], layer=name)
        yield from (Outline("Exclusion", [holes[n]]) for n in sorted(lone))


def _attribute(element: ElementTree.Element, key: str) -> str:
    first = element.find("{*}Attributes/{*}Attribute")
    return "" if first is None else first.get(key, "").strip()


def _rings(region: ElementTree.Element) -> list[Ring]:
    kind, points = region.get("Type", "0").strip().lower(), region.iterfind("{*}Vertices/*")
    ring = _ring([[point.attrib[axis].replace(",", ".") for axis in "XY"] for point in points])
    if kind in MEASURES or not len(ring):
        return []
    if kind in DOTS:
        return [point[None] for point in ring]
    if kind in ELLIPSE:  # by two corners of its box
        turns = np.linspace(0, 2 * np.pi, 180, endpoint=False)
        low, high = ring.min(axis=0), ring.max(axis=0)
        return [(low + high) / 2 + (high - low) / 2 * np.column_stack([np.cos(turns), np.sin(turns)])]
    if kind in RECTANGLE and len(ring) == 2:
        return [shapely.get_coordinates(_box(ring))]
    if kind not in (*AREAS, *RECTANGLE):
        raise ValueError(f"it has a region of the type {kind}")
    return [ring]


def _box(ring: Ring) -> shapely.Polygon:
    return shapely.Polygon.from_bounds(*ring.min(axis=0), *ring.max(axis=0))


def _asap(root: ElementTree.Element) -> Iterator[Outline]:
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
