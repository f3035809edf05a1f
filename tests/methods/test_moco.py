import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightly.loss import NTXentLoss
from lightly.models import batchnorm
from torch.testing import assert_close

import toys
from bench.methods.moco import Queue, SplitBatchNorm, info_nce

QUERIES, KEYS = torch.tensor([[1.0, 0], [0, 1]]), torch.tensor([[0.6, 0.8], [-0.6, 0.8]])
QUEUE = torch.tensor([[0, 1], [-1, 0], [0.8, -0.6], [0.8, 0.6]])


@pytest.mark.parametrize(("name", "expected"), [("moco-v1", 3.247354), ("moco-v2", 1.641026)])
def test_loss_oracle(name, expected):
    temperature = toys.build(name).config.temperature
    assert info_nce(QUERIES, KEYS, QUEUE, temperature).item() == pytest.approx(expected, abs=1e-5)


def test_queue_oracle():
    queue = Queue(4, 2)
    queue.push(KEYS)
    assert queue.pointer == 2
    assert torch.equal(queue.keys[:2], KEYS)


def test_the_step_agrees_with_lightly():
    moco, batch = toys.build("moco-v2", batch_norm_groups=1), toys.batch()
    views = moco.views(batch)
    theirs = NTXentLoss(0.2, memory_bank_size=tuple(moco.queue.keys.shape))
    theirs.memory_bank.bank.copy_(moco.queue.keys)
    expected = theirs(moco.query(views[0]), moco.key(views[1][views[2].argsort()]))
    assert_close(moco.losses(views, batch)["contrast"], expected, atol=1e-4, rtol=1e-4)


@given(st.integers(1, 12), st.lists(st.integers(1, 20), min_size=1, max_size=6))
def test_the_queue_holds_the_latest_keys_at_any_length(length, batches):
    queue, keys = Queue(length, 1), torch.arange(2.0, 2 + sum(batches))[:, None]
    for part in keys.split(batches):
        queue.push(part)
    assert sorted(key for key in queue.keys[:, 0].tolist() if key > 1) == keys[-length:, 0].tolist()


def test_split_batch_norm_agrees_with_lightly():
    ours, theirs, images = (
        SplitBatchNorm(3, groups=4),
        batchnorm.SplitBatchNorm(3, 4),
        torch.randn(8, 3, 5, 5) + 2,
    )
    interleaved = torch.arange(8).view(4, 2).T.flatten()  # lightly puts sample n into group n mod 4
    assert_close(ours(images)[interleaved], theirs(images[interleaved]))
    assert_close(ours.eval()(images), theirs.eval()(images))


@pytest.mark.parametrize("count", [2, 3, 7, 37])
def test_split_batch_norm_takes_any_batch(count):
    images = torch.randn(count, 3, 1, 1)
    assert_close(SplitBatchNorm(3, groups=8)(images).mean(dim=0), torch.zeros(3, 1, 1), atol=1e-4, rtol=0)


def test_keys_are_shuffled_across_groups_and_put_back():
    moco, batch = toys.build("moco-v1", batch_norm_groups=2), toys.batch(16)
    views = moco.views(batch)
    for training in (True, False):
        moco.train(training).losses(views, batch)
        in_order = torch.nn.functional.normalize(moco.key(views[1][views[2].argsort()]), dim=1)
        assert torch.allclose(moco.keys, in_order, atol=1e-5) != training


def test_the_key_encoder_follows_the_query_encoder():
    moco = toys.build("moco-v1", facts={"steps": 10**6})
    moco(toys.batch())
    before = moco.key[1].bias.clone()
    moco.query[1].bias.data += 1
    moco.after_step(0.5)
    assert_close(moco.key[1].bias, before + 0.001)


def test_a_short_run_scales_the_recipe_and_says_so():
    short = toys.build("moco-v2", facts={"tiles": 1000, "steps": 2000})
    assert (len(short.queue.keys), short.momentum) == (500, 0.99)
    assert ["500 keys" in short.notes()[0], "0.99 " in short.notes()[1]] == [True, True]
    paper = toys.build("moco-v2", facts={"tiles": 270_000, "steps": 168_720})
    assert (len(paper.queue.keys), paper.momentum, paper.notes()) == (65_536, 0.999, [])


def test_schedules():
    first, second = toys.build("moco-v1"), toys.build("moco-v2")
    assert [first.schedule(at) for at in (0.59, 0.61, 0.81)] == pytest.approx([1, 0.1, 0.01])
    assert [second.schedule(at) for at in (0, 0.5, 1)] == pytest.approx([1, 0.5, 0])
