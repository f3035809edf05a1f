"""The benchmarks on a GPU, at the paper's sizes."""

import gc
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import baselines
import materials
import ours
import toys
from bench.suites.suite import load_suite
from bench.training.fabric import fabric_for
from bench.training.footprint import USABLE, fitting
from bench.training.hardware import Hardware, fastest_precision
from bench.training.recompute import recomputing
from bench.training.step import TrainStep

pytestmark = pytest.mark.cuda
BANK, STEPS = 270_000, 20
PAPER = load_suite("paper")[1]


def test_contrast(compare):
    theirs, own = compare((baselines.contrast, "cuda"), {"Contrast term": (ours.contrast, "cuda")}, "5x", 21)
    assert own[0] == pytest.approx(theirs[0], rel=1e-5)
    np.testing.assert_allclose(own[1], theirs[1], atol=1e-6)


def test_steps(compare, report, benchmark, tmp_path):
    store, precision = materials.store(tmp_path / "store", 2048, 224), fastest_precision("cuda")

    def steps(name, compile):
        return ours.steps, name, "paper", store, Hardware("cuda", precision, compile=compile), BANK, STEPS

    candidates = {
        f"{STEPS} steps on `paper`: GCMAE's (left) over MAE's": steps("mae", "off"),
        "... GCMAE's, eager (left) over compiled": steps("gcmae", "on"),
    }
    eager, mae, compiled = compare(steps("gcmae", "off"), candidates, "", rounds=5)
    rates = [f"{128 * STEPS / np.median(timings):,.0f}" for timings in benchmark.extra_info["seconds"][::2]]
    report("... their tiles in a second", *rates, "", "3,000 on an H100")
    assert [*mae, *compiled] == pytest.approx([*eager, *eager], abs=0.1)


@pytest.mark.parametrize(("name", "goal"), [("resnet50", "2x"), ("vit_base_patch16_224", "1.5x")])
def test_features(compare, tmp_path, name, goal):
    store = materials.store(tmp_path / "store", 2048, 224)
    precisions = ["fp32", "bf16"] if fastest_precision("cuda") == "bf16" else ["fp32"]
    candidates = {f"Features of `{name}` in {p}": (ours.features, name, store, "cuda", p) for p in precisions}
    baseline = baselines.features, name, store, "cuda", 128
    theirs, *own = compare(baseline, candidates, goal)
    assert torch.cosine_similarity(torch.tensor(np.stack(own)), torch.tensor(theirs), dim=-1).min() >= 0.999


@pytest.mark.parametrize("name", [name for name in PAPER.default_methods if name in toys.TRAINABLE])
def test_memory(report, name):
    """Of a step that is taken as on a card of 24 GB. What the estimate misses must fit in its reserve."""
    hardware, peak = Hardware("cuda", fastest_precision("cuda")), 0
    method = toys.build(name, "paper", facts={"tiles": BANK, "batch_size": PAPER.batch_size})
    estimate = fitting(method, hardware, PAPER.tile_size, 22 * 2**30)
    gc.collect()
    others = torch.cuda.memory_allocated()
    batch = toys.batch(PAPER.batch_size, PAPER.tile_size)
    batch = batch._make(part.cuda() for part in batch)
    with recomputing(method.cuda()) if estimate.recomputes else nullcontext():
        for stage in method.stages:
            method.start_stage(stage)
            take_step = TrainStep(method, fabric_for(hardware), hardware)
            for _ in range(2):  # the first makes the optimiser's state
                torch.cuda.reset_peak_memory_stats()
                take_step(batch, 0.5)
                peak = max(peak, torch.cuda.max_memory_allocated() - others)
    sizes = (f"{size / 2**30:.1f} GiB" for size in (estimate.memory, peak))
    report(
        f"Memory of `{name}`: estimated (left) over measured", *sizes, f"{estimate.memory / peak:.2f}x", ""
    )
    assert estimate.memory >= USABLE * peak
