import json
import re
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.metrics import roc_auc_score

import bench
import toys
from bench.evaluation.metrics import calibration_error
from bench.outputs import RECEIPT
from bench.registry import DATASETS

UNTRAINED = {"epochs": 0}
FULL_STEM = {"resnet.block": "bottleneck", "resnet.width": 64, "epochs": 0}
JOINED = {"readout.vit": "cls+mean", "readout.resnet_stages": 3}
ROOT = Path(__file__).parents[3]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def with_timm_alone(folder, files):
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        return model(torch.stack([transform(Image.open(file)) for file in files]))


@torch.no_grad()
def by_the_manual(folder, file):
    """The variables that its longer example leaves."""
    _, code = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/export.md").read_text("utf-8"))
    variables = {}
    exec(code.replace('"tissue"', repr(str(folder))).replace('"tile.png"', repr(str(file))), variables)
    return variables


@pytest.mark.parametrize(
    ("method", "settings", "own", "width"),
    [
        ("dino", JOINED | UNTRAINED, slice(16), 32),
        ("resnet-random", JOINED, slice(-64, None), 112),
        ("vit-random", {}, slice(None), 16),
    ],
)
def test_the_manual_s_lines_give_the_features_of_embed(export, method, settings, own, width):
    toys.picture(0).save("tile.png")
    folder = export(method, settings=settings, dtype="fp16")
    features = bench.embed(folder, "tile.png", device="cpu").features
    assert features.shape == (1, width)
    np.testing.assert_allclose(by_the_manual(folder, "tile.png")["features"], features, atol=1e-4)
    np.testing.assert_allclose(with_timm_alone(folder, ["tile.png"]), features[:, own], atol=1e-4)


def test_a_timm_vit_with_joined_tokens_needs_only_timm(export):
    network = timm.create_model("test_vit").eval()
    Path("weights").mkdir()
    save_file(network.state_dict(), "weights/model.safetensors")
    toys.picture(0, side=168).save("tile.png")  # of which it sees the central 160 px
    folder = export("timm:test_vit", settings=JOINED | {"method.folder": "weights"})
    variables = by_the_manual(folder, "tile.png")
    tokens = network.forward_features(variables["images"]).detach()
    wanted = torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=1)
    np.testing.assert_allclose(variables["features"], wanted, atol=1e-4)
    np.testing.assert_allclose(bench.embed(folder, "tile.png", device="cpu").features, wanted, atol=1e-4)


@pytest.mark.parametrize("version", ["v3", "v4"])
def test_a_stored_export_predicts_as_it_did(version):
    stored = ROOT / "tests/stored"
    table = bench.predict(stored / version / "model", stored / "v1/images")
    expected = json.loads((stored / version / "model-predictions.json").read_bytes())
    assert table.select_dtypes(float).to_numpy() == pytest.approx(np.array(expected), abs=1e-3)


@pytest.mark.parametrize(("method", "settings"), [("gcmae", {}), ("moco-v2", {}), slow("simclr", FULL_STEM)])
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_timm_alone_gives_the_features_of_embed(export, cli, method, settings, dtype):
    Path("tiles/.hidden").mkdir(parents=True)
    for name, side in [("a.png", 32), ("b.JPG", 75), ("c.tif", 20), (".hidden/d.png", 32)]:
        toys.picture(side, side=side).save(f"tiles/{name}")
    folder = export(method, dtype=dtype, settings=settings)
    assert cli("embed", folder, "tiles", "--out", "features.npz", "--device", "cpu").code == 0
    with np.load("features.npz") as saved:
        assert saved["path"].tolist() == ["a.png", "b.JPG", "c.tif"]
        theirs = with_timm_alone(folder, [Path("tiles", name) for name in saved["path"]])
        np.testing.assert_allclose(saved["features"], theirs, atol=1e-4, rtol=1e-4)
    kinds = {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()} - {torch.int64}
    assert kinds == {torch.float16 if dtype == "fp16" else torch.float32}


@pytest.mark.parametrize(
    ("method", "evaluation", "settings"),
    [
        ("gcmae", "probe", {}),
        ("gcmae", "finetune", {}),
        slow("simclr", "finetune", {}),
        ("mae", "probe", {"stain": "macenko", "tile_size": 24}),
        ("cs-co", "probe", UNTRAINED),
        slow("transpath", "finetune", UNTRAINED),
        ("colour-histogram", "probe", {}),
        ("gcmae", "finetune", JOINED | UNTRAINED),
        ("simclr", "probe", JOINED | UNTRAINED),
        ("transpath", "probe", JOINED | UNTRAINED),
        slow("cs-co", "finetune", JOINED | UNTRAINED),
    ],
)
def test_a_classifier_gives_the_predictions_of_its_record(
    export, tested, home, monkeypatch, method, evaluation, settings
):
    toys.keep_floors(monkeypatch)
    settings = settings | {"finetune.learning_rate": 0.1}
    [record] = toys.run(method, evaluation=evaluation, settings=settings)
    computed = toys.entries(home, "*")
    folder = export(method, target=toys.TOY, evaluation=evaluation, settings=settings)
    assert toys.entries(home, "*") - computed <= toys.entries(home, "scores")  # of the first fold alone
    table = bench.predict(folder, tested, device="cpu")
    red, probabilities = table["path"].str.startswith("red").to_numpy(), table[["p_blue", "p_red"]].to_numpy()
    scores = [((table["predicted"] == "red") == red).mean(), roc_auc_score(red, table["p_red"])]
    expected = [record.metrics[name].values[0] for name in ("accuracy", "auc", "calibration_error")]
    assert [*scores, calibration_error(red, probabilities)] == pytest.approx(expected, abs=1e-3)
    if method not in ("gcmae", "simclr"):
        return
    files = [tested / name for name in table["path"]]
    logits = by_the_manual(folder, files[0])["logits"]
    np.testing.assert_allclose(probabilities[:1], logits.softmax(dim=1), atol=1e-4)
    if "readout.vit" in settings:
        with pytest.raises(RuntimeError, match="size mismatch"):
            with_timm_alone(folder, files)
    else:
        np.testing.assert_allclose(probabilities, with_timm_alone(folder, files).softmax(dim=1), atol=1e-4)


def test_fine_tuning_changes_the_backbone_and_probing_does_not(export):
    plain, probed, tuned = (
        load_file(export("gcmae", name, **options) / "model.safetensors")
        for name, options in [
            ("plain", {}),
            ("probed", {"target": toys.TOY}),
            (
                "tuned",
                {"target": toys.TOY, "evaluation": "finetune", "settings": {"finetune.learning_rate": 0.1}},
            ),
        ]
    )
    assert probed.keys() - plain.keys() == {"head.weight", "head.bias"}
    assert all(torch.equal(tensor, probed[name]) for name, tensor in plain.items())
    assert not any(torch.equal(tensor, tuned[name]) for name, tensor in plain.items())
    assert torch.equal(load_file(export("gcmae") / "model.safetensors")["pos_embed"], plain["pos_embed"])


def test_a_user_s_file_is_run_only_when_named_and_an_edit_is_noticed(export, tested):
    code = Path(toys.__file__).with_name("doubling.py").read_text()
    Path("mine.py").write_text(code)
    folder = export("./mine.py")
    with pytest.raises(bench.BenchError, match="Give its file with --method"):
        bench.load_model(folder)
    assert bench.embed(bench.load_model(folder, method="mine.py"), tested).features.shape == (24, 3)
    Path("mine.py").write_text(code.replace("2 *", "3 *"))
    with pytest.raises(bench.BenchError, match="no longer gives the features"):
        bench.load_model(folder, method="mine.py")
    edit(folder, lambda config: config["gcmae_bench"].update(method="mine.py"))
    Path("mine.py").write_text("open('ran', 'w')")
    with pytest.raises(bench.BenchError, match="Give its file with --method"):
        bench.load_model(folder)
    assert not Path("ran").exists()


def edit(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config["gcmae_bench"].update(format=99), "Upgrade"),
        (lambda config: config.pop("gcmae_bench"), "not from `bench export`"),
        (lambda config: config["model_args"].update(checkpoint_path="x"), "damaged"),
        (lambda config: config["model_args"].update(num_heads=4), "no longer gives"),
        (lambda config: config.update(architecture="local-dir:x"), "no architecture"),
    ],
)
def test_a_changed_export_is_refused(export, change, message):
    edit(folder := export("vit-random"), change)
    with pytest.raises(bench.BenchError, match=message):
        bench.load_model(folder)


def test_a_changed_head_is_refused(export):
    file = export("vit-random", target=toys.TOY) / "model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {"head.weight": -tensors["head.weight"]}, file)
    with pytest.raises(bench.BenchError, match="no longer gives"):
        bench.load_model(file)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (toys.Huge, {"dtype": "fp16"}, r"network\.2\.weight would overflow in fp16"),
        ("mae,gcmae", {}, "Choose one of mae, gcmae with --method"),
        ("mae", {"suite": "demo", "source": None}, "with --source"),
        ("mae", {"evaluation": "finetune"}, "--target"),
        ("mae", {"evaluation": "knn", "target": toys.TOY}, "no classifier"),
        ("colour-histogram", {"evaluation": "finetune", "target": toys.TOY}, "no weights"),
    ],
)
def test_what_cannot_be_exported_writes_nothing(export, method, options, message):
    with pytest.raises(bench.BenchError, match=message):
        export(method, **options)
    assert not Path("model").exists()


def test_someone_s_model_is_not_replaced_and_no_path_is_written(export, tmp_path, home):
    text = (export("mae") / "config.json").read_text()
    assert str(tmp_path.parent) not in text and str(home) not in text
    Path("model/config.json").write_text("{}")
    with pytest.raises(bench.BenchError, match="--overwrite"):
        export("mae")


OTHER_JOBS = [
    {"method": "vit-random"},
    {"seed": 1},
    {"dtype": "fp16"},
    {"target": toys.TOY},
    {"settings": {"epochs": 0}},
    {"settings": {"method.mask_ratio": 0.25}},
    {"settings": {"method.learning_rate": 0.123}},
]


@pytest.mark.parametrize("has_receipt", [True, False])
def test_an_export_replaces_only_that_of_the_same_job(export, has_receipt):
    weights = export("mae") / "model.safetensors"
    before = weights.read_bytes()
    if not has_receipt:  # version 0.1 wrote none
        Path("model", RECEIPT).unlink()
    for changes in OTHER_JOBS:
        with pytest.raises(bench.BenchError):
            export(**{"method": "mae"} | changes)
    assert weights.read_bytes() == before
    export("mae")
    assert bench.load_model(export("vit-random", overwrite=True)).about.method == "vit-random"
    if not has_receipt:
        Path("model", RECEIPT).unlink()
    export("vit-random")


def test_weights_that_were_trained_further_are_not_replaced(export):
    file = export("mae") / "model.safetensors"
    Path("model", RECEIPT).unlink()
    save_file({name: tensor + 1 for name, tensor in load_file(file).items()}, file)
    before = file.read_bytes()
    with pytest.raises(bench.BenchError):
        export("mae")
    assert file.read_bytes() == before


def test_an_export_never_replaces_its_checkpoint(export):
    file = export("mae") / "model.safetensors"
    before = file.read_bytes()
    with pytest.raises(bench.BenchError, match="is an input"):
        export("mae", settings={"method.checkpoint": str(file)}, overwrite=True)
    assert file.read_bytes() == before


def test_it_is_the_model_of_the_run_also_where_datasets_overlap(export, monkeypatch, capsys):
    toys.keep_floors(monkeypatch)
    overlapping = toys.dataset("overlapping", toys.samples(tested=4))
    toys.install(monkeypatch, DATASETS, overlapping)
    Path("mine.toml").write_text(f"extends = {toys.SUITE!r}\ntargets = ['overlapping']")

    def exported(**options):
        return bench.load_model(export("mae", overwrite=True, **options)).about.origin["weights"]

    alone = toys.run("mae")[0].provenance.weights
    assert (
        exported(suite="mine.toml", keep_out=toys.TOY)
        == exported(suite="mine.toml", target=toys.TOY)
        == alone
    )
    assert "No run" not in capsys.readouterr().err
    kept_out = exported(keep_out=overlapping)
    assert "No run" in capsys.readouterr().err
    assert kept_out == toys.run("mae", target=overlapping)[0].provenance.weights != alone
    assert exported(suite="mine.toml", target=overlapping) == exported(suite="mine.toml") == kept_out
    assert exported(keep_out=toys.TOY, target=overlapping) == kept_out


@pytest.mark.parametrize(("scores", "decay"), [([0.9, 0.1, 0.5, 0.6], 0.75), ([0.5, 0.6, 0.9, 0.1], 1)])
def test_what_validation_picks_is_what_is_scored_and_exported(export, tested, monkeypatch, scores, decay):
    toys.keep_floors(monkeypatch, "vit-random")
    monkeypatch.setattr("bench.evaluation.finetune.balanced_accuracy", lambda *_: scores.pop(0))
    options = {"evaluation": "finetune", "settings": {"finetune.learning_rate": 0.5}}
    [record] = toys.run("vit-random", **options)
    assert record.chosen == {"epoch": [1], "layer_decay": [decay]}
    table = bench.predict(export("vit-random", target=toys.TOY, **options), tested, device="cpu")
    error = calibration_error(
        table["path"].str.startswith("red").to_numpy(), table[["p_blue", "p_red"]].to_numpy()
    )
    assert error == pytest.approx(record.metrics["calibration_error"].mean, abs=1e-5)
