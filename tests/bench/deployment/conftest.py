from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

import bench
import scans
import toys


@pytest.fixture
def export():
    def call(method, out="model", **options):
        options = {"suite": toys.SUITE, "source": toys.TOY, "device": "cpu", "precision": "fp32"} | options
        return bench.export_model(method, out, **options)

    return call


@pytest.fixture
def tested():
    """The toy dataset's test tiles, in class folders."""
    for sample in toys.samples()[:24]:
        Path("tiles", sample.label).mkdir(parents=True, exist_ok=True)
        sample.image().save(f"tiles/{sample.label}/{sample.origin.replace('/', '-')}.png")
    return Path("tiles")


@pytest.fixture
def slide():
    return scans.slide(
        "slide.tif",
        scans.paint(2100, 700, (64, 64, 448, 320, scans.PINK), (512, 320, 704, 576, scans.PURPLE)),
    )


@pytest.fixture
def model(export):
    """Tells pink from purple, on tiles of 32 px at 1 um/px."""

    def tile(colour, seed):
        return lambda: Image.fromarray(scans.paint(32, 32, (0, 0, 32, 32, colour), seed=seed))

    listed = [
        replace(sample, label=["=pink", "purple"][n % 2], image=tile([scans.PINK, scans.PURPLE][n % 2], n))
        for n, sample in enumerate(toys.samples())
    ]
    target = toys.dataset("colours", listed, classes=("=pink", "purple"), microns_per_pixel=1.0)
    return export("vit-random", target=target, settings={"probe.cs": "100"})
