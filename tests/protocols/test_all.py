import json
from pathlib import Path

import pytest
import torch
from PIL import Image

import bench
import toys
from bench.evaluation import finetune
from bench.registry import PROTOCOLS
from bench.steps.evaluate import Train
from bench.transforms.perturbation import Perturbation

FEW = {"protocol.kinds": "poisson"}


@pytest.fixture(autouse=True)
def one_floor(monkeypatch):
    toys.keep_floors(monkeypatch, "vit-random")


def test_after_transfer_four_protocols_train_nothing_and_start_from_its_score(home):
    transfer = toys.run("gcmae")
    trained = toys.entries(home, "pretraining")
    results = toys.run("gcmae", protocol="data-fraction,noise,fp16,corruption")
    assert toys.entries(home, "pretraining") == trained
    assert not toys.entries(home, "fine-tuning")
    for before in transfer:
        own = [record for record in results if record.method == before.method]
        assert len(own) == 5 + 16 + 3 + 16
        same = [r for r in own if r.setting.get("severity") == 0 or r.setting.get("fraction") == 1]
        assert [record.metrics for record in same] == [before.metrics] * 3
        assert {record.provenance.weights for record in own} == {before.provenance.weights}
        exact = toys.record_of(own, before.method, precision="fp32").metrics["balanced_accuracy"]
        assert exact.mean == pytest.approx(before.metrics["balanced_accuracy"].mean, abs=0.005)
        assert len({record.metrics["calibration_error"].mean for record in own}) > 30


@pytest.mark.slow
def test_every_protocol_prints_a_table_draws_a_plot_and_is_then_cached(cli):
    Path("mine.toml").write_text(
        f"extends = {toys.SUITE!r}\nepochs = 1\nsources = ['synthetic-node']\ntargets = ['synthetic-node']\n"
        "max_training_tiles = 60\nmax_test_tiles = 20\n"
        "[protocols]\nnoise.kinds = ['uniform']\ncorruption.kinds = ['jpeg', 'scale']"
    )
    command = "run", "--method", "mae,simclr", "--protocol", "all", "--suite", "mine.toml"

    def states():
        return {step["state"] for step in json.loads(cli(*command, "--dry-run", "--json").out)}

    assert states() == {"to do", "skipped"}
    done = cli(*command)
    assert done.code == 0
    assert "Skipped simclr under mask-ratio" in done.out
    assert "Skipped mae under hospital" in done.out  # generated tiles have none
    for name in PROTOCOLS.installed.keys() - {"hospital"}:
        assert f"protocol {name} v{PROTOCOLS.get(name).version}" in done.out
        for plot in [*Path("results/plots").glob(f"mine_{name}_*.png")] or ["missing"]:
            assert Image.open(plot).convert("L").getextrema() == (0, 255)
    assert len(list(Path("results/plots").glob("*mask-ratio_mae_*"))) == 1
    assert states() == {"cached", "skipped"}
    assert len(bench.read_results("results")) == int(done.err.split("Wrote ")[1].split()[0])


def test_evaluations_are_run_where_a_protocol_has_them(monkeypatch):
    toys.keep_floors(monkeypatch, "vit-random", "colour-histogram")
    results = toys.run(toys.Linear, protocol="transfer,noise", evaluation="KNN, finetune")
    assert [(record.method, record.setting["evaluation"], [*record.chosen]) for record in results] == [
        ("linear", "knn", ["k"]),
        ("linear", "finetune", ["epoch", "layer_decay"]),
        ("colour-histogram", "knn", ["k"]),
        ("vit-random", "knn", ["k"]),
        ("vit-random", "finetune", ["epoch", "layer_decay"]),
    ]
    assert list(results.skipped) == ["knn, finetune under noise"]
    assert "no place for drop path" in " ".join(results[1].notes)
    with pytest.raises(bench.BenchError, match=r"noise has no evaluation knn\. Use --eval probe"):
        toys.run(toys.Linear, protocol="noise", evaluation="knn")


def test_only_an_untrained_network_also_tries_fine_tuning_without_layer_decay():
    planned = toys.steps(toys.graph("mae", evaluation="finetune"), Train)
    assert [(step.model.method.name, step.config.layer_decay) for step in planned] == [
        ("mae", 0.75),
        ("vit-random", 0.75),
        ("vit-random", 1),
    ]


def test_mask_ratio_pretrains_at_each_ratio_and_shares_the_default_with_transfer(home):
    searched = {"search.factors": "1,4"}
    before = toys.record_of(toys.run("gcmae", settings=searched), "gcmae")
    trained = toys.entries(home, "pretraining")
    results = toys.run("gcmae", protocol="mask-ratio", settings=searched)
    assert len(toys.entries(home, "pretraining") - trained) == 1
    half, more = (toys.record_of(results, "gcmae", mask_ratio=r, evaluation="probe") for r in (0.5, 0.75))
    assert half.metrics == before.metrics
    assert more.provenance.config["method"] == half.provenance.config["method"] | {"mask_ratio": 0.75}
    assert more.variant == {}
    assert toys.record_of(results, "vit-random", mask_ratio=None, evaluation="finetune").floor
    assert PROTOCOLS.get("mask-ratio").Config().ratios == (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


def test_a_method_without_a_mask_ratio_is_skipped_before_any_work(home):
    results = toys.run("simclr", protocol="mask-ratio")
    assert (results, toys.entries(home, "pretraining")) == ([], set())
    assert "mask_ratio" in results.skipped["simclr under mask-ratio"]


def test_an_encoder_that_saw_a_target_s_labels_gets_no_fraction_of_them():
    twin, other = toys.dataset("twin"), toys.dataset("other", toys.samples(seed=1))
    source, kin = toys.dataset("toy", cohort="ours"), toys.dataset("kin", toys.samples(seed=2), cohort="ours")
    method, _ = toys.spy(supervised=True)
    results = toys.run([method, toys.Linear], source, [source, twin, kin, other], protocol="data-fraction")
    assert {record.target for record in results if record.method == "spy"} == {"other"}
    assert {record.target for record in results if record.method == "linear"} == {
        "toy",
        "twin",
        "kin",
        "other",
    }
    assert "labels of twin" in results.skipped["spy under data-fraction"]


def test_fine_tuning_sees_only_the_fraction(monkeypatch):
    sizes, original = set(), finetune.fine_tune

    def fine_tune(task, recipe):
        sizes.add((len(task.split.train), len(task.split.validation)))
        assert (task.store.manifest.labels >= 0).sum() == len(task.split.train) + len(task.split.validation)
        return original(task, recipe)

    monkeypatch.setattr(finetune, "fine_tune", fine_tune)
    toys.run(
        toys.Linear, protocol="data-fraction", evaluation="finetune", settings={"protocol.fractions": "0.5,1"}
    )
    assert sizes == {(30, 6), (60, 12)}


def test_every_method_sees_the_same_noisy_pixels_and_scores_are_equal_at_two_batch_sizes(
    monkeypatch, tmp_path
):
    seen, forward = [], bench.Encoder.forward
    monkeypatch.setattr(
        bench.Encoder, "forward", lambda self, tiles: seen.append(tiles) or forward(self, tiles)
    )
    found = []
    for batch_size, seed in [(128, 0), (5, 0), (128, 1)]:
        monkeypatch.setenv("BENCH_HOME", str(tmp_path / f"{batch_size}-{seed}"))
        monkeypatch.setattr("bench.evaluation.features.CPU_BATCH_SIZE", batch_size)
        toys.run("simclr", seed=seed)
        seen.clear()
        results = toys.run("simclr", protocol="noise", settings=FEW, seed=seed)
        assert max(map(len, seen)) == min(batch_size, 24)
        method, floor = torch.cat(seen).chunk(2)
        assert torch.equal(method, floor)
        found.append((method, [record.metrics["balanced_accuracy"] for record in results]))
    assert torch.equal(found[0][0], found[1][0]) and torch.equal(found[0][0], found[2][0])
    assert found[0][1] == found[1][1]


def test_stain_sets_transfer_with_normalisation_beside_transfer_without():
    plain, normalised = (toys.run("mae", settings={"stain": stain}) for stain in ("none", "macenko"))
    assert plain[0].provenance.weights != normalised[0].provenance.weights
    for own in ("none", "reinhard"):
        results = toys.run("mae", protocol="stain", settings={"stain": own})
        for name, expected in [("none", plain), ("macenko", normalised)]:
            cells = [record for record in results if record.setting["normalisation"] == name]
            assert [(r.metrics, r.notes) for r in cells] == [(r.metrics, r.notes) for r in expected]


def test_under_stain_normalisation_a_perturbation_comes_first():
    seen = []

    class Nothing(Perturbation):
        def change(self, images, chance):
            seen.append(images)
            return images

    @bench.register("mine")
    class Mine(bench.Protocol):
        version = 1

        def run(self, study):
            for model, target in study.pairs():
                for under in (None, Nothing(amount=0)):
                    yield study.record(
                        model, target, study.probe(model, target, under), {"changed": bool(under)}
                    )

    toys.run("vit-random", protocol=Mine)
    clean, changed = toys.run("vit-random", protocol=Mine, settings={"stain": "reinhard"})
    assert torch.equal(*seen)
    assert changed.metrics["calibration_error"].mean == pytest.approx(
        clean.metrics["calibration_error"].mean, abs=1e-4
    )


def test_a_setting_of_one_protocol_does_not_retitle_another():
    results = toys.run("vit-random", protocol="transfer,noise", settings=FEW | {"repeats": 1})
    assert {(record.protocol, *sorted(record.provenance.changes)) for record in results} == {
        ("transfer", "repeats"),
        ("noise", "protocol.kinds", "repeats"),
    }


def test_the_manual_s_protocol_runs():
    manual = (Path(__file__).parents[2] / "docs/adding-a-protocol.md").read_text(encoding="utf-8")
    Path("mine.py").write_text(manual.split("```python\n")[1].partition("```")[0])
    results = toys.run(["mae", toys.Linear], protocol="./mine.py")
    assert [record.provenance.config["method"].get("weight_decay") for record in results] == [
        0,
        0.05,
        0.5,
        None,
    ]
    assert list(results.skipped) == ["linear under decay"]
