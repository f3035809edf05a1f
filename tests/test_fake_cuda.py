"""The CUDA path without a GPU. It leaves out Fabric, the scaler, the loader's copies, NCCL and compiling."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import bench
import toys
from bench.evaluation.finetune import FineTuning
from bench.evaluation.recipes import FineTuneRecipe
from bench.readout import read_out
from bench.registry import EVALUATORS, PROTOCOLS
from bench.suites.suite import load_suite
from bench.tiles.splits import Split
from bench.training.fake import fake_copy, fake_like, fake_tensors
from bench.training.footprint import fitting
from bench.training.hardware import Hardware
from bench.transforms.normalisation import NORMALISERS
from bench.transforms.perturbation import Chance
from fake_cuda import Strict, needs_cuda_build, simulated_gpu, step

pytestmark = needs_cuda_build
LEVELS = PROTOCOLS.get("noise").levels | PROTOCOLS.get("corruption").levels
SMALL, PAPER = load_suite("small")[1], load_suite("paper")[1]


def take_steps(method):
    real = toys.batch()
    for stage in method.stages:
        with fake_tensors():
            copy = fake_copy(method, "cuda")
            copy.start_stage(stage)
            assert step(copy, bench.Batch._make(fake_like(part, "cuda") for part in real)).is_cuda


@pytest.mark.parametrize("name", toys.TRAINABLE)
def test_each_method_takes_a_step_without_waiting_for_the_gpu(name):
    take_steps(toys.build(name))


@pytest.mark.parametrize("name", ["gcmae", "simclr"])
def test_the_views_of_small_stay_on_the_gpu(name):
    take_steps(toys.build(name, **SMALL.recipe.model_dump(exclude={"view_size"})))


@pytest.mark.parametrize("recipe", [FineTuneRecipe(), SMALL.finetune], ids=["paper", "small"])
def test_fine_tuning_takes_a_step(recipe):
    start = toys.build("mae")
    take_steps(FineTuning(recipe.model_copy(update={"epochs": 1}), start.setup, start.encoder(), lambda _: 0))


@pytest.mark.parametrize(
    "fault",
    [
        lambda images: images.flatten(2) @ torch.ones(32 * 32, 2),
        lambda images: images.gather(1, torch.zeros(8, 1, 32, 32, dtype=torch.long)),
        lambda images: F.conv2d(images, torch.ones(1, 3, 3, 3)),
    ],
    ids=["product", "gather", "convolution"],
)
def test_a_tensor_that_is_left_on_the_cpu_is_caught(fault):
    def losses(self, views, batch):
        return {"error": self.network(views[0]).mean() + fault(views[0]).mean()}

    method = toys.spy(losses=losses)[0](toys.Linear.Config(), bench.Setup(tile_size=32))
    assert method(toys.batch())["error"].isfinite()
    with pytest.raises(RuntimeError, match="device"):
        take_steps(method)


@pytest.mark.parametrize("name", toys.LOCAL)
def test_each_encoder_gives_its_features_on_the_gpu(name):
    method, tiles = toys.build(name), toys.batch().tiles
    encoder = read_out(method.encoder(), method.setup).eval()
    expected = encoder(tiles)
    with torch.no_grad(), fake_tensors(), Strict():
        found = fake_copy(encoder, "cuda")(fake_like(tiles, "cuda"))
    assert (found.shape, found.is_cuda) == (expected.shape, True)


@pytest.mark.parametrize(
    "name", [name for name, kind in EVALUATORS.installed.items() if kind.needs == "features"]
)
def test_each_evaluator_of_features_gives_the_same_probabilities(name):
    labels = np.arange(120) % 3
    features = torch.randn(120, 6) + torch.eye(3, 6)[labels]
    inner = Split(np.arange(60), np.arange(60, 90), np.arange(0))
    split, kind = (
        Split(inner.train, inner.validation, np.arange(90, 120), inner=(inner,)),
        EVALUATORS.get(name),
    )

    def probabilities(device):
        [(_, config), *_] = kind(kind.Config()).variants()
        found = kind(config).classify(bench.FeatureTask(features.to(device), labels, 3, split, 0))
        return torch.as_tensor(found.probabilities).cpu()

    with simulated_gpu():
        on_gpu = probabilities("cuda")
    assert_close(on_gpu, probabilities("cpu"), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", [*LEVELS, *NORMALISERS])
def test_each_perturbation_and_normaliser_gives_the_same_pixels(kind):
    real = toys.batch().tiles

    def changed(device):
        if kind in NORMALISERS:
            return NORMALISERS[kind](real.to(device)).tiles
        perturbation = LEVELS[kind][0](amount=LEVELS[kind][2][1])
        return perturbation(real.to(device), Chance.of(0, "abcdefgh", torch.device(device)))

    with simulated_gpu():
        on_gpu = changed("cuda")
        assert on_gpu.is_cuda
        on_gpu = on_gpu.cpu()
    assert (on_gpu.int() - changed("cpu")).abs().max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PAPER.default_methods if name in toys.TRAINABLE])
def test_each_method_of_the_paper_is_estimated_to_fit_a_card_of_24_gb(name):
    method = toys.build(name, "paper", facts={"tiles": 216_000, "batch_size": PAPER.batch_size})
    found = fitting(method, Hardware("cuda", "bf16"), PAPER.tile_size, 22 * 2**30)
    print(f"{name}: an estimated {found.memory / 2**30:.1f} GiB, {found}")
    assert 2**30 < found.memory < 20 * 2**30
