"""What a protocol of one's own may get wrong, and what a fraction of the labels may see."""

import dataclasses

import pytest

import bench
import toys
from bench.engine.plan import make_plan
from bench.registry import METHODS
from bench.steps.pretrain import Pretrain
from bench.tiles.splits import with_fewer_labels

pytestmark = pytest.mark.usefixtures("one_floor")
SEARCH = {"search.factors": [1, 4, 16], "search.length": 0.5}


def sweeping(key, values, setting=lambda value: None, sweep=None):
    def run(self, study):
        for value in values:
            model = study.pretrain(study.sources[0], **{key: value})
            for evaluation in study.evaluate(model, study.targets[0]):
                yield study.record(model, study.targets[0], evaluation, setting(value))

    return bench.register("mine")(type("Mine", (bench.Protocol,), {"version": 1, "run": run, "sweep": sweep}))


def failure(method, protocol, **options):
    with pytest.raises(bench.RunFailed) as stop:
        toys.run(method, protocol=protocol, **options)
    error = stop.value.failures[f"{method.name} under mine"]
    assert isinstance(error, bench.BenchError)
    steps = bench.dry_run(method, protocol, suite=toys.SUITE, source=toys.TOY, target=toys.TOY)
    assert str(error) in [step.advice for step in steps if step.state == "fails"]
    return str(error)


def test_a_misspelt_key_stops_before_any_training_and_names_the_nearest():
    method, seen = toys.spy()
    assert "'learning_rate'" in failure(method, sweeping("learnig_rate", [0.1, 0.2]), settings=SEARCH)
    assert not seen


@pytest.mark.parametrize("sweep", [None, bench.Sweep(across="learning_rate")])
def test_without_a_setting_the_model_s_settings_label_the_record(sweep):
    toys.run(toys.Linear, protocol=sweeping("learning_rate", [0.1, 0.2], sweep=sweep), out="results")
    saved = bench.read_results("results")
    for method in ("linear", "colour-histogram"):
        assert sorted(r.setting["learning_rate"] for r in saved if r.method == method) == [0.1, 0.2]


@pytest.mark.parametrize("labels", [("a", "a"), (1, "1")])
def test_two_records_never_share_a_cell(labels):
    protocol = sweeping("learning_rate", [0.1, 0.2], lambda value: {"kind": labels[value > 0.1]})
    failure(toys.Linear, protocol, out="results")
    [kept] = [record for record in bench.read_results("results") if record.method == "linear"]
    assert kept.provenance.config["method"]["learning_rate"] == 0.1


def test_a_setting_must_have_the_key_of_the_sweep():
    sweep = bench.Sweep(across="rate")
    failure(toys.Linear, sweeping("learning_rate", [0.1], lambda value: {"rat": value}, sweep))


@bench.register("mine")
class FewLabels(bench.Protocol):
    version = 1

    def run(self, study):
        for model, target in study.pairs():
            for evaluation in study.evaluate(model, target, 0.2):
                yield study.record(model, target, evaluation)


@pytest.mark.parametrize("protocol", ["data-fraction", FewLabels])
@pytest.mark.parametrize("relation", ["itself", "copy", "cohort"])
def test_a_fraction_has_the_learning_rate_that_needs_no_labels(protocol, relation):
    source = toys.dataset("toy", cohort="ours")
    kin = toys.dataset("kin", toys.samples(seed=2), cohort="ours")
    target = {"itself": source, "copy": toys.dataset("copy"), "cohort": kin}[relation]
    few = toys.run(toys.Linear, source, target, protocol, settings=SEARCH)[0]
    given = toys.run(toys.Linear, source, target, protocol, settings={"method.learning_rate": 0.04})[0]
    assert few.provenance.search is None
    assert few.provenance.config["method"]["learning_rate"] == 0.04
    assert (few.provenance.weights, few.metrics) == (given.provenance.weights, given.metrics)


def test_all_labels_and_other_datasets_keep_the_search():
    other = toys.dataset("other", toys.samples(seed=1))
    settings = SEARCH | {"protocol.fractions": "0.5,1"}
    results = toys.run(toys.Linear, target=[toys.TOY, other], protocol="data-fraction", settings=settings)
    searched = {(r.target, r.setting["fraction"]) for r in results if r.provenance.search}
    assert searched == {("toy", 1), ("other", 0.5), ("other", 1)}


def test_no_choice_moves_with_labels_that_the_cell_lacks(monkeypatch):
    """The cell has the first two tiles of each training slide. The labels of the others are turned round."""

    def first_two(manifest, draws, fraction, seed):
        def cut(rows):
            return rows[[origin.split("/")[1] in "01" for origin in manifest.origins[rows]]]

        fewer = [dataclasses.replace(d, train=cut(d.train), validation=cut(d.validation)) for d in draws]
        return with_fewer_labels(manifest, fewer, 1, seed)

    def turned(sample):
        group, tile = map(int, sample.origin.split("/"))
        label = toys.INFO.classes[(tile + 1) % 2]
        return dataclasses.replace(sample, label=label) if group >= 2 and tile >= 2 else sample

    monkeypatch.setattr("bench.steps.splits.with_fewer_labels", first_two)
    found = []
    for listed in (toys.samples(), list(map(turned, toys.samples()))):
        data = toys.dataset("toy", listed)
        results = toys.run(toys.Linear, data, data, FewLabels, settings=SEARCH, evaluation="all")
        found.append([(r.chosen, r.metrics, r.provenance.config, r.provenance.search) for r in results])
    assert found[0] == found[1]


def test_an_encoder_that_was_trained_on_the_labels_gets_no_fraction_under_any_protocol():
    assert toys.run(toys.spy(supervised=True)[0], protocol=FewLabels) == []


def test_the_pretraining_without_labels_is_a_job_of_its_own():
    planned = toys.graph(toys.Linear, protocol="data-fraction", settings=SEARCH)
    assert [(one.lr is None, one.config.learning_rate) for one in toys.steps(planned, Pretrain)] == [
        (True, 0.04),
        (False, 0.01),
    ]


def test_a_subclass_gets_the_suite_s_settings_of_its_parent_but_keeps_its_own_defaults():
    dino = METHODS.get("dino")

    @bench.register("mine")
    class Mine(dino):
        class Config(dino.Config):
            local_crops: int = 4

    plan = make_plan(Mine, "transfer", toys.SUITE, toys.TOY, toys.TOY, {}, 0)
    assert (plan.methods[0].config.prototypes, plan.methods[0].config.local_crops) == (32, 4)
    assert plan.methods[0].variant == {"prototypes": 32}
