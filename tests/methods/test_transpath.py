import pytest
import torch
from timm.models import ResNet
from torch.testing import assert_close

import toys
from bench.methods.byol_parts import crossed_distance
from bench.methods.transpath_network import Attention, TokenExcitation


def test_loss_oracle():
    predictions = torch.tensor([[[3.0, 4], [1, 0]], [[0, 2], [1, 1]]], requires_grad=True)
    targets = torch.tensor([[[4.0, 3], [1, 0]], [[1, 0], [0, 5]]], requires_grad=True)
    loss = crossed_distance(predictions.unbind(), targets.unbind())
    assert loss.item() == pytest.approx(2.092893, abs=1e-5)
    loss.backward()
    assert targets.grad is None


def test_excitation_oracle():
    excitation = TokenExcitation(2, 1)
    excitation.load_state_dict(
        {"fc.0.weight": torch.tensor([[0.5, 0.25]]), "fc.2.weight": torch.tensor([[1.0], [-1]])}
    )
    expected = torch.tensor([[[0.880797, 0.238406], [2.642391, 0.715218]]])
    assert_close(excitation(torch.tensor([[[1.0, 2], [3, 6]]])), expected)


def test_attention_agrees_with_torch():
    ours, tokens = Attention(toys.build("transpath").setup.vit), torch.randn(2, 5, 16)
    theirs, parts = torch.nn.MultiheadAttention(16, 2, batch_first=True), (ours.query, ours.key, ours.value)
    theirs.in_proj_weight.data = torch.cat([part.weight for part in parts])
    theirs.in_proj_bias.data = torch.cat([part.bias for part in parts])
    theirs.out_proj.load_state_dict(ours.out.state_dict())
    assert_close(ours(tokens), ours.ta_layer(theirs(tokens, tokens, tokens)[0]))


def test_the_record_names_the_backbone():
    for backbone, settings in [("hybrid", {}), ("resnet", {"method.backbone": "resnet"})]:
        record = toys.record_of(toys.run("transpath", settings=settings | {"epochs": 1}), "transpath")
        assert record.variant == {"backbone": backbone}
    assert isinstance(toys.build("transpath", backbone="resnet").encoder().network, ResNet)
