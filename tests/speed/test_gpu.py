"""The benchmarks on a GPU, at the paper's sizes."""

import numpy as np
import pytest
import torch

import baselines
import materials
import ours
from bench.training.hardware import Hardware, fastest_precision

pytestmark = pytest.mark.cuda
BANK, STEPS = 270_000, 20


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
