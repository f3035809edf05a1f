import json

import huggingface_hub
import pytest

import bench
import layouts
import toys
from bench.engine.needs import Estimator, Needs
from bench.interfaces.settings import Architecture
from bench.suites.suite import load_suite

CUT_DOWN = {"epochs": 1, "batch_size": 4, "repeats": 2, "vit.depth": 1, "vit.width": 24, "decoder.depth": 1}
CUT_DOWN |= {"decoder.width": 16, "resnet.width": 8, "resnet.depths": "1,1,1,1", "probe.cs": "1"}


def test_it_has_the_papers_settings():
    suite = load_suite("paper")[1]
    assert suite.architecture == Architecture()
    assert (suite.epochs, suite.batch_size, suite.repeats, suite.stain) == (80, 128, 10, None)
    assert not (suite.search.factors or suite.max_training_tiles or suite.max_test_tiles)


def test_a_dry_run_says_what_is_missing_and_neither_computes_nor_downloads(cli, home, monkeypatch):
    def cache_only(repository, name, local_files_only=False):
        if not local_files_only:
            pytest.exit("A dry run went to the hub.")
        raise huggingface_hub.errors.LocalEntryNotFoundError("")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", cache_only)
    monkeypatch.setattr(Estimator, "of", lambda *_: Needs())  # which takes a minute, and asks the machine
    done = cli("run", "--suite", "paper", "--dry-run")
    assert done.code == 2
    for text in (
        "bench data fetch camelyon16` (752.0 GB)",
        "bench data add breakhis PATH",
        "cs-co on nct-crc",
    ):
        assert text in done.out
    steps = json.loads(cli("run", "--suite", "paper", "--dry-run", "--json").out)
    assert [step["subject"] for step in steps if step["state"] != "to do"] == [
        "camelyon16",
        "nct-crc",
        "the target breakhis",
    ]
    assert not any(home.iterdir())


@pytest.mark.slow
def test_it_runs_on_miniatures_and_a_dry_run_follows_the_cache():
    def waiting(method, **more):
        steps = bench.dry_run(method, suite="paper", settings=CUT_DOWN | more)
        return [(step.step, step.subject) for step in steps if step.state != "cached"]

    for name, build in [
        ("camelyon16", layouts.camelyon16),
        ("nct-crc", layouts.nct_crc),
        ("breakhis", layouts.breakhis),
    ]:
        bench.add_dataset(name, build(name))
    stores, models = 3, 2 + 3  # gcmae on each source, and the floors
    assert len(waiting("gcmae")) == stores + models * (1 + 2 * stores)  # features and a probe for each store
    results = bench.run("gcmae", suite="paper", settings=CUT_DOWN, out=None)
    assert {(r.source, r.target): r.relation for r in results if r.source} == {
        ("camelyon16", "camelyon16"): "in-domain",
        ("camelyon16", "nct-crc"): "cross-disease",
        ("camelyon16", "breakhis"): "cross-dataset",
        ("nct-crc", "camelyon16"): "cross-disease",
        ("nct-crc", "nct-crc"): "in-domain",
        ("nct-crc", "breakhis"): "cross-disease",
    }
    assert not waiting("gcmae")
    assert {subject.split()[0] for _, subject in waiting("gcmae,mae")} == {"mae"}
    assert {step for step, _ in waiting("gcmae", repeats=3)} == {"probe"}


def test_a_suite_without_defaults_asks_for_a_method():
    with pytest.raises(bench.BenchError, match="No method is given"):
        bench.run(protocol="transfer", suite=toys.SUITE)
