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
from bench.registry import DATASETS, METHODS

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


def test_a_hybrid_keeps_its_usual_size():
    network = encoders.in_file("h.safetensors", "vit_tiny_r_s16_p8_224")
    assert_gives("timm:vit_tiny_r_s16_p8_224@h.safetensors", network, size=224)


def test_a_trainers_prefix_is_found_and_two_networks_are_asked_about():
    student, teacher = encoders.in_file("w.safetensors"), encoders.in_file("w.safetensors")
    tensors = student.state_dict(prefix="module.backbone.") | {"module.head.weight": torch.zeros(1)}
    torch.save({"state_dict": tensors, "epoch": 3}, "last.ckpt")
    assert_gives("timm:test_resnet@last.ckpt", student)
    states = {"state": {0: {"exp_avg": torch.zeros(1)}}}
    torch.save(
        {"student": tensors, "ema": teacher.state_dict(prefix="net."), "optimizer": states}, "last.ckpt"
    )
    with pytest.raises(bench.BenchError, match="several networks"):
        toys.build("timm:test_resnet@last.ckpt")
    assert_gives("timm:test_resnet@last.ckpt", teacher, prefix="ema")
    assert_gives("timm:test_resnet@last.ckpt", student, prefix="student")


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
        ("./modle", "no folder of"),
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
    assert ("reinhard" in str(toys.build("model").notes())) == ("stain" in more)


def test_a_name_comes_before_a_folder():
    bench.export_model("vit-random", "mae", suite=toys.SUITE)
    assert [METHODS.get(name).name for name in ("mae", "./mae", "mae/")] == [
        "mae",
        "export:mae",
        "export:mae",
    ]


LAB = toys.dataset("lab", toys.samples(tested=0), cohort="ours")


def exported(method="simclr", version=4, **options):
    options = {"source": LAB, "precision": "fp32"} | options
    bench.export_model(method, "model", suite=toys.SUITE, **options)
    if version < 4:  # which lists no tiles
        save_file(load_file("model/model.safetensors"), "model/model.safetensors")


def scored(method="model", **options):
    return [cell.evaluation.target.name for cell in toys.graph(method, **options).experiments[0].cells]


@pytest.mark.parametrize("version", [3, 4])
def test_an_export_is_never_tested_on_its_tiles_or_their_patients(version, monkeypatch):
    exported(version=version)
    toys.install(monkeypatch, DATASETS, LAB)
    same_patients = toys.dataset("same", toys.samples(seed=4, tested=0), cohort="ours")
    other = toys.dataset("other", toys.samples(seed=5))
    assert scored(source=other, target=[LAB, other]) == ["other"]
    assert scored(source=other, target=same_patients) == []
    assert scored("simclr", init="model", source=other, target=[LAB, other]) == ["other"]
    assert scored("timm:resnet18@model/model.safetensors", source=other, target=LAB) == []
    assert scored(source=LAB, target=LAB) == ["lab"]
    with pytest.raises(bench.BenchError, match="--source lab"):
        bench.export_model("model", "classifier", suite=toys.SUITE, target=LAB)


def test_patients_of_its_cohort_that_cannot_be_looked_up_count_as_seen():
    exported()
    assert scored(target=toys.dataset("same", toys.samples(seed=4), cohort="ours")) == []


def test_on_its_own_test_part_an_export_predicts_as_its_method():
    exported()
    ours, theirs = (toys.run(method, source=LAB, target=LAB)[0] for method in ("model", "simclr"))
    assert np.array_equal(ours.predictions.predicted, theirs.predictions.predicted)
    assert ours.outside_data == "lab"


@pytest.mark.parametrize("version", [3, 4])
def test_an_export_that_learnt_labels_gets_no_cell_with_fewer(version):
    exported("resnet-supervised", version)
    options = {"source": LAB, "target": LAB, "protocol": "data-fraction"}
    assert scored(**options) == []
    assert scored(**options | {"target": toys.dataset("other", toys.samples(seed=5))})


@pytest.mark.parametrize("version", [3, 4])
def test_a_fine_tuned_export_has_seen_its_target(version):
    exported("resnet-random", version, source=None, target=LAB, evaluation="finetune")
    assert scored(target=LAB) == scored(source=LAB, target=LAB) == []


def test_an_export_never_decides_which_file_is_run():
    exported("vit-random")
    Path("mine.py").write_text("open('ran', 'w')")
    config = json.loads(Path("model/config.json").read_text())
    config["gcmae_bench"] |= {
        "method": "export:model",
        "preprocess": None,
        "settings": {"adapter": "mine.py"},
    }
    Path("model/config.json").write_text(json.dumps(config))
    with pytest.raises(bench.BenchError, match="to a path"):
        bench.load_model("model")
    assert not Path("ran").exists()


def test_an_export_that_would_need_another_is_refused():
    exported("vit-random", settings={"stain": "reinhard"})
    with pytest.raises(bench.BenchError, match="still need that path"):
        bench.export_model("model", "second", suite=toys.SUITE)


def test_an_export_of_the_first_release_joins_a_run():
    record, _ = toys.run(Path(__file__).parents[1] / "stored/v1/model")
    assert (record.method, record.variant["tiles"]) == ("export:v1/model", "native")
