"""`--init`."""

import json
from pathlib import Path

import pytest
import timm
import torch
from torch.testing import assert_close

import bench
import encoders
import made_up
import toys
from bench.backbones import backbones_of
from bench.engine.plan import make_plan
from bench.results.published import PublishedBoard
from bench.results.tables import lay_out
from bench.steps.features import Features
from bench.steps.pretrain import Pretrain, Trial
from bench.training.continued import Guard

TILES = toys.batch(4, side=40).tiles
ON_VIT = ["dino", "dinov2", "gcmae", "gcmae-released", "lejepa", "mae", "vit-supervised"]
ON_RESNET = ["barlow-twins", "moco-v1", "moco-v2", "resnet-supervised", "simclr"]
ONE_STEP = {"epochs": 1, "batch_size": 72, "repeats": 1}

pytestmark = pytest.mark.usefixtures("one_floor")


def planned(method, kind, settings=None, **options):
    name, found = encoders.on_hub(kind)
    return toys.graph(method, init=name, settings=found | (settings or {}), **options)


def features(graph, step):
    return graph.context.get(step).encoder()(TILES).detach()


def assert_untouched(graph, step):
    wanted = features(graph, step.init.model)
    assert (features(graph, step) - wanted).norm() < 1e-3 * (wanted - wanted.mean(dim=0)).norm()


@pytest.mark.parametrize(
    ("method", "kind", "more"),
    [
        ("dinov2", "dinov2", {"readout.vit": "cls+mean"}),
        ("simclr", "resnet", {"readout.resnet_stages": 3}),
        ("mae", "registers", {}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("dino", "vit", {"init.pooling": "mean"}),
                ("lejepa", "gated", {}),
                ("dinov2", "registers", {}),
                ("gcmae", "dinov2", {}),
                ("vit-supervised", "vit", {}),
                ("moco-v2", "resnet", {}),
                ("barlow-twins", "resnet", {}),
                ("transpath", "resnet", {"method.backbone": "resnet"}),
            ]
        ),
    ],
)
def test_at_a_rate_of_zero_the_features_are_the_untouched_encoders(method, kind, more):
    graph = planned(method, kind, {"method.learning_rate": 0, "epochs": 1, "batch_size": 36} | more)
    [step] = toys.steps(graph, Pretrain)
    assert_untouched(graph, step)
    assert graph.context.get(step).steps == 2


@pytest.mark.parametrize(
    ("method", "kind", "lr"), [("dinov2", "dinov2", 0), ("moco-v2", "resnet", 0), ("simclr", "resnet", 0.01)]
)
def test_two_processes_start_from_the_same_weights(method, kind, lr, forked):
    name, settings = encoders.on_hub(kind)
    settings |= {"method.learning_rate": lr, "epochs": 1, "repeats": 1}
    record = toys.record_of(toys.run(method, init=name, settings=settings, devices=2), method)
    assert record.provenance.device.endswith("2 processes")
    graph = toys.graph(method, init=name, settings=settings)
    [step] = toys.steps(graph, Pretrain)
    assert graph.context.get(step).outcome.content == record.provenance.weights
    if lr:
        assert not torch.allclose(features(graph, step), features(graph, step.init.model), atol=1e-6)
    else:
        assert_untouched(graph, step)


@pytest.mark.parametrize(("method", "kind"), [("dinov2", "dinov2"), ("moco-v1", "resnet")])
def test_the_teacher_starts_as_the_student(method, kind):
    graph = planned(method, kind, {"epochs": 0})
    [step] = toys.steps(graph, Pretrain)
    student, teacher = backbones_of(graph.context.get(step).load())
    assert_close(teacher.state_dict(), student.state_dict(), atol=0, rtol=0)
    assert_untouched(graph, step)


def test_mae_sees_an_outside_vit_as_that_sees_itself():
    graph = planned("mae", "registers", {"epochs": 0})
    model = graph.context.get(toys.steps(graph, Pretrain)[0]).load().eval()
    images, every = model.preprocess(TILES), torch.arange(36).expand(4, -1)
    found = model.encode(bench.methods.mae.patchify(images, 8), every)
    assert_close(found, model.vit.forward_features(images), atol=1e-4, rtol=1e-4)


def test_the_trials_start_from_it_too_and_views_follow_its_size():
    search = {"search.factors": (1, 2), "continued.backbone_rate": 0}
    graph = planned("simclr", "resnet", search)
    trial, _ = toys.steps(graph, Trial)
    assert_untouched(graph, trial)
    assert graph.context.get(trial).config.view_size == 24  # half of 48
    with pytest.raises(bench.BenchError, match=r"method\.view_size"):
        planned("simclr", "resnet", {"recipe.view_size": 48})


def test_the_heads_learn_first_and_then_each_layer_more_slowly_than_the_one_above():
    graph = planned("lejepa", "dinov2", {"epochs": 0, "method.learning_rate": 256 / 24})
    model = graph.context.get(toys.steps(graph, Pretrain)[0]).load()
    guard, vit = Guard(model, model.optimiser(), model.setup.init.continued), model.backbone
    weights = [model.head.layers[0], vit.norm, *(b.mlp.fc1 for b in vit.blocks[::-1]), vit.patch_embed.proj]

    def rates(progress):
        guard.before_forward(progress)
        found = {weight: group["lr"] for group in guard.optimiser.param_groups for weight in group["params"]}
        return [found[layer.weight] for layer in weights]

    slow = guard.continued.backbone_rate
    assert rates(0.06) == pytest.approx([1, slow, slow * 0.7, slow * 0.49, slow * 0.343])
    assert rates(0.04) == pytest.approx([1, 0, 0, 0, 0])


@pytest.mark.parametrize(
    ("call", "method", "kind", "fitting"),
    [(bench.run, "simclr", "dinov2", ON_VIT), (bench.dry_run, "cs-co", "resnet", ON_RESNET)],
)
def test_a_misfit_is_refused_before_any_work_with_those_that_fit(call, method, kind, fitting, home):
    name, settings = encoders.on_hub(kind)
    with pytest.raises(bench.BenchError, match=f"These methods can: {', '.join(fitting)}.$"):
        call(method, suite=toys.SUITE, protocol="transfer", source=toys.TOY, init=name, settings=settings)
    assert not toys.entries(home, "tiles") | toys.entries(home, "pretraining")


def test_all_stands_for_those_that_fit():
    graph = planned("all", "resnet")
    assert sorted(step.method.name for step in toys.steps(graph, Pretrain)) == ON_RESNET
    assert "mae" in graph.misfits


def test_what_no_method_can_start_from():
    with pytest.raises(bench.BenchError, match="No method can start"):
        planned("simclr", "convnext")
    with pytest.raises(bench.BenchError, match="finished encoder"):
        toys.graph("gcmae", init="mae")
    with pytest.raises(bench.BenchError, match="a method that trains"):
        planned("colour-histogram", "vit")


def test_a_method_whose_encoder_would_differ_from_the_start_is_refused():
    def encoder(self):
        return bench.Encoder(self.backbone, bench.transforms.preprocess.Preprocess(48, (0,) * 3, (1,) * 3))

    simclr = bench.registry.METHODS.get("simclr")
    with pytest.raises(bench.BenchError, match="own cannot start"):
        planned(bench.register("own")(type("Own", (simclr,), {"encoder": encoder})), "resnet")


def test_all_seeds_share_the_untouched_encoders_features():
    graph = planned("simclr", "resnet", seed=[0, 1, 2])
    assert len([step for step in toys.steps(graph, Features) if step.model.method.outside_data]) == 1


@pytest.mark.parametrize(("score", "helped"), [(0.9, "yes"), (0.801, "cannot tell"), (0.7, "no, it harmed")])
def test_the_verdict_is_against_the_start_and_not_the_best_floor(score, helped):
    def outside(method, score, **changes):
        return made_up.record(method, score, outside_data="photographs", **changes)

    records = [
        made_up.record("floor", 0.6),
        outside("start", 0.8, source=None),
        outside("start", 0.95, source=None, variant={"crop": 1}),
        outside("more", score, init={"method": "start", "variant": {}, "weights": "x"}),
    ]
    [row] = [row for row in bench.Results(records).pooled() if row["method"] == "more"]
    assert (row["over_floor"], row["beats_floor"]) == (pytest.approx(score - 0.8), helped == "yes")
    assert [row.cells[-1] for row in lay_out("", records).tables[-1].rows] == [helped]
    assert PublishedBoard.of("board", records).rivals == ["start"]


def test_the_untouched_encoder_is_the_rows_floor_with_a_paired_verdict():
    encoders.in_file("start.safetensors")
    start, settings = "timm:test_resnet@start.safetensors", {"init.input_size": 32, "epochs": 1}
    results = toys.run("simclr", init=start, settings=settings | {"continued.backbone_rate": 9}, seed=[0, 1])
    [gap] = bench.compare("simclr", start, results)
    [row] = [row for row in results.pooled() if row["method"] == "simclr"]
    assert (row["best_floor"], row["outside_data"], row["seeds"]) == (gap.b, "unknown data", 2)
    assert (row["over_floor"], row["over_floor_low"]) == (gap.difference, gap.low)
    [verdict] = lay_out("", results).tables[-1].rows
    assert verdict.cells[2:4] == [f"{100 * gap.score_b:.1f}", f"{100 * gap.score_a:.1f}"]
    assert verdict.cells[-1] == {gap.a: "yes", gap.b: "no, it harmed", None: "cannot tell"}[gap.better]
    command = next(record for record in results if record.init).provenance.command
    for part in (f"--init {start}", "--set init.input_size=32", "--set continued.backbone_rate=9"):
        assert part in command
    # Other settings of it are another row on the same board.
    both = bench.Results([*results, *toys.run("simclr", init=start, settings=settings)])
    assert len({row["board"] for row in both.pooled()}) == 1
    assert len({row["name"] for row in both.pooled() if row["method"] == "simclr"}) == 2


@pytest.mark.parametrize(("method", "kind"), [("dinov2", "registers"), ("simclr", "resnet")])
def test_the_export_loads_in_plain_timm_without_the_start(method, kind):
    name, settings = encoders.on_hub(kind)
    options = {"suite": toys.SUITE, "source": toys.TOY, "precision": "fp32"}
    bench.export_model(method, "out", init=name, settings=settings | ONE_STEP, **options)
    graph = toys.graph(method, init=name, settings=settings | ONE_STEP)
    wanted = features(graph, toys.steps(graph, Pretrain)[0])
    Path(kind).rename("gone")
    network = timm.create_model("local-dir:out", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    images = torch.stack([transform(toys.picture(number, number % 2, 40)) for number in range(4)])
    assert (network(images) - wanted).norm() < 0.05 * (wanted - wanted.mean(dim=0)).norm()
    assert json.loads(Path("out/config.json").read_text())["gcmae_bench"]["trained_on"] == [
        "unknown data",
        "toy",
    ]


def test_an_export_never_replaces_its_start():
    options = {"suite": toys.SUITE, "source": toys.TOY, "settings": ONE_STEP}
    bench.export_model("resnet-random", "model", **options)
    with pytest.raises(bench.BenchError, match="input"):
        bench.export_model("simclr", "model", init="model", overwrite=True, **options)


def test_with_a_source_it_adapts_and_tests_on_that_source():
    plan = make_plan("dinov2", None, None, toys.TOY, None, init="hf:lab/vit")
    assert (plan.suite_name, plan.targets, plan.protocols[0].name) == ("adapt", (toys.TOY,), "transfer")
    assert [spec.name for spec in plan.methods] == ["dinov2", "hf:lab/vit", "colour-histogram"]
    assert make_plan("dinov2", None, None, None, None, init="hf:lab/vit").suite_name == "demo"
