"""`timm:ARCH@FILE`, and the folder of an export."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import bench
import encoders
import toys
from bench.registry import METHODS

TILES = toys.batch(3, side=40).tiles
NAME = "timm:test_resnet@w.safetensors"

pytestmark = pytest.mark.usefixtures("one_floor")


@torch.no_grad()
def assert_gives(name, network, size=160, **settings):
    config = timm.data.resolve_model_data_config(network) | {"input_size": (3, size, size)}
    transform = timm.data.create_transform(**config)
    wanted = network(torch.stack([transform(toys.picture(n, n % 2, 40)) for n in range(3)]))
    found = toys.build(name, **settings).encoder().eval()(TILES)
    assert (found - wanted).norm() < 0.05 * (wanted - wanted.mean(dim=0)).norm()


def test_a_file_fills_its_architecture_with_or_without_a_classifier():
    assert_gives(NAME, encoders.in_file("w.safetensors", num_classes=3))
    assert_gives(NAME, encoders.in_file("w.safetensors", num_classes=0))


def test_a_vit_keeps_the_size_that_it_was_trained_at():
    network = encoders.in_file("v.safetensors", "test_vit", img_size=48)
    assert_gives("timm:test_vit@v.safetensors", network, size=48)


def test_a_trainers_prefix_is_found_and_two_networks_are_asked_about():
    student, teacher = encoders.in_file("w.safetensors"), encoders.in_file("w.safetensors")
    tensors = student.state_dict(prefix="module.backbone.") | {"module.head.weight": torch.zeros(1)}
    torch.save({"state_dict": tensors, "epoch": 3}, "last.ckpt")
    assert_gives("timm:test_resnet@last.ckpt", student)
    torch.save(tensors | teacher.state_dict(prefix="ema."), "last.ckpt")
    with pytest.raises(bench.BenchError, match="several networks"):
        toys.build("timm:test_resnet@last.ckpt")
    assert_gives("timm:test_resnet@last.ckpt", teacher, prefix="ema")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: tensors.pop("layer2.0.bn1.running_var"), "layer2.0.bn1.running_var"),
        (lambda tensors: tensors.update({"layer4.1.conv1.weight": torch.zeros(1)}), "layer4.1"),
        (lambda tensors: tensors.update({"bn1.bias": torch.zeros(1)}), "bn1.bias"),
    ],
)
def test_every_tensor_must_fit(change, named):
    encoders.in_file("w.safetensors")
    change(tensors := load_file("w.safetensors"))
    save_file(tensors, "w.safetensors")
    with pytest.raises(bench.BenchError, match=named):
        toys.build(NAME)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm:test_resnett@w.safetensors", "Did you mean test_resnet"),
        ("timm:test_resnet@x.safetensors", "There is no x.safetensors"),
        ("w.safetensors", "timm:ARCHITECTURE@w.safetensors"),
    ],
)
def test_a_mistyped_name(name, message):
    Path("w.safetensors").touch()
    with pytest.raises(bench.BenchError, match=message):
        toys.build(name)


def test_files_of_one_name_get_a_row_each_and_no_record_holds_their_place(tmp_path):
    for folder in "ab":
        encoders.in_file(f"{folder}/w.safetensors")
    names = [f"timm:test_resnet@{tmp_path}/{folder}/w.safetensors" for folder in "ab"]
    settings = {f"{names[0]}.input_size": 32, "timm:test_resnet@b/w.safetensors.input_size": 32}
    first, second, _ = toys.run(names, settings=settings)
    assert [first.method, second.method] == [f"timm:test_resnet@{folder}/w.safetensors" for folder in "ab"]
    assert first.provenance.weights != second.provenance.weights
    assert str(tmp_path) not in json.dumps(first.to_json())
    encoders.in_file("a/w.safetensors")
    again, same, _ = toys.run(names, settings=settings)
    assert again.variant != first.variant
    assert again.provenance.weights != first.provenance.weights
    assert same.identity == second.identity


@pytest.mark.parametrize("more", [{"readout.vit": "cls+mean"}, {"stain": "reinhard"}])
def test_an_export_gives_the_features_that_embed_does(more):
    bench.export_model("vit-random", "model", suite=toys.SUITE, settings=more)
    model, pictures = bench.load_model("model"), [toys.picture(n, n % 2) for n in range(3)]
    tiles = torch.stack(list(map(model.tile, pictures)))
    assert_close(toys.build("model").encoder().eval()(tiles), model.features(tiles))


def test_a_name_comes_before_a_folder():
    bench.export_model("vit-random", "mae", suite=toys.SUITE)
    assert [METHODS.get(name).name for name in ("mae", "./mae", "mae/")] == [
        "mae",
        "export:mae",
        "export:mae",
    ]


def test_an_export_is_never_tested_on_tiles_that_it_was_trained_on():
    lab = toys.dataset("lab", toys.samples(tested=0))
    bench.export_model("simclr", "model", suite=toys.SUITE, source=lab, precision="fp32")
    other = toys.dataset("other", toys.samples(seed=5))
    results = toys.run("model", source=other, target=[lab, other])
    assert [(r.target, r.outside_data) for r in results if not r.floor] == [("other", "lab")]
    assert "--source lab" in results.skipped["export:model under transfer"]
    ours, theirs = (toys.run(method, source=lab, target=lab)[0] for method in ("model", "simclr"))
    assert np.array_equal(ours.predictions.predicted, theirs.predictions.predicted)


def test_a_fine_tuned_export_has_seen_its_targets_labels():
    lab = toys.dataset("lab", toys.samples(tested=0))
    bench.export_model("resnet-random", "model", suite=toys.SUITE, target=lab, evaluation="finetune")
    assert not toys.run("model", target=lab)


def test_an_export_of_the_first_release_joins_a_run():
    record, _ = toys.run(Path(__file__).parents[1] / "stored/v1/model")
    assert (record.method, record.variant["tiles"]) == ("export:v1/model", "native")
