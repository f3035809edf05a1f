import json

import pytest
import torch

import toys

RUN = ("run", "--method", "gcmae", "--protocol", "transfer")
QUICK = (
    *RUN,
    "--suite",
    toys.SUITE,
    "--source",
    "synthetic-node",
    "--target",
    "synthetic-node",
    "--set",
    "epochs=1",
)


@pytest.mark.parametrize(
    ("arguments", "cause", "hint"),
    [
        (("--method", "gcmea"), "Unknown method 'gcmea'", "Did you mean 'gcmae'?"),
        (("--protocol", "tranfer"), "Unknown protocol", "Did you mean 'transfer'?"),
        (("--set", "epoch=1"), "Unknown --set key 'epoch'", "Did you mean 'epochs'?"),
        (("--set", "method.mask-ratio=0.7"), "Unknown --set key", "Did you mean 'method.mask_ratio'?"),
        (("--set", "method.mask_ratio=75"), "method.mask_ratio = '75'", "less than 1"),
        (("--eval", "fine-tune"), "Unknown evaluator", "Did you mean 'finetune'?"),
        (("--set", "epochs"), "has no value", "KEY=VALUE"),
        (("--suite", "small"), "pcam has not been added", "bench data add pcam PATH"),
        (("--device", "cuda"), "needs a GPU", "Use --device cpu"),
    ],
)
def test_a_mistake_exits_2_with_cause_and_hint(cli, monkeypatch, arguments, cause, hint):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    done = cli(*RUN, *arguments)
    assert (done.code, done.out) == (2, "")
    assert cause in done.err
    assert hint in done.err
    assert "Traceback" not in done.err


def test_a_run_prints_a_table_or_one_json_document(cli):
    table, records = cli(*QUICK), json.loads(cli(*QUICK, "--json").out)
    assert table.code == 0
    for text in ("SYNTHETIC", "in-domain", "vit-random", "resnet-random", "colour-histogram", "epochs=1"):
        assert text in table.out
    first = records[0]
    assert (first["schema"], first["method"], first["setting"]) == (6, "gcmae", {"evaluation": "probe"})
    assert first["metrics"].keys() == {
        "accuracy",
        "balanced_accuracy",
        "auc",
        "macro_f1",
        "calibration_error",
    }
    assert len(first["recall"]) == 2
    assert first["provenance"].keys() >= {
        "config",
        "data",
        "seed",
        "commit",
        "packages",
        "device",
        "precision",
    }
    assert f"{100 * first['metrics']['auc']['mean']:.1f}±" in table.out
    assert [record["source"] for record in records] == ["synthetic-node", None, None, None]


@pytest.mark.parametrize(
    ("kind", "name"),
    [("methods", "cs-co"), ("datasets", "pcam"), ("protocols", "transfer"), ("suites", "small-long")],
)
def test_list(cli, kind, name):
    assert name in cli("list", kind).out
    entries = json.loads(cli("list", kind, "--json").out)
    assert name in [entry["name"] for entry in entries]
    assert all(entry["description"] for entry in entries)


def test_data_info(cli):
    info = json.loads(cli("data", "info", "synthetic-colon", "--json").out)
    assert (info["tiles"], info["groups"], info["splits"]) == (864, 12, {"train": 648, "test": 216})
    assert info["classes"] == {"glands": 288, "stroma": 288, "tumour": 288}
