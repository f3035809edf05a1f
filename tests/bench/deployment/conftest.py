import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

import bench
import scans
import toys


def export_toy(method, out="model", **options):
    options = {"suite": toys.SUITE, "source": toys.TOY, "device": "cpu", "precision": "fp32"} | options
    return bench.export_model(method, out, **options)


@pytest.fixture
def export():
    return export_toy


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
def model(exported_once):
    """Tells pink from purple, on tiles of 32 px at 1 um/px."""
    return shutil.copytree(exported_once, Path("model"))


@pytest.fixture(scope="session")
def exported_once(tmp_path_factory):
    def tile(colour, seed):
        return lambda: Image.fromarray(scans.paint(32, 32, (0, 0, 32, 32, colour), seed=seed))

    listed = [
        replace(sample, label=["=pink", "purple"][n % 2], image=tile([scans.PINK, scans.PURPLE][n % 2], n))
        for n, sample in enumerate(toys.samples())
    ]
    target = toys.dataset("colours", listed, classes=("=pink", "purple"), microns_per_pixel=1.0)
    folder = tmp_path_factory.mktemp("export")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BENCH_HOME", str(folder / "home"))
        patch.chdir(folder)
        return export_toy("vit-random", folder / "model", target=target, settings={"probe.cs": "100"})
