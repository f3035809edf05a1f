"""Slides that OpenSlide cannot read, or crashes on, and ImageScope's outlines."""

import faulthandler
import os
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import bench
from scans import PINK, PURPLE, grid, labels, paint, rows, slide, square

SMALL = bench.Tiling(size=64)
TISSUE = (128, 64, 448, 256)
PIXELS = paint(512, 384, (*TISSUE, PINK))
PLANES = PIXELS.transpose(2, 0, 1)
OME = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
TAGS = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER", "metadata": None}
NAMED = {"axes": "CYX", "Channel": {"Name": ["TL Blue", "TL Red", "TL Green"]}}
TIFFS = {
    "tiled.ome.tif": (PIXELS, {"tile": (128, 128), "metadata": OME}),
    "planes.ome.tif": (PLANES, {"photometric": "minisblack", "metadata": OME | {"axes": "CYX"}}),
    "named.ome.tif": (PLANES[[2, 0, 1]], {"photometric": "minisblack", "metadata": OME | NAMED}),
    "separate.tif": (PLANES, {"photometric": "rgb", "planarconfig": "separate", **TAGS}),
    "strips.tif": (PIXELS, {"rowsperstrip": 50, "compression": "lzw", **TAGS}),
    "padded.tif": (np.dstack([PIXELS, 0 * PLANES[0]]), {"photometric": "rgb", "extrasamples": [0], **TAGS}),
    "deep.tif": (PIXELS.astype(np.uint16) * 257, {"photometric": "rgb", **TAGS}),
}


def assert_cut_exactly(downsample=1):
    assert labels().keys() == {(downsample * x, downsample * y) for x, y in grid(*TISSUE)}
    for row in rows():
        x, y = int(row["x"]) // downsample, int(row["y"]) // downsample
        assert np.array_equal(Image.open("out/" + row["path"]), PIXELS[y : y + 64, x : x + 64])


@pytest.mark.parametrize("name", TIFFS)
def test_each_kind_of_tiff_gives_its_own_pixels_at_its_own_scale(name):
    tifffile.imwrite(name, TIFFS[name][0], **TIFFS[name][1])
    [result] = bench.tile_slides(name, "out", SMALL)
    assert result.mpp == pytest.approx(0.5)
    assert_cut_exactly()


def test_the_levels_of_an_ome_tiff_line_up_and_its_xml_overrules_its_tags():
    large = paint(1024, 768, (256, 128, 896, 512, PINK), seed=1)
    scale = {f"PhysicalSize{axis}": 250 for axis in "XY"} | {f"PhysicalSize{axis}Unit": "nm" for axis in "XY"}
    with tifffile.TiffWriter("a.ome.tif") as file:
        file.write(large, tile=(128, 128), subifds=1, **TAGS | {"metadata": scale})
        file.write(PIXELS, tile=(128, 128), subfiletype=1)
    bench.tile_slides("a.ome.tif", "out", SMALL)
    assert_cut_exactly(downsample=2)


def test_the_largest_image_of_an_ome_tiff_is_cut_at_its_own_scale():
    with tifffile.TiffWriter("a.ome.tif") as file:
        file.write(PIXELS[::2, ::2], metadata=dict.fromkeys(OME, 0.25))
        file.write(PIXELS, metadata=OME)
    [result] = bench.tile_slides("a.ome.tif", "out", SMALL)
    assert "2 images" in result.notes[0]
    assert_cut_exactly()


def test_twelve_bits_in_sixteen_are_not_called_glass():
    tifffile.imwrite("a.tif", PIXELS.astype(np.uint16) * 16, photometric="rgb", tile=(128, 128), **TAGS)
    assert "white is unknown" in bench.tile_slides("a.tif", "out", SMALL)[0].error


def test_a_plain_picture_is_cut_once_its_scale_is_given():
    Image.fromarray(PIXELS).save("a.png", dpi=(72, 72))
    assert "--slide-mpp" in bench.tile_slides("a.png", "out", SMALL)[0].error
    bench.tile_slides("a.png", "out", bench.Tiling(size=64, slide_mpp=0.5))
    assert_cut_exactly()


@pytest.mark.parametrize("axes", ["ZYX", "TYX"])
def test_three_depths_or_times_are_no_colours(axes):
    tifffile.imwrite("a.ome.tif", PLANES, photometric="minisblack", metadata=OME | {"axes": axes})
    assert "no colour image" in bench.tile_slides("a.ome.tif", "out", SMALL)[0].error


def test_a_file_that_crashes_openslide_stops_no_other_with_one_worker():
    leica = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        '<collection sizeX="456000" sizeY="392000"><image>'
        '<pixels><dimension sizeX="512" sizeY="384" r="0" ifd="0"/></pixels>'
        '<view sizeX="256000" sizeY="192000" offsetX="100000" offsetY="100000"/><scanSettings>'
        "<illuminationSettings><illuminationSource>brightfield</illuminationSource></illuminationSettings>"
        "</scanSettings></image></collection></scn>"
    )
    if hasattr(os, "register_at_fork"):  # or pytest would print the worker's stack
        os.register_at_fork(after_in_child=faulthandler.disable)
    slide("in/a.scn", PIXELS, downsamples=(), description=leica)
    slide("in/b.tif", PIXELS)
    results = bench.tile_slides("in", "out", SMALL, workers=1)
    assert [result.failed for result in results] == [True, False]
    assert_cut_exactly()


def imagescope(*layers):
    """Each layer is its name and its regions, and each region its attributes and points."""
    text = ""
    for number, (name, *regions) in enumerate(layers, 1):
        text += f'<Annotation Id="{number}" Name="{name}"><Attributes/><Regions><RegionAttributeHeaders/>'
        for attributes, points in regions:
            vertices = "".join(f'<Vertex X="{x}" Y="{y}" Z="0"/>' for x, y in points)
            text += f"<Region {attributes}><Attributes/><Vertices>{vertices}</Vertices></Region>"
        text += "</Regions></Annotation>"
    Path("outlines").mkdir()
    Path("outlines/a.xml").write_text(f'<Annotations MicronsPerPixel="0.5">{text}</Annotations>')
    return slide("a.tif", paint(512, 384, (0, 0, 512, 384, PURPLE)))


def test_imagescope_has_holes_ellipses_and_rulers():
    tumour = [
        ('Type="0" Text="see 2019"', square(0, 0, 192, 192)),
        ('Type="0" NegativeROA="1"', square(64, 64, 128, 128)),
        ('Type="2"', [(256, 192), (384, 320)]),
        ('Type="4"', [(0, 300), (200, 380)]),
    ]
    path = imagescope(("Tumor", *tumour), ("", ('Type="1" Text="Ignore"', square(448, 0, 512, 64))))
    tiling = bench.Tiling(size=64, excluded_groups=("Ignore",))
    bench.tile_slides(path, "out", tiling, annotations="outlines")
    expected = dict.fromkeys(grid(0, 0, 512, 384) - {(448, 0)}, "normal")
    expected |= dict.fromkeys(grid(0, 0, 192, 192) - {(64, 64)} | grid(256, 192, 384, 320), "tumor")
    assert labels() == expected


def test_a_negative_region_in_a_layer_of_its_own_is_no_tumour():
    hole = ('NegativeROA="1"', square(64, 0, 128, 64))
    path = imagescope(("Tumor", ("", square(0, 0, 192, 64))), ("", hole))
    bench.tile_slides(path, "out", SMALL, annotations="outlines")
    assert {place for place, label in labels().items() if label == "tumor"} == {(0, 0), (128, 0)}


def test_a_layer_without_a_name_is_never_guessed():
    path = imagescope(("", ('Type="0"', square(0, 0, 64, 64))))
    assert "Layer 1" in bench.tile_slides(path, "out", SMALL, annotations="outlines")[0].error
    bench.tile_slides(path, "out", bench.Tiling(size=64, tumor_groups=("Layer 1",)), annotations="outlines")
    assert [place for place, label in labels().items() if label == "tumor"] == [(0, 0)]
