from collections import Counter

import numpy as np
import pydantic
import pytest
import torch

import bench
import toys
from bench.engine.method_spec import specify
from bench.registry import METHODS
from bench.suites.overrides import changed
from bench.suites.suite import load_suite
from bench.transforms.colour import HED, hed_jitter, random_hed_jitter
from bench.transforms.geometry import random_symmetry

SMALL = load_suite("small")[1]
PIXEL = torch.tensor([0.6, 0.4, 0.7]).view(1, 3, 1, 1)


@pytest.mark.parametrize(
    ("factor", "offset", "wanted"),
    [(1, 0, (0.6, 0.4, 0.7)), (1.05, 0, (0.5868, 0.3905, 0.6931)), (1, 0.05, (0.5808, 0.3862, 0.6899))],
)
def test_hed_jitter_of_haematoxylin_gives_the_worked_example(factor, offset, wanted):
    jittered = hed_jitter(PIXEL, torch.tensor([[factor, 1.0, 1.0]]), torch.tensor([[offset, 0.0, 0.0]]))
    assert jittered.flatten().tolist() == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(("scale", "shift"), [(0.2, 0), (0, 0.05)])
def test_each_tile_draws_each_stain_within_the_range(scale, shift):
    densities = -random_hed_jitter(PIXEL.expand(2000, 3, 1, 1), scale, shift).flatten(1).log().numpy()
    amounts, own = densities @ np.linalg.inv(HED), np.array([0.6842, 0.3536, 0.1530])
    assert amounts.max(axis=0) == pytest.approx(own * (1 + scale) + shift, abs=2e-3)
    assert amounts.min(axis=0) == pytest.approx(own * (1 - scale) - shift, abs=2e-3)
    assert np.abs(np.corrcoef(amounts.T) - np.eye(3)).max() < 0.1


def test_the_eight_symmetries_are_equally_likely():
    square = np.array([[1, 2], [3, 4]])
    drawn = random_symmetry(torch.from_numpy(square).expand(8000, 1, 2, 2))
    counts = Counter(map(tuple, drawn.flatten(1).tolist()))
    assert set(counts) == {tuple(np.rot90(one, k).ravel()) for one in (square, square.T) for k in range(4)}
    assert 900 < min(counts.values()) <= max(counts.values()) < 1100


@pytest.mark.parametrize("name", toys.TRAINABLE)
def test_every_method_takes_the_suite_s_recipe_and_trains_with_it(name):
    spec = specify(METHODS.get(name), SMALL, {})
    recipe = {key: value for key, value in SMALL.recipe if key in type(spec.config).model_fields}
    assert dict(spec.config).items() >= recipe.items() and recipe.keys().isdisjoint(
        {*spec.variant, *spec.given}
    )
    method = toys.build(name, **dict(spec.config) | ({"view_size": 24} if "view_size" in recipe else {}))
    for stage in method.stages:
        method.start_stage(stage)
        optimiser = method.optimiser()
        assert type(optimiser) is torch.optim.AdamW
        assert optimiser.param_groups[0]["lr"] == pytest.approx(SMALL.recipe.learning_rate * 8 / 256)
        assert [method.schedule(at) for at in (0, SMALL.recipe.warmup, 1)] == pytest.approx([0, 1, 0])
        assert method.views(toys.batch())[0].shape[-1] == (24 if "view_size" in recipe else 32)
        assert sum(method(toys.batch()).values()).isfinite()


@pytest.mark.parametrize("name", toys.TRAINABLE)
@pytest.mark.parametrize("setting", [{"symmetries": True}, {"hed_scale": 0.3}])
def test_each_setting_changes_each_method_s_views(name, setting):
    plain, changed = (toys.build(name, **one).views(toys.batch())[0] for one in ({}, setting))
    assert not torch.equal(plain, changed)


def test_a_method_s_own_optimiser_keeps_its_own_rate_and_labels_the_row():
    spec = specify(METHODS.get("moco-v2"), SMALL, {"optimiser": "Own"})
    assert (spec.config.learning_rate, spec.config.symmetries, spec.variant) == (
        0.03,
        True,
        {"optimiser": "own"},
    )


def test_a_user_s_method_keeps_the_defaults_that_it_states():
    class Mine(METHODS.get("simclr")):
        class Config(METHODS.get("simclr").Config):
            hed_scale: float = 0.01

    config = specify(bench.register("mine")(Mine), SMALL, {}).config
    assert (config.hed_scale, config.symmetries) == (0.01, True)
    Mine.Config = pydantic.create_model("Config", __base__=Mine.Config, learning_rate=(float, 0.3))
    assert specify(Mine, SMALL, {}).config.optimiser == "own"  # 0.3 was meant for LARS
    assert specify(toys.Linear, SMALL, {}).config == toys.Linear.Config()


def test_what_a_suite_s_recipe_leaves_out_keeps_the_method_s_default():
    class Mine(bench.Method):
        name = "mine"

        class Config(bench.Recipe):
            symmetries: bool = True
            weight_decay: float = 0.3

    recipe = {"recipe.optimiser": "adamw", "recipe.learning_rate": 0.5}
    config = specify(Mine, changed(load_suite("paper")[1], recipe), {}).config
    assert (config.learning_rate, config.symmetries, config.weight_decay) == (0.5, True, 0.3)
