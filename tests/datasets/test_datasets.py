from pathlib import Path

import pytest

import bench
import toys


@pytest.mark.slow
def test_pcam(real_data):
    bench.add_dataset("pcam", real_data / "pcam")
    summary = bench.describe_dataset("pcam")
    assert summary.classes_by_split == {
        "train": {"normal": 5000, "tumor": 5000},
        "test": {"normal": 1500, "tumor": 1447},
    }
    assert summary.groups is None
    assert "not comparable" in summary.caveats[0]


@pytest.mark.slow
def test_kather(real_data):
    bench.add_dataset("kather2016", real_data / "kather2016")
    summary = bench.describe_dataset("kather2016")
    assert (summary.tiles, summary.groups) == (5000, 10)
    assert list(summary.classes_by_split["test"].values()) == [222, 126, 193, 104, 111, 153, 139, 35]
    assert "not comparable" in summary.caveats[0]


def test_a_kather_tile_without_its_slide_is_refused():
    Path("tiles/01_TUMOR").mkdir(parents=True)
    toys.picture(0).save("tiles/01_TUMOR/renamed.png")
    with pytest.raises(bench.BenchError, match=r"renamed\.png lacks CRC-Prim-HE-NN"):
        bench.add_dataset("kather2016", "tiles")


@pytest.mark.slow
def test_shape_tells_the_generated_classes_apart_and_colour_does_not():
    results = bench.run("vit-random", "transfer", settings={"repeats": 2}, out=None)
    auc = {(record.method, record.target): record.metrics["auc"].mean for record in results}
    for target in ("synthetic-node", "synthetic-colon"):
        assert auc["colour-histogram", target] == pytest.approx(0.5, abs=0.1)
        assert auc["resnet-random", target] > 0.65
