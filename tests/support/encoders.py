"""Small finished encoders on disk, whose weights no default initialisation would give."""

from pathlib import Path

import timm
import torch
import transformers
from safetensors.torch import save_file

VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8, "image_size": 64}
MODELS = {
    "vit": lambda: transformers.ViTModel(transformers.ViTConfig(**VIT, intermediate_size=40)),
    "dinov2": lambda: transformers.Dinov2Model(transformers.Dinov2Config(**VIT)),
    "gated": lambda: transformers.Dinov2Model(transformers.Dinov2Config(**VIT, use_swiglu_ffn=True)),
    "registers": lambda: transformers.Dinov2WithRegistersModel(transformers.Dinov2WithRegistersConfig(**VIT)),
    "resnet": lambda: transformers.ResNetModel(
        transformers.ResNetConfig(hidden_sizes=[8, 16, 32, 64], depths=[1, 1, 1, 2], layer_type="bottleneck")
    ),
    "convnext": lambda: transformers.ConvNextModel(
        transformers.ConvNextConfig(hidden_sizes=[8] * 4, depths=[1] * 4)
    ),
}


@torch.no_grad()
def shaken(network):
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point():
            tensor += 0.2 * (torch.rand_like(tensor) if "running" in name else torch.randn_like(tensor))
    return network.eval()


def on_hub(kind):
    """Its name, and the settings that find it. Its input of 48 px is neither its own nor the suite's."""
    shaken(MODELS[kind]()).save_pretrained(kind)
    settings = {
        "folder": Path(kind),
        "input_size": 48,
        "crop": 0.8,
        "mean": (0.6, 0.5, 0.4),
        "std": (0.3,) * 3,
    }
    return f"hf:lab/{kind}", {f"init.{key}": value for key, value in settings.items()}


def in_file(file, architecture="test_resnet", **options):
    network = shaken(timm.create_model(architecture, **options))
    Path(file).parent.mkdir(exist_ok=True)
    save_file(network.state_dict(), file)
    network.reset_classifier(0)
    return network
