"""Generated slides and annotations, with known tissue and tumour areas."""

import csv
import json
import struct
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

GLASS, PINK, PURPLE, PALE = (243, 242, 243), (222, 140, 190), (120, 70, 150), (238, 224, 233)


def paint(width, height, *areas, glass=GLASS, seed=0):
    """Each area is (left, top, right, bottom, colour)."""
    pixels = np.full((height, width, 3), glass, np.int16)
    for left, top, right, bottom, colour in areas:
        pixels[top:bottom, left:right] = colour
    noise = np.random.default_rng(seed).integers(-3, 4, pixels.shape, dtype=np.int16)
    return (pixels + noise).clip(0, 255).astype(np.uint8)


def slide(path, pixels, mpp=0.5, downsamples=(4,), unscanned=lambda x, y: False, description=None):
    """A pyramidal TIFF. `pixels` may be a list of its levels. Unscanned blocks of 128 px have no data."""
    if isinstance(pixels, np.ndarray):
        whole = Image.fromarray(pixels)
        sizes = [(round(whole.width / n), round(whole.height / n)) for n in downsamples]
        pixels = [pixels, *(np.asarray(whole.resize(size, Image.Resampling.BOX)) for size in sizes)]
    across, down = mpp if isinstance(mpp, tuple) else (mpp, mpp)
    scale = {"resolution": (1e4 / across, 1e4 / down), "resolutionunit": "CENTIMETER"} if mpp else {}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as file:
        for number, level in enumerate(pixels):
            corners = [(x, y) for y in range(0, level.shape[0], 128) for x in range(0, level.shape[1], 128)]
            blocks = (None if unscanned(x, y) else level[y : y + 128, x : x + 128] for x, y in corners)
            file.write(
                blocks,
                shape=level.shape,
                dtype=np.uint8,
                tile=(128, 128),
                compression="zlib",
                compressionargs={"level": 1},
                subfiletype=int(number > 0),
                metadata=None,
                description=description,
                **scale,
            )
    return Path(path)


def dicom(folder, pixels, series=1, name="level-{}.dcm"):
    """A file for each of three levels, without a um/px. `pixels` is square, in blocks of 256."""

    def element(group, number, kind, value):
        if kind in ("US", "UL"):
            value = struct.pack("<H" if kind == "US" else "<I", value)
        elif isinstance(value, str):
            value = value.encode() + (b"\0" if kind == "UI" else b" ") * (len(value) % 2)
        length = 0xFFFFFFFF if kind == "SQ" else len(value)
        size = struct.pack("<xxI", length) if kind in ("OB", "SQ") else struct.pack("<H", length)
        return struct.pack("<HH", group, number) + kind.encode() + size + value

    def marker(number, length=0):
        return struct.pack("<HHI", 0xFFFE, number, length)

    Path(folder).mkdir(parents=True, exist_ok=True)
    whole_slide, files = "1.2.840.10008.5.1.4.1.1.77.1.6", []
    for level in range(3):
        image, uid = pixels[:: 2**level, :: 2**level], f"2.25.{series}.{level + 1}"
        n = len(image) // 64
        meta = element(2, 2, "UI", whole_slide) + element(2, 3, "UI", uid)
        meta += element(2, 0x10, "UI", "1.2.840.10008.1.2.1")
        referenced = marker(0xE000, 0xFFFFFFFF) + element(0x20, 0xE, "UI", f"2.25.9.{level}")
        body = [
            (8, 8, "CS", "DERIVED\\PRIMARY\\VOLUME\\" + ("RESAMPLED" if level else "NONE")),
            (8, 0x16, "UI", whole_slide),
            (8, 0x18, "UI", uid),
            (8, 0x1115, "SQ", referenced + marker(0xE00D) + marker(0xE0DD)),
            (0x20, 0xE, "UI", f"2.25.{series}"),
            (0x20, 0x9311, "CS", "TILED_FULL"),
            (0x28, 2, "US", 3),
            (0x28, 4, "CS", "RGB"),
            (0x28, 6, "US", 0),
            (0x28, 8, "IS", str(n * n)),
            *((0x28, number, "US", 64) for number in (0x10, 0x11)),
            *((0x28, 0x100 + number, "US", value) for number, value in enumerate([8, 8, 7, 0])),
            *((0x48, number, "UL", len(image)) for number in (6, 7)),
            (0x7FE0, 0x10, "OB", image.reshape(n, 64, n, 64, 3).swapaxes(1, 2).tobytes()),
        ]
        files.append(Path(folder, name.format(level)))
        start = bytes(128) + b"DICM" + element(2, 0, "UL", len(meta)) + meta
        files[-1].write_bytes(start + b"".join(element(*each) for each in body))
    return files


def corrupt(path, *blocks):
    with tifffile.TiffFile(path) as file:
        offsets = file.pages[0].dataoffsets
    with Path(path).open("r+b") as file:
        for block in blocks or range(len(offsets)):
            file.seek(offsets[block])
            file.write(b"\xff" * 64)


def square(left, top, right, bottom):
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def asap(path, *outlines):
    """Each outline is (group, points)."""
    text = "".join(
        f'<Annotation Name="_0" Type="{"Dot" if len(points) == 1 else "Polygon"}" PartOfGroup="{group}">'
        + "<Coordinates>"
        + "".join(f'<Coordinate Order="{n}" X="{x}" Y="{y}"/>' for n, (x, y) in enumerate(points))
        + "</Coordinates></Annotation>"
        for group, points in outlines
    )
    groups = '<AnnotationGroups><Group Name="_0" PartOfGroup="None"/></AnnotationGroups>'
    return _write(path, f"<ASAP_Annotations><Annotations>{text}</Annotations>{groups}</ASAP_Annotations>")


def feature(group, *rings, kind="annotation"):
    about = {"objectType": kind} | ({"classification": {"name": group}} if group else {})
    geometry = {"type": "Polygon", "coordinates": [[*ring, ring[0]] for ring in rings]}
    return {"type": "Feature", "geometry": geometry, "properties": about}


def qupath(path, *features):
    return _write(path, json.dumps({"type": "FeatureCollection", "features": features}))


def _write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return Path(path)


def rows(out="out"):
    with Path(out, "manifest.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def labels(out="out"):
    return {(int(row["x"]), int(row["y"])): row["label"] for row in rows(out)}


def grid(left, top, right, bottom, step=64):
    return {(x, y) for x in range(left, right, step) for y in range(top, bottom, step)}
