"""Reading outlines from ASAP's XML and QuPath's GeoJSON."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from bench import limits
from bench.errors import BenchError

UNCLASSIFIED = "None"
Ring = NDArray[np.float64]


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
