import gzip
import json
import socket
import statistics
from pathlib import Path

import pytest

import bench
import toys
from bench.results.boards import boards, titled
from bench.results.files import write_record
from bench.results.record import Metric
from made_up import record as made_up
from made_up import saved

OTHER = {"balanced_accuracy": Metric.of([0.1]).model_dump()}


@pytest.fixture
def results():
    return toys.run(toys.Linear, out="results")


def altered(record, provenance=None, **changes):
    return record.model_copy(update=changes | {"provenance": record.provenance.model_copy(update=provenance)})


def test_records_come_back_whole_and_hold_no_path(results, home, tmp_path):
    read = bench.read_results("results")
    assert {r.method: r.to_json() for r in read} == {r.method: r.to_json() for r in results}
    text = "".join(file.read_text() for file in Path("results").glob("*.json"))
    assert not any(str(place) in text for place in (home, tmp_path, Path(toys.SUITE).parent))
    assert f'"{socket.gethostname()}"' not in text
    assert read.to_frame().set_index("method").loc["linear", "auc"] == results[0].metrics["auc"].mean


def test_stored_predictions_give_the_scores(results):
    for record in bench.read_results("results"):
        right, accuracy = record.predictions.label == record.predictions.predicted, record.metrics["accuracy"]
        values = [right[record.predictions.repeat == repeat].mean() for repeat in range(2)]
        assert list(accuracy.values) == pytest.approx(values)
        assert (accuracy.mean, accuracy.std) == pytest.approx(
            (statistics.mean(values), statistics.stdev(values))
        )


def test_an_undefined_score_is_null():
    assert Metric.of([None, 0.5]).model_dump() == {"mean": 0.5, "std": None, "values": (None, 0.5)}
    assert Metric.of([None]).mean is None


def test_rows_share_a_board_only_under_equal_conditions(results):
    first = results[0]
    config, data = first.provenance.config, first.provenance.data
    for other in [
        altered(first, suite="other"),
        altered(first, protocol_version=first.protocol_version + 1),
        altered(first, {"config": config | {"suite": config["suite"] | {"epochs": 9}}}),
        altered(first, {"data": data | {"target": "x"}}),
        altered(first, {"data": data | {"source": "x"}}),
    ]:
        assert len(boards([first, other])) == len(titled([first, other])) == 2
    assert len(boards([*results, altered(first, {"seed": 1})])) == 1


def test_a_title_says_what_sets_its_board_apart(results):
    config = results[0].provenance.config
    longer = altered(results[0], {"config": config | {"suite": config["suite"] | {"epochs": 9}}})
    titles = bench.Results([results[0], longer]).to_frame()["board"]
    assert [title.split()[-1] for title in titles] == ["(epochs=2)", "(epochs=9)"]


def test_a_name_stays_text_in_file_names(results):
    assert write_record(Path("odd"), altered(results[0], method="../a|<b>*\n[x](y)")).parent == Path("odd")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"schema": 99}, "Upgrade"),
        ({"cost": None}, "damaged record"),
        ({"metrics": OTHER}, "different scores"),
    ],
)
def test_a_bad_record_is_named(results, change, message):
    Path("results/zz.json").write_text(json.dumps(results[0].to_json() | change))
    with pytest.raises(bench.BenchError, match=rf"zz\.json.*{message}"):
        bench.read_results("results")


def test_an_export_among_the_results_is_no_record(results):
    bench.export_model("vit-random", "results/model", suite=toys.SUITE, source=toys.TOY, device="cpu")
    assert len(bench.read_results("results")) == len(results)


def test_other_files_among_the_results_are_no_records():
    saved([made_up("x", 0.6)])
    others = {
        "notes.json": b'{"schema": "mine", "method": "x", "metrics": {"auc": 0.9}}',
        "list.json": b"[1, 2]",
        "commented.json": b"// my settings\n{}",
        "empty.json": b"",
        "log.jsonl.gz": gzip.compress(b'{"loss": 1}\n'),
    }
    for name, content in others.items():
        Path("results", name).write_bytes(content)
    Path("results/folder.json").mkdir()
    assert [record.method for record in bench.read_results("results")] == ["x"]


@pytest.mark.parametrize("content", [b"", b"{}", b"\0" * 99])
def test_a_record_of_which_only_the_name_is_left_is_named(content):
    [path] = saved([made_up("x", 0.6)])
    path.write_bytes(content)
    with pytest.raises(bench.BenchError, match=path.name):
        bench.read_results("results")


@pytest.mark.parametrize(
    "damage",
    [
        lambda one: json.dumps(one)[:20],
        lambda one: json.dumps(one, sort_keys=True)[:-1],
        lambda one: json.dumps({key: one[key] for key in one if key != "schema"}),
        lambda one: json.dumps({"schema": 2}),
    ],
    ids=["cut short", "sorted and cut short", "no schema", "newer"],
)
def test_a_damaged_record_is_named_under_any_name(damage):
    saved([made_up("x", 0.6)])
    Path("results/best.json").write_text(damage(made_up("y", 0.7).to_json()))
    with pytest.raises(bench.BenchError, match=r"best\.json"):
        bench.read_results("results")
