from pathlib import Path

import pytest

import bench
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
