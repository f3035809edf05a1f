"""A slide's tiles as GeoJSON, laid out as QuPath 0.4 and later write their own."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from PIL.ImageColor import getrgb

from bench.deployment.heat_map import colour_of

if TYPE_CHECKING:
    from bench.deployment.inputs import Cut


def geojson(
    cut: "Cut", measurements: Mapping[str, Any], classes: Sequence[str] = (), predicted: Sequence[int] = ()
) -> str:
    """`measurements` have a number for each tile. QuPath counts from the corner of the scanned bounds."""
    span, features = cut.survey.span, []
    for row, (x, y) in enumerate((cut.corners - cut.survey.bounds[:2]).tolist()):
        measured = {name: float(f"{values[row]:.6g}") for name, values in measurements.items()}
        properties: dict[str, object] = {"objectType": "tile", "measurements": measured}
        if classes:
            number = predicted[row]
            properties["classification"] = {"name": classes[number], "color": getrgb(colour_of(number))}
        ring = [[x, y], [x + span, y], [x + span, y + span], [x, y + span], [x, y]]
        geometry = {"type": "Polygon", "coordinates": [ring]}
        features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    return json.dumps({"type": "FeatureCollection", "features": features})
