import json
import shlex
import shutil
from pathlib import Path

import pytest

import bench
import toys


@pytest.mark.slow
def test_a_record_s_command_makes_it_again_and_holds_no_folder(cli, tmp_path, monkeypatch):
    toys.keep_floors(monkeypatch, "colour-histogram")
    shutil.copy(toys.SUITE, "my suite.toml")
    settings = {
        "epochs": 1,
        "probe.cs": [0.1, 1],
        "protocol.fractions": (0.5,),
        "method.learning_rate": 0.002,
    }
    results = bench.run(
        bench.new_method("mine").absolute(),
        "data-fraction",
        suite=tmp_path / "my suite.toml",
        source="synthetic-node",
        target="synthetic-colon",
        evaluation="knn",
        settings=settings,
        seed=3,
    )
    assert [record.method for record in results] == ["mine", "colour-histogram"]
    for record in results:
        words = shlex.split(record.provenance.command)
        assert str(tmp_path) not in record.provenance.command
        [again, *_] = json.loads(cli(*words[1:], "--json").out)
        assert again == record.to_json()
    assert "method." not in results[1].provenance.command


def test_a_file_in_a_setting_stands_by_its_name(tmp_path):
    class Reading(toys.Linear):
        class Config(toys.Linear.Config):
            table: Path | None = None

    (tmp_path / "table.txt").touch()
    record = toys.run(bench.register("reading")(Reading), settings={"method.table": tmp_path / "table.txt"})[
        0
    ]
    assert record.provenance.command.endswith("--set method.table=table.txt")
