import pytest
import torch
from transformers import ViTMAEConfig, ViTMAEForPreTraining

import bench
import toys
from bench.backbones import sincos_pos_embed
from bench.methods.mae import patchify, pick, reconstruction_error


@pytest.mark.parametrize(("standardise", "expected"), [(False, 0.420146), (True, 1.091936)])
def test_loss_oracle(standardise, expected):
    image = (torch.arange(48.0) ** 2 / 1000).view(1, 3, 4, 4)
    targets = pick(patchify(image, 2), torch.tensor([[1, 2]]))
    predictions = (torch.arange(12) / 10).expand(1, 2, 12)
    assert reconstruction_error(predictions, targets, standardise).item() == pytest.approx(expected, abs=1e-5)


def test_positions_oracle():
    positions = sincos_pos_embed(8, 2)[0]
    assert positions[2].tolist() == pytest.approx([0.841471, 0.01, 0.540302, 0.99995, 0, 0, 1, 1], abs=1e-5)
    assert not positions[0].any()


@pytest.mark.parametrize(("ratio", "visible"), [(0.5, 98), (0.75, 49), (0.8, 39)])
def test_visible_patches(ratio, visible):
    setup = toys.build("mae").setup.model_copy(update={"tile_size": 112})
    mae = type(toys.build("mae"))
    assert mae(mae.Config(mask_ratio=ratio), setup).visible == visible


def test_a_ratio_that_hides_everything_is_refused():
    with pytest.raises(bench.BenchError, match="0 of 16 patches"):
        toys.build("mae", mask_ratio=0.99)


def test_the_whole_forward_pass_agrees_with_transformers(tmp_path):
    mae = toys.build("mae")
    for parameter in mae.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    ViTMAEConfig(
        **{
            "image_size": 32,
            "patch_size": 8,
            "mask_ratio": 0.5,
            "norm_pix_loss": True,
            "layer_norm_eps": 1e-6,
        },
        **{"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64},
        **{"decoder_hidden_size": 8, "decoder_num_hidden_layers": 1, "decoder_num_attention_heads": 1},
        decoder_intermediate_size=32,
    ).save_pretrained(tmp_path)
    torch.save(in_transformers_layout(mae.state_dict()), tmp_path / "pytorch_model.bin")
    theirs, report = ViTMAEForPreTraining.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]

    images = torch.randn(4, 3, 32, 32)
    torch.manual_seed(1)
    _, error = mae.autoencode(images, *mae.draw_mask(images))
    torch.manual_seed(1)
    assert error.item() == pytest.approx(theirs(images, noise=torch.rand(4, 16)).loss.item(), rel=1e-5)


def in_transformers_layout(state):
    names = {
        "vit.cls_token": "vit.embeddings.cls_token",
        "vit.pos_embed": "vit.embeddings.position_embeddings",
        "vit.patch_embed.proj": "vit.embeddings.patch_embeddings.projection",
        "vit.blocks": "vit.encoder.layer",
        "vit.norm": "vit.layernorm",
        "decoder.blocks": "decoder.decoder_layers",
        **{f"decoder.{part}": f"decoder.decoder_{part}" for part in ("embed", "pos_embed", "norm", "pred")},
        **{"norm1": "layernorm_before", "norm2": "layernorm_after", "attn.proj": "attention.output.dense"},
        **{"mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense"},
    }
    converted = {}
    for name, tensor in state.items():
        for ours, theirs in names.items():
            name = name.replace(ours, theirs)
        if "qkv" in name:
            for part, values in zip(("query", "key", "value"), tensor.chunk(3), strict=True):
                converted[name.replace("attn.qkv", f"attention.attention.{part}")] = values.clone()
        elif "preprocess" not in name:
            converted[name] = tensor
    return converted


def test_recipe():
    mae = toys.build("mae", facts={"batch_size": 128})
    decay = {id(p): group["weight_decay"] for group in mae.optimiser().param_groups for p in group["params"]}
    assert [decay[id(p)] for p in (mae.vit.cls_token, mae.decoder.mask_token)] == [0.05, 0.05]
    assert [decay[id(p)] for p in (mae.vit.norm.weight, mae.decoder.pred.bias)] == [0, 0]
    assert (mae.optimiser().defaults["lr"], mae.optimiser().defaults["betas"]) == (5e-4, (0.9, 0.95))
    assert [mae.schedule(at) for at in (0, 0.25, 0.5, 0.75, 1)] == pytest.approx([0, 0.5, 1, 0.5, 0])


@pytest.mark.parametrize("standardise", [True, False])
def test_a_perfect_decoder_draws_the_tile_itself(monkeypatch, standardise):
    mae, tiles = toys.build("mae", mask_ratio=0.75, standardise_targets=standardise), toys.batch(3).tiles
    patches = patchify(mae.preprocess(tiles), 8)
    if standardise:
        patches = (patches - patches.mean(dim=2, keepdim=True)) / patches.std(dim=2, keepdim=True)
    untrained = mae.reconstruct(tiles)
    assert untrained.hidden.float().mean() == 0.75
    assert torch.equal(
        (untrained.images - tiles / 255).abs().amax(dim=1, keepdim=True) > 1e-5, untrained.hidden
    )
    monkeypatch.setattr(
        mae.decoder, "forward", lambda _, visible, hidden: patches[torch.arange(3)[:, None], hidden]
    )
    torch.testing.assert_close(mae.reconstruct(tiles).images, tiles / 255)
