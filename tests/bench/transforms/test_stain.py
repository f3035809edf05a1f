import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.decomposition import dict_learning, sparse_encode
from torch.nn.functional import normalize
from torch.testing import assert_close

from bench.transforms import stain

REFERENCE = torch.tensor(stain.REFERENCE)[None]


def test_separation_oracle():
    pixel = torch.tensor([120.0, 60, 150]).view(1, 3, 1, 1)
    amounts = stain.concentrations(pixel, REFERENCE).flatten().tolist()
    assert amounts == pytest.approx([1.279685, 0.434301], abs=1e-5)
    assert (255 * stain.stain_images(pixel, REFERENCE)).round().flatten().tolist() == [70, 165]


def test_brightness_agrees_with_numpy():
    tiles = torch.randint(0, 200, (4, 3, 5, 5), dtype=torch.uint8)
    white = np.percentile(tiles.flatten(1), 90, axis=1)[:, None, None, None]
    expected = (tiles.numpy() * 255.0 / white).clip(1, 255).astype(np.uint8)
    assert np.abs(stain.standardise_brightness(tiles).numpy() - expected).mean() < 0.02


def test_the_lasso_agrees_with_scikit_learn():
    density, vectors = torch.rand(1, 3, 200).double() ** 3, normalize(REFERENCE.double(), dim=1)
    theirs = sparse_encode(
        density[0].T.numpy(), vectors[0].T.numpy(), algorithm="lasso_cd", alpha=0.01, positive=True
    )
    assert np.allclose(stain.sparse_amounts(density, vectors)[0].T, theirs, atol=1e-4)


def test_known_stains_are_found():
    true = normalize(torch.tensor([[[0.72, 0.08], [0.65, 0.97], [0.24, 0.2]]]), dim=1)
    amounts = 1.5 * torch.rand(1, 2, 1024) * (torch.rand(1, 2, 1024) < 0.6)
    found = stain.estimate_stains((255 * (-true @ amounts).exp()).round().view(1, 3, 32, 32))
    assert not found.fell_back
    assert_close(found.vectors, true, atol=0.03, rtol=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_stains_of_real_tiles_agree_with_scikit_learn(real_data):
    for file in sorted((real_data / "kather2016" / "01_TUMOR").iterdir())[::250]:
        tile = torch.tensor(np.asarray(Image.open(file).resize((24, 24)))).permute(2, 0, 1)[None]
        levels = stain.standardise_brightness(tile)
        tissue = (
            np.asarray(Image.fromarray(levels[0].permute(1, 2, 0).byte().numpy()).convert("LAB"))[..., 0]
            < 229.5
        )
        density, start = (
            stain.optical_density(levels)[0][:, tissue].T.double().numpy(),
            REFERENCE[0].T.double().numpy(),
        )
        options = {"positive_code": True, "positive_dict": True, "method": "cd", "max_iter": 50, "tol": 0}
        _, theirs, _ = dict_learning(
            density, 2, alpha=0.01, dict_init=start, code_init=density[:, :2] * 0, **options
        )
        assert np.allclose(stain.estimate_stains(levels).vectors[0].T, theirs, atol=0.02)


@pytest.mark.parametrize("colour", [(255, 255, 255), (0, 0, 0), (200, 100, 180)])
def test_a_flat_tile_gets_the_fallback(colour):
    levels = stain.standardise_brightness(torch.tensor(colour).byte().view(1, 3, 1, 1).expand(1, 3, 8, 8))
    found = stain.estimate_stains(levels)
    assert found.fell_back
    assert_close(found.vectors, REFERENCE, atol=1e-3, rtol=0)
    assert stain.stain_images(levels, found.vectors).isfinite().all()
