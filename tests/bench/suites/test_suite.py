from pathlib import Path

import pytest

import bench
import toys
from bench.engine.plan import make_plan
from bench.suites.suite import BUILT_IN, load_suite


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "frozen"])
def test_built_in_suites_plan_every_method(name):
    plan = make_plan("all", "all", name, toys.TOY if name == "adapt" else None, None, {}, 0)
    assert plan.changes == {}
    assert {spec.method.name for spec in plan.methods} > set(toys.TRAINABLE)


def test_a_file_extends_a_suite_also_as_windows_saves_it():
    Path("mine.toml").write_bytes(b'\xef\xbb\xbfextends = "small"\r\nepochs = 3\r\n[vit]\r\ndepth = 2\r\n')
    name, suite = load_suite("mine.toml")
    assert (name, suite.epochs, suite.vit.depth, suite.vit.width, suite.tile_size) == ("mine", 3, 2, 128, 64)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "Did you mean 'epochs'"),
        ("epochs = -1", "epochs = -1"),
        ("epochs: 3", "is not TOML"),
        ("tile_size = 30", "must be 2 or more times vit.patch"),
        ("[methods.gcmea]\nmomentum = 0.1", "Did you mean 'gcmae'"),
        ("[methods.gcmae]\nmomentun = 0.1", "Did you mean 'methods.gcmae.momentum'"),
    ],
)
def test_a_mistake_in_a_file_is_named(text, message):
    Path("mine.toml").write_text(f'extends = "demo"\n{text}')
    with pytest.raises(bench.BenchError, match=message):
        bench.run("gcmae", "transfer", suite="mine.toml")


def test_set_reaches_nested_keys_and_only_the_methods_that_were_asked_for():
    settings = {
        "vit.depth": "3",
        "resnet.depths": "1,2,1,1",
        "method.negatives": "16",
        "protocol.ratios": "[0.1, 0.2]",
    }
    plan = make_plan("gcmae,mae", "mask-ratio", "demo", None, None, settings, 0)
    changes = plan.changes_for(plan.protocols[0], plan.evaluators["probe"])
    assert changes == {"vit.depth": 3, "resnet.depths": [1, 2, 1, 1], "protocol.ratios": [0.1, 0.2]}
    assert {e.method.name: e.variant for e in plan.methods if e.variant} == {"gcmae": {"negatives": 16}}


def test_set_reaches_one_method_by_its_name():
    dotted = "hf:Lab/vit_small.dino"
    settings = {"gcmae.mask_ratio": "0.8", "method.mask_ratio": "0.6", f"{dotted}.pooling": "cls+mean"}
    plan = make_plan(f"gcmae,mae,{dotted},hf:Lab/vit_small", "transfer", "demo", None, None, settings, 0)
    assert {e.method.name: e.variant for e in plan.methods if e.variant} == {
        "gcmae": {"mask_ratio": 0.8},
        "mae": {"mask_ratio": 0.6},
        dotted: {"pooling": "cls+mean"},
    }


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("gcmae.mask_ration", "Did you mean 'gcmae.mask_ratio'"),
        ("mae.negatives", "Unknown --set key"),
        ("dino.prototypes", "--method names gcmae, mae"),
        ("hf:lab/vit.pooling", "--method names gcmae, mae"),
    ],
)
def test_a_setting_that_would_reach_no_method_is_refused(key, message):
    with pytest.raises(bench.BenchError, match=message):
        make_plan("gcmae,mae", "transfer", "demo", None, None, {key: "1"}, 0)


def test_a_file_cannot_pass_for_a_built_in_suite(tmp_path):
    (tmp_path / "small.toml").write_text('extends = "small"\nepochs = 1')
    with pytest.raises(bench.BenchError, match="Rename the file"):
        load_suite("small.toml")


def test_a_dataset_s_file_is_found_beside_the_suite(tmp_path):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/ours.toml").write_text('targets = ["tiles.py", "pcam"]')
    assert load_suite("lab/ours.toml")[1].targets == (str(tmp_path / "lab/tiles.py"), "pcam")
