import pytest
import torch

import toys
from bench.results.tables import lay_out

pytestmark = pytest.mark.usefixtures("one_floor")


def scores(results):
    return [(record.method, record.metrics, record.provenance.weights) for record in results]


def test_a_rerun_computes_nothing(capsys):
    first = toys.run("gcmae")
    assert "Pretraining gcmae" in capsys.readouterr().err
    assert [record.to_json() for record in toys.run("gcmae")] == [record.to_json() for record in first]
    assert capsys.readouterr().err.splitlines()[1:] == []  # after the device's name


@pytest.mark.parametrize(
    ("options", "trains"),
    [
        ({"settings": {"epochs": 1}}, True),
        ({"settings": {"method.learning_rate": 0.1}}, True),
        ({"seed": 1}, True),
        ({"precision": "bf16"}, True),
        (dict.fromkeys(["source", "target"], toys.dataset("toy", toys.samples(seed=1))), True),
        ({"settings": {"repeats": 3}}, False),
        ({"target": toys.dataset("other", toys.samples(seed=1))}, False),
    ],
)
def test_what_trains_anew(options, trains):
    method, seen = toys.spy()
    toys.run(method)
    seen.clear()
    toys.run(method, **options)
    assert bool(seen) == trains


def test_one_seed_gives_equal_scores_in_separate_homes_and_leaves_the_generator_alone(monkeypatch, tmp_path):
    state = torch.get_rng_state()
    first = toys.run("gcmae,mae")
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(123)
    monkeypatch.setenv("BENCH_HOME", str(tmp_path / "other"))
    assert sorted(scores(toys.run("mae,gcmae")), key=str) == sorted(scores(first), key=str)


def test_zero_epochs_scores_the_untrained_backbone():
    method, seen = toys.spy()
    record = toys.record_of(toys.run(method, settings={"epochs": 0, "search.factors": [1, 2]}), "spy")
    assert (seen, record.cost.steps, record.provenance.changes["epochs"]) == ([], 0, 0)


def test_a_collapsed_encoder_is_flagged():
    def collapse(self, progress):
        self.network[2].weight.zero_()

    results = toys.run([toys.spy(after_step=collapse)[0], toys.Linear])
    assert [record.method for record in results if record.collapsed] == ["spy"]
    assert "spy COLLAPSED" in str(lay_out("", results).tables[0].rows)
