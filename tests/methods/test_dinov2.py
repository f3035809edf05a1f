import math

import pytest
import torch
from lightly.loss import DINOLoss, IBOTPatchLoss, KoLeoLoss
from scipy import ndimage
from torch.testing import assert_close

import toys
from bench.methods.dinov2 import DINOv2, Targets, draw_mask, patch_error

LN3, ONE = math.log(3), torch.tensor(1.0)


def test_the_patch_loss_of_two_crops_with_two_masked_patches():
    teacher, student = (
        torch.tensor([[[LN3, 0], [LN3, 0], [5, 0]]]),
        torch.tensor([[[0, 0], [LN3, 0], [0, 9]]]),
    )
    targets = Targets(DINOv2.Config(prototypes=2))(teacher, ONE)
    assert patch_error(targets, student, torch.tensor([[0.5, 0.5, 0]])) == pytest.approx(0.3139, abs=5e-5)


def test_sinkhorn_evens_out_the_prototypes():
    targets = Targets(DINOv2.Config(prototypes=2, centring="sinkhorn"))
    found = targets(torch.tensor([[2 * LN3, 0], [0, 0]]), 2 * ONE).exp()
    assert_close(found, torch.tensor([[0.6338, 0.3662], [0.3659, 0.6341]]), atol=5e-5, rtol=0)


def test_the_three_losses_are_lightlys_on_a_student_that_cannot_see_the_masked_patches():
    model, batch = toys.build("dinov2", prototypes=32, local_crops=2).eval(), toys.batch()
    for weight in model.student.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.mask_token.data.normal_()
    by_class, by_patch = DINOLoss(32), IBOTPatchLoss(32)
    by_class.center[:] = model.class_targets.centre.normal_(std=0.1)
    by_patch.center.center[:] = model.patch_targets.centre.normal_(std=0.1)
    *crops, places, weights = views = model.views(batch)
    large, mask = torch.cat(crops[:2]), torch.zeros(16, 4, 4, dtype=torch.bool)
    for tile in range(8):
        mask[tile].view(-1)[places[tile][weights[tile] > 0]] = True
    found = model.losses(views, batch)

    (student, head), (teacher, its_head) = model.student, model.teacher
    local = [head(student(crop)) for crop in crops[2:]]
    student.patch_embed.register_forward_hook(lambda *call: model.mask_token.where(mask[..., None], call[2]))
    said, wanted = student.forward_features(large), teacher.forward_features(large)
    assert_close(
        found["distillation"], by_class(its_head(wanted[:, 0]).chunk(2), [*head(said[:, 0]).chunk(2), *local])
    )
    picked = its_head(wanted[:, 1:][mask.flatten(1)]), head(said[:, 1:][mask.flatten(1)])
    assert_close(found["patches"], by_patch(*picked, mask))
    assert_close(found["koleo"], 0.1 * (KoLeoLoss()(said[:8, 0]) + KoLeoLoss()(said[8:, 0])))
    model.after_step(0.15)
    assert_close(model.class_targets.centre, by_class.center.flatten())
    assert model.temperature == pytest.approx(0.055)


def test_koleo_of_four_points_on_a_circle():
    points = torch.tensor([[1.0, 0], [0, 1], [-1, 0], [0, -1]])
    assert toys.build("dinov2", prototypes=2).koleo(points) == pytest.approx(-0.3466, abs=5e-5)


def test_masks_cover_a_tenth_to_a_half_in_even_strata_and_in_blocks():
    places, weights = draw_mask(64, 16, torch.device("cpu"))
    masks = torch.zeros(64, 256).scatter(1, places, (weights > 0).float())
    assert_close(masks.mean(dim=1).sort().values, torch.linspace(0.1, 0.5, 64), atol=0.011, rtol=0)
    assert max(ndimage.label(mask.view(16, 16))[1] for mask in masks) <= 6  # single patches give over 20
    assert masks.mean(dim=0).min() > 0


@pytest.mark.parametrize(("tiles", "grid"), [(1, 8), (4, 6), (4, 4), (4, 1)])
def test_one_tile_or_a_small_grid_is_masked_too(tiles, grid):
    assert_close(draw_mask(tiles, grid, torch.device("cpu"))[1].sum(dim=1), torch.ones(tiles))


def test_the_papers_rate_goes_by_the_root_of_the_batch_and_decays_by_layer():
    model = toys.build("dinov2", facts={"batch_size": 64}, prototypes=2)
    rates = {weight: group["lr"] for group in model.optimiser().param_groups for weight in group["params"]}
    vit, head = model.student
    weights = head.layers[0].weight, vit.blocks[0].mlp.fc1.weight, vit.cls_token, vit.patch_embed.proj.weight
    assert [rates[weight] for weight in weights] == pytest.approx([1e-3, 9e-4, 8.1e-4, 0.2 * 8.1e-4])
