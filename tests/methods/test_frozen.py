"""Encoders from elsewhere, each against its own library's pipeline."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from timm.layers import SwiGLUPacked
from torch.nn.functional import cosine_similarity

import bench
import toys
from bench.errors import Unavailable
from bench.registry import METHODS
from bench.results.tables import lay_out

PICTURES = [toys.picture(n, n % 2, side=12).resize((96, 96), Image.Resampling.BICUBIC) for n in range(3)]
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TINY |= {"image_size": 32, "patch_size": 8}


@torch.no_grad()
def agrees(name, reference, **settings):
    try:
        encoder = toys.build(name, **settings).encoder().eval()
    except Unavailable as error:
        pytest.skip(str(error))
    ours, theirs = encoder(torch.from_numpy(np.stack(PICTURES)).permute(0, 3, 1, 2)), reference()
    # Centred, or any two encoders would agree.
    assert cosine_similarity(ours - theirs.mean(dim=0), theirs - theirs.mean(dim=0)).min() > 0.99


def by_timm(network, **changes):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network) | changes)
    return network.eval()(torch.stack([transform(picture) for picture in PICTURES]))


def by_transformers(name, **options):
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(PICTURES, return_tensors="pt")
    network = transformers.AutoModel.from_pretrained(name, **options)
    return getattr(network, "vision_model", network)(**inputs)


@pytest.mark.hub
def test_resnet_imagenet():
    def reference():
        return by_timm(timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=0), crop_pct=1.0)

    agrees("resnet-imagenet", reference)


@pytest.mark.slow
@pytest.mark.hub
def test_vit_imagenet():
    name = "google/vit-base-patch16-224"
    agrees("vit-imagenet", lambda: by_transformers(name).last_hidden_state[:, 0])


@pytest.mark.hub
@pytest.mark.parametrize("name", ["timm:resnet18.a1_in1k", "hf:timm/resnet18.a1_in1k"])
def test_a_timm_model(name):
    agrees(name, lambda: by_timm(timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)))


@pytest.mark.hub
def test_a_transformers_model():
    agrees("hf:facebook/dinov2-small", lambda: by_transformers("facebook/dinov2-small").pooler_output)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", [name for name in METHODS.installed if name.endswith("imagenet")])
def test_contract(name):
    try:
        bench.check_method(name, suite=toys.SUITE, batch_size=4)
    except Unavailable as error:
        pytest.skip(str(error))


@pytest.fixture
def vit_folder(tmp_path):
    transformers.ViTForImageClassification(transformers.ViTConfig(**TINY)).save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "vit")
    return tmp_path / "vit"


def test_a_vit_gives_its_class_token_and_not_a_random_pooler(vit_folder):
    agrees("hf:lab/vit", lambda: by_transformers(vit_folder).last_hidden_state[:, 0], folder=vit_folder)
    bench.check_method("hf:lab/vit", {"folder": vit_folder})


def test_layers_that_the_description_omits_are_not_dropped(vit_folder):
    config = transformers.ViTConfig(**TINY | {"num_hidden_layers": 2})
    transformers.ViTForImageClassification(config).save_pretrained(vit_folder)
    transformers.ViTConfig(**TINY).save_pretrained(vit_folder)
    with pytest.raises(bench.BenchError, match="has no place for"):
        toys.build("hf:lab/vit", folder=vit_folder)


def test_an_mae_hides_no_patch(vit_folder):
    transformers.ViTMAEModel(transformers.ViTMAEConfig(**TINY)).save_pretrained(vit_folder)
    agrees(
        "hf:lab/mae",
        lambda: by_transformers(vit_folder, mask_ratio=0.0).last_hidden_state[:, 0],
        folder=vit_folder,
    )


def test_a_clip_model_gives_its_image_tower(tmp_path):
    config = transformers.CLIPConfig(vision_config=TINY, text_config=TINY, projection_dim=8)
    transformers.CLIPModel(config).save_pretrained(tmp_path)
    transformers.CLIPImageProcessor(size={"shortest_edge": 40}, crop_size=32).save_pretrained(tmp_path)
    agrees("hf:lab/clip", lambda: by_transformers(tmp_path).pooler_output, folder=tmp_path)


def test_a_convolutional_model_with_its_crop(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    transformers.ResNetModel(config).save_pretrained(tmp_path, max_shard_size="5KB")
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.5).save_pretrained(tmp_path)
    agrees("hf:lab/cnn", lambda: by_transformers(tmp_path).pooler_output.flatten(1), folder=tmp_path)


def test_a_timm_vit_whose_description_omits_its_layers(tmp_path):
    written = {
        "img_size": 32,
        "embed_dim": 24,
        "depth": 1,
        "num_heads": 2,
        "reg_tokens": 2,
        "global_pool": "",
    }
    unwritten = {"init_values": 0.5, "mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU}
    network = timm.create_model("vit_tiny_patch16_224", num_classes=0, **written, **unwritten)
    network.pretrained_cfg["input_size"] = (3, 32, 32)
    about = {
        "architecture": "vit_tiny_patch16_224",
        "model_args": written,
        "pretrained_cfg": network.pretrained_cfg,
    }
    (tmp_path / "config.json").write_text(json.dumps(about))
    torch.save(network.state_dict(), tmp_path / "pytorch_model.bin")
    tokens = by_timm(network)
    agrees("hf:lab/Big", lambda: tokens[:, 0], folder=tmp_path, pooling="cls")
    joined = torch.cat([tokens[:, 0], tokens[:, 3:].mean(dim=1)], dim=1)
    agrees("hf:lab/Big", lambda: joined, folder=tmp_path, pooling="cls+mean")


def test_missing_weights_are_refused_and_not_filled_in(vit_folder):
    tensors = load_file(vit_folder / "model.safetensors")
    del tensors["vit.embeddings.cls_token"]
    save_file(tensors, vit_folder / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(bench.BenchError, match=r"lack embeddings\.cls_token"):
        toys.build("hf:lab/vit", folder=vit_folder)
    with pytest.raises(bench.BenchError, match="does not fit timm:resnet10t"):
        toys.build("timm:resnet10t", folder=vit_folder)


def test_the_row_keeps_the_name_and_says_that_it_saw_outside_data(vit_folder):
    results = toys.run("hf:Lab/ViT", settings={"method.folder": str(vit_folder)})
    page = lay_out("", results)
    [name] = [row.cells[1] for row in page.tables[0].rows if row.cells[1].startswith("hf:Lab/ViT")]
    assert "‡" in name
    assert any(note.startswith("‡") and note.endswith(": unknown data.") for note in page.notes)
    assert str(vit_folder) not in json.dumps([record.to_json() for record in results])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm:resnet18.a1_in1", "Did you mean timm:resnet18.a1_in1k"),
        ("timm:", "your own NAME"),
        ("hf:a/b/c", "OWNER/NAME"),
    ],
)
def test_a_wrong_name(name, message):
    with pytest.raises((bench.BenchError, bench.RunFailed), match=message):
        toys.run(name)
