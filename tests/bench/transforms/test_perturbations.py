import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage, stats
from torch.testing import assert_close

import toys
from bench.registry import PROTOCOLS
from bench.transforms import corruptions, noise
from bench.transforms.perturbation import Chance
from bench.transforms.preprocess import resize
from bench.transforms.stain import REFERENCE

LEVELS = PROTOCOLS.get("noise").levels | PROTOCOLS.get("corruption").levels


def chance(names, seed=0, device="cpu"):
    return Chance.of(seed, map(str, names), torch.device(device))


def flat(level, count=16, side=64):
    return torch.full((count, 3, side, side), level, dtype=torch.uint8)


def distribution(kind, amount, x):
    """The mean and variance of a noisy value x."""
    match kind:
        case "gaussian":
            return stats.norm(x, amount).stats()
        case "poisson":
            return np.array(stats.poisson(x * amount).stats()) / [amount, amount**2]
        case "salt-and-pepper":
            return stats.rv_discrete(values=([0, x, 1], [amount / 2, 1 - amount, amount / 2])).stats()
        case "speckle":
            return stats.norm(x, x * amount).stats()
        case "uniform":
            return stats.uniform(x - amount, 2 * amount).stats()


@pytest.mark.parametrize("kind", PROTOCOLS.get("noise").levels)
@pytest.mark.parametrize("level", [60, 200])
def test_each_noise_has_its_distribution_s_mean_and_variance(kind, level):
    perturbation, _, amounts = LEVELS[kind]
    for amount in amounts:
        values = perturbation(amount=amount).change(flat(level, 64) / 255, chance(range(64))).double()
        mean, variance = distribution(kind, amount, level / 255)
        assert values.mean() == pytest.approx(mean, abs=0.001)
        assert values.var() == pytest.approx(variance, rel=0.04 if kind == "salt-and-pepper" else 0.01)


def test_draws_follow_their_distributions_and_are_independent():
    normal = chance(range(8)).normal(20_000).numpy()
    assert stats.kstest(normal.ravel(), "norm").pvalue > 0.001
    pairs = np.corrcoef(np.vstack([normal, np.roll(normal[:1], 1), np.roll(normal[:1], 64)]))
    assert np.abs(pairs - np.eye(10)).max() < 0.03
    counts = (15 * noise.Poisson(amount=15).change(flat(51) / 255, chance(range(16)))).round().long()
    assert_close(
        counts.flatten().bincount()[:8] / counts.numel(),
        torch.tensor(stats.poisson(3).pmf(range(8))).float(),
        atol=0.004,
        rtol=0,
    )
    assert not noise.Poisson(amount=15)(flat(0), chance(range(16))).any()


def test_noise_is_clipped_and_not_wrapped():
    assert noise.Uniform(amount=0.1)(flat(250), chance(range(16))).aminmax() == (225, 255)


@pytest.mark.parametrize("kind", LEVELS)
def test_a_tile_s_pixels_depend_on_the_seed_and_the_tile_alone_and_severities_rise(kind):
    perturbation, _, amounts = LEVELS[kind]
    tiles = resize(toys.batch(12, side=6).tiles, 32)
    changed = [perturbation(amount=amount)(tiles, chance(range(12))) for amount in amounts]
    distances = [(each.float() - tiles).square().mean() for each in changed]
    assert 0 < distances[0] < distances[1] < distances[2]
    worst = perturbation(amount=amounts[2])
    torch.manual_seed(1)
    assert torch.equal(worst(tiles[[7, 2]], chance([7, 2])), changed[2][[7, 2]])
    assert torch.equal(worst(tiles, chance(range(12), seed=1)), changed[2]) == (kind in ("defocus", "jpeg"))


@pytest.mark.cuda
@pytest.mark.parametrize("kind", LEVELS)
def test_a_gpu_gives_the_same_pixels(kind):
    perturbation, tiles = LEVELS[kind][0](amount=LEVELS[kind][2][1]), toys.batch(12).tiles
    ours = perturbation(tiles.cuda(), chance(range(12), device="cuda")).cpu()
    assert (ours.int() - perturbation(tiles, chance(range(12)))).abs().max() <= 1


def test_stain_shift_scales_each_stain_either_way():
    vectors, amounts = torch.tensor(REFERENCE), torch.tensor([0.5, 0.8])
    images = (-vectors @ amounts).exp().view(1, 3, 1, 1).expand(40, -1, -1, -1)
    shifted = corruptions.StainShift(amount=0.2).change(images, chance(range(40)))
    factors = torch.linalg.lstsq(vectors, -shifted.flatten(1).log().T).solution.T / amounts
    assert {tuple(round(factor, 3) for factor in pair) for pair in factors.tolist()} == {
        (a, b) for a in (0.8, 1.2) for b in (0.8, 1.2)
    }


def test_defocus_and_jpeg_agree_with_scipy_and_pillow():
    tiles = toys.batch(2, side=56).tiles
    blurred = ndimage.gaussian_filter(tiles.numpy() / 255, 1.5, mode="reflect", axes=(2, 3))
    np.testing.assert_allclose(corruptions.Defocus(amount=6).change(tiles / 255, None), blurred, atol=2e-4)
    Image.fromarray(tiles[1].permute(1, 2, 0).numpy()).save(file := io.BytesIO(), "JPEG", quality=30)
    assert np.array_equal(corruptions.Jpeg(amount=30)(tiles, None)[1].permute(1, 2, 0), Image.open(file))


def test_scale_and_brightness_go_either_way():
    tiles = flat(0)
    tiles[..., 20:44, 20:44] = 100
    scaled = corruptions.Scale(amount=1.5)(tiles, chance(range(16)))[:, 0] > 50
    assert set(scaled[:, 32].sum(dim=1).tolist()) == {16, 36}
    assert torch.equal(scaled, scaled.flip(1, 2))
    assert set(corruptions.Brightness(amount=0.2)(tiles, chance(range(16)))[:, 0, 32, 32].tolist()) == {
        80,
        120,
    }
