import pytest
import torch
from torch.testing import assert_close

import toys


@pytest.fixture
def dino():
    return toys.build("dino", prototypes=32, local_crops=3)


def test_a_momentum_that_is_barely_lowered_is_noted_with_both_values():
    [note] = toys.build("dino", facts={"steps": 4992}, prototypes=32).notes()
    assert {"0.996", "0.995994"} <= set(note.split())


def test_loss_is_the_mean_cross_entropy_between_different_views(dino):
    batch = toys.batch()
    views = dino.eval().views(batch)
    assert [view.shape[-1] for view in views] == [32, 32, 16, 16, 16]
    dino.loss.center.normal_(std=0.1)
    centre = dino.loss.center[0].clone()
    teacher, student = [dino.teacher(view) for view in views[:2]], [dino.student(view) for view in views]
    terms = [
        torch.nn.functional.cross_entropy(said / 0.1, ((wanted - centre) / 0.04).softmax(dim=1))
        for t, wanted in enumerate(teacher)
        for s, said in enumerate(student)
        if s != t
    ]
    assert_close(dino.losses(views, batch)["distillation"], torch.stack(terms).mean())
    dino.after_step(0.5)
    assert_close(dino.loss.center[0], 0.9 * centre + 0.1 * torch.cat(teacher).mean(dim=0))


def test_gradients_are_clipped_prototypes_wait_and_decay_rises(dino):
    optimiser = dino.optimiser()
    (1e4 * dino(toys.batch())["distillation"]).backward()
    dino.before_step(optimiser, 0.005)
    assert dino.student[1].last_layer.weight_v.grad is None
    assert max(p.grad.norm() for p in dino.parameters() if p.grad is not None) == pytest.approx(3, rel=1e-4)
    dino.before_step(optimiser, 0.5)
    assert sorted(group["weight_decay"] for group in optimiser.param_groups) == pytest.approx([0, 0.22])
