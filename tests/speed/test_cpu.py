"""The benchmarks on a CPU. They fail if the two sides give different results, never for a ratio."""

import sys
from functools import partial

import numpy as np
import pytest
import torch

import baselines
import bench
import materials
import ours
import toys
from bench.training.hardware import Hardware, fastest_precision, flops_per_second
from bench.training.operations import training_flops
from bench.training.pointwise import linear_as_convolution

PRECISIONS = sorted({"fp32", fastest_precision("cpu")})


def test_contrast(compare):
    theirs, own = compare(
        (baselines.contrast, "cpu"), {"Contrast term": (ours.contrast, "cpu")}, "5x", rounds=5
    )
    assert own[0] == pytest.approx(theirs[0], rel=1e-5)
    np.testing.assert_allclose(own[1], theirs[1], atol=1e-6)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_step(compare, tmp_path, precision):
    rest = "small", materials.store(tmp_path / "store", 512, 64), Hardware("cpu", precision), 10_000, 4
    title = f"Four steps on `small` in {precision}: GCMAE's (left) over MAE's"
    gcmae, mae = compare(
        (ours.steps, "gcmae", *rest), {title: (ours.steps, "mae", *rest)}, "at most 1.06x", 41
    )
    assert gcmae == pytest.approx(mae, abs=0.2)


@pytest.mark.parametrize("name", ["mae", "simclr"])
def test_linear_layers(compare, tmp_path, name):
    rest = name, "small", materials.store(tmp_path / "store", 512, 64), Hardware("cpu", "fp32"), 10_000, 4
    title = f"Four steps of `{name}` in fp32, with linear layers as convolutions"
    plain, own = compare((ours.steps, *rest), {title: (ours.steps, *rest, linear_as_convolution)}, "", 11)
    assert own == pytest.approx(plain, rel=0.002)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("name", "goal"), [("mae", "2.3x"), ("simclr", "3.3x"), ("dino", "2.5x")])
def test_epoch(compare, report, benchmark, tmp_path, name, goal, precision):
    """Ours has the machine's fastest precision, and the baseline each."""
    folder, steps = materials.image_folder(tmp_path / "tiles", 1920, side=96), 30
    bench.add_dataset("tiles", folder)
    store, best = materials.store(tmp_path / "store", 1920, 64), fastest_precision("cpu")
    plain, compiled = Hardware("cpu", best), Hardware("cpu", best, compile="on")
    candidates = {
        f"Epoch of `{name}` in {best}, against {precision}": (ours.epoch, name, "tiles", plain),
        "... the first, which fills the store": (ours.epoch, name, "tiles", plain, True),
        "... once compiled": (ours.steps, name, "small", store, compiled, 1920, steps),
    }
    *taken, losses = compare((baselines.epoch, name, folder, precision), candidates, goal)
    assert set(taken) == {steps}
    assert losses == pytest.approx(ours.steps(name, "small", store, plain, 1920, 3)(), rel=0.02)
    flops = training_flops(ours.build(name, "small", batch_size=64, steps=steps), toys.batch(16, 64))
    peak, (_, eager, _, quick) = flops_per_second(plain), benchmark.extra_info["seconds"]
    fractions = (f"{flops / np.median(seconds) / peak:.0%}" for seconds in (eager, quick))
    report(f"... eager (left) and compiled, of a peak of {peak / 1e9:.0f} GFLOP/s", *fractions, "", "")


def test_probe(compare):
    theirs, own = compare(
        (baselines.probe,), {"Probe, three repeats": (ours.probe, "cpu")}, "6x", 1, warm=False
    )
    assert 0.5 < theirs < 0.99
    assert own == pytest.approx(theirs, abs=0.002)


@pytest.mark.parametrize(("name", "count"), [("resnet50", 64), ("vit_base_patch16_224", 32)])
def test_features(compare, tmp_path, name, count):
    store = materials.store(tmp_path / "store", count, 224)
    candidates = {f"Features of `{name}` in {p}": (ours.features, name, store, "cpu", p) for p in PRECISIONS}
    theirs, *own = compare((baselines.features, name, store, "cpu", 64), candidates, "")
    assert torch.cosine_similarity(torch.tensor(np.stack(own)), torch.tensor(theirs), dim=-1).min() >= 0.999
    assert len({features.tobytes() for features in own}) == len(own), "bf16 gave way to fp32"


@pytest.mark.parametrize(("png", "goal"), [({}, "3x"), ({"compress_level": 1}, "")])
def test_tiling(compare, tmp_path, png, goal):
    slide = materials.slide(tmp_path / "slide.tiff")
    candidates = {
        "... against PNG level 1" if png else "Tiling a slide": (ours.tiling, slide, tmp_path / "ours")
    }
    theirs, own = compare((partial(baselines.tiling, **png), slide, tmp_path / "theirs"), candidates, goal)
    assert len(own & theirs) > 0.95 * len(own | theirs) > 1000


@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory from /proc")
@pytest.mark.parametrize("job", ["epoch", "feature pass"])
def test_ten_times_the_tiles(compare, report, tmp_path, job):
    few, many = ((ours.at_scale, job, materials.store(tmp_path / str(n), n, 64)) for n in (10_000, 100_000))
    title = f"GCMAE's {job} on 100,000 tiles (left) over 10,000"
    (seen, more), (_, less) = compare(many, {title: few}, "at most 12x", rounds=1, warm=False)
    report(
        "... its memory", f"{more / 1e6:.0f} MB", f"{less / 1e6:.0f} MB", f"{more / less:.2f}x", "at most 2x"
    )
    assert seen > 99_900
