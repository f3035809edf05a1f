import pytest
import torch
from torch.testing import assert_close

import toys
from bench.methods.gcmae import BinaryNCE, InfoNCE, MemoryBank, query

INDICES, COMPARED = torch.tensor([0, 1]), torch.tensor([[0, 2, 3], [1, 0, 3]])


@pytest.fixture
def bank():
    bank = MemoryBank(tiles=4, width=2, momentum=0.5)
    bank.rows.copy_(torch.tensor([[1, 0], [0, 1], [-1, 0], [0.6, -0.8]]))
    return bank


@pytest.fixture
def queries():
    return torch.tensor([[0.6, 0.8], [-0.8, 0.6]], requires_grad=True)


def close(actual, expected):
    assert_close(actual, torch.tensor(expected), atol=1e-5, rtol=1e-5)


def test_query_oracle():
    close(query(torch.tensor([[[3.0, 0], [0, 2], [0, 2]]])), [[0.6, 0.8]])


def test_scores_gradient_and_bank_oracle(bank, queries):
    scores = bank(queries, COMPARED)
    close(scores, [[0.6, -0.6, -0.28], [0.6, -0.8, -0.96]])
    BinaryNCE(4)(scores / 0.5).backward()
    close(queries.grad, [[-0.436814, -0.143179], [0.103327, -0.483492]])
    bank.update(INDICES, queries.detach())
    close(bank.rows, [[0.894427, 0.447214], [-0.447214, 0.894427], [-1, 0], [0.6, -0.8]])


@pytest.mark.parametrize(
    ("temperature", "z", "first", "again"),
    [(0.5, 5.24076, 0.799127, 0.615969), (0.07, 7038.2328, 0.510829, 0.00989)],
)
def test_binary_nce_oracle(bank, queries, temperature, z, first, again):
    loss = BinaryNCE(4)
    close(loss(bank(queries, COMPARED) / temperature), first)
    bank.update(INDICES, queries.detach())
    close(loss(bank(queries, COMPARED) / temperature), again)
    close(loss.log_z.exp(), z)


def test_info_nce_oracle(bank, queries):
    close(InfoNCE()(bank(queries, COMPARED) / 0.5), 0.166559)


@pytest.mark.parametrize(
    ("name", "learned", "loss"), [("gcmae", True, InfoNCE), ("gcmae-released", False, BinaryNCE)]
)
def test_the_two_readings(name, learned, loss):
    model = toys.build(name)
    assert (model.vit.pos_embed.requires_grad, type(model.contrast)) == (learned, loss)
    settings = {"temperature": 0.07, "momentum": 0.5, "negatives": 8192, "mask_ratio": 0.5}
    settings |= {"reconstruction_weight": 1, "contrast_weight": 0.1}
    assert settings.items() <= model.config.model_dump().items()


def test_it_differs_from_mae_by_the_contrast_term_alone():
    losses = {}
    for name in ("mae", "gcmae"):
        model = toys.build(name)
        torch.manual_seed(5)
        losses[name] = model(toys.batch())
    assert losses["gcmae"]["reconstruction"] == losses["mae"]["reconstruction"]
    assert losses["gcmae"].keys() - losses["mae"].keys() == {"contrast"}


def test_only_the_batch_rows_change_and_only_after_the_step():
    model, batch = toys.build("gcmae"), toys.batch()._replace(indices=torch.arange(8) * 3)
    before = model.bank.rows.clone()
    sum(model(batch).values()).backward()
    assert torch.equal(model.bank.rows, before)
    model.after_step(0.5)
    assert torch.equal((model.bank.rows != before).any(dim=1).nonzero()[:, 0], batch.indices)


def test_the_two_terms_have_the_papers_weights():
    def losses(**settings):
        return {name: loss.item() for name, loss in toys.build("gcmae", **settings)(toys.batch()).items()}

    plain = losses(contrast_weight=1)
    assert losses() == pytest.approx(plain | {"contrast": 0.1 * plain["contrast"]})
    assert losses(reconstruction_weight=3)["reconstruction"] == pytest.approx(3 * plain["reconstruction"])


def test_the_contrast_is_the_cross_entropy_of_a_tile_s_own_row_among_its_negatives():
    model, batch = toys.build("gcmae", negatives=50), toys.batch()._replace(indices=torch.arange(8) * 3)
    *masked, compared = views = model.views(batch)
    assert torch.equal(compared[:, 0], batch.indices)
    assert (compared.shape, len(compared[:, 1:].unique(dim=0))) == ((8, 51), 8)
    scores = torch.einsum("bkd,bd->bk", model.bank.rows[compared], query(model.autoencode(*masked)[0]))
    expected = torch.nn.functional.cross_entropy(scores / 0.07, torch.zeros(8, dtype=torch.long))
    assert_close(model.losses(views, batch)["contrast"], 0.1 * expected)
