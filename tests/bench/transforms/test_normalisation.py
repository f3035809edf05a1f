import numpy as np
import pytest
import torch
from PIL import Image
from skimage.color import lab2rgb, rgb2lab

import bench
import toys
from bench.registry import DATASETS
from bench.transforms.normalisation import NORMALISERS, REFERENCE_LAB, macenko, reinhard


def batch(pictures):
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2)


def generated(count=6):
    samples = list(DATASETS.get("synthetic-colon")().samples(None))
    return [np.asarray(sample.image()) for sample in samples[::100][:count]]


@pytest.fixture(params=["generated", "nct-crc-sample", "pcam/test", "kather2016"])
def pictures(request):
    if request.param == "generated":
        return generated()
    files = sorted((request.getfixturevalue("real_data") / request.param).rglob("*.*g"))
    return [np.asarray(Image.open(file).convert("RGB")) for file in files[:: max(1, len(files) // 60)]]


def test_macenko_is_within_one_level_of_torchstain(pictures):
    result, oracle = (
        macenko(batch(pictures)),
        pytest.importorskip("torchstain").normalizers.MacenkoNormalizer("numpy"),
    )
    assert result.fell_back.float().mean() < 0.2
    for picture, tile, fell_back in zip(pictures, *result, strict=True):
        expected = picture if fell_back else oracle.normalize(picture, stains=False)[0]
        assert np.abs(tile.permute(1, 2, 0).numpy().astype(int) - expected).max() <= 1


def test_reinhard_is_within_one_level_of_scikit_images_lab():
    pictures = generated()
    for picture, tile in zip(pictures, reinhard(batch(pictures)).tiles, strict=True):
        lab = rgb2lab(picture)
        moved = (lab - lab.mean(axis=(0, 1))) / lab.std(axis=(0, 1)) * REFERENCE_LAB[1] + REFERENCE_LAB[0]
        assert np.abs(tile.permute(1, 2, 0).numpy() - 255 * lab2rgb(moved)).max() <= 1


@pytest.mark.parametrize("name", NORMALISERS)
def test_white_black_and_flat_tiles_are_left_and_do_not_touch_their_neighbours(name):
    [tissue] = generated(1)
    glass = np.random.default_rng(0).integers(235, 245, tissue.shape, dtype=np.uint8)
    odd = [glass, *(np.full_like(tissue, colour) for colour in [(255,) * 3, (0,) * 3, (200, 90, 160)])]
    result = NORMALISERS[name](batch([tissue, *odd]))
    assert result.fell_back.tolist() == [False, True, True, True, True]
    assert torch.equal(result.tiles[1:], batch(odd))
    assert (result.tiles[:1].int() - NORMALISERS[name](batch([tissue])).tiles).abs().max() <= 1


@pytest.mark.cuda
@pytest.mark.parametrize("name", NORMALISERS)
def test_a_gpu_gives_the_cpus_tiles(name):
    tiles = batch(generated())
    assert (
        NORMALISERS[name](tiles.cuda()).tiles.cpu().int() - NORMALISERS[name](tiles).tiles
    ).abs().max() <= 1


def test_a_suite_can_normalise_its_tiles():
    white = bench.Sample("white", lambda: Image.new("RGB", (32, 32), "white"), "red", "slide5", "train")
    dataset, (spy, seen) = toys.dataset("toy", [*toys.samples(), white]), toys.spy()
    plain = toys.run(spy, dataset, dataset)[0]
    seen.clear()
    stained = toys.run(spy, dataset, dataset, settings={"stain": "reinhard"})[0]
    assert "toy: stain-normalised (reinhard), but for 1 tile too empty or flat for it." in stained.notes
    assert plain.conditions != stained.conditions
    assert plain.metrics != stained.metrics
    lightness = [rgb2lab(tile.permute(1, 2, 0).numpy())[..., 0].mean() for tile in seen[0].tiles]
    assert np.median(lightness) == pytest.approx(REFERENCE_LAB[0][0], abs=0.5)
