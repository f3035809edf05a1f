import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import bench
from bench.cache import cached, digest
from bench.training.checkpoint import Checkpoint, load_checkpoint, save_checkpoint


@pytest.fixture
def builds():
    return []


@pytest.fixture
def build(builds):
    def build(folder):
        builds.append(sorted(file.name for file in folder.iterdir()))
        time.sleep(0.05)
        (folder / "out").write_text("whole")

    return build


def test_the_key_is_the_inputs_in_any_order(build, builds):
    first = cached("step", {"a": 1, "b": 2}, build)
    assert cached("step", {"b": 2, "a": 1}, build) == first != cached("step", {"a": 2, "b": 1}, build)
    assert len(builds) == 2


def test_simultaneous_callers_build_once(build, builds):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: (cached("step", {}, build) / "out").read_text(), range(4))) == {"whole"}
    assert len(builds) == 1


@pytest.mark.parametrize("resumes", [False, True])
def test_an_interrupted_step_is_never_served(build, builds, resumes):
    def interrupted(folder):
        (folder / "out").write_text("ha")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached("step", {}, interrupted, resumes=resumes)
    assert (cached("step", {}, build, resumes=resumes) / "out").read_text() == "whole"
    assert builds == [["out"] * resumes]


@pytest.mark.parametrize("damage", ["wh", "whale"])
def test_a_damaged_entry_is_built_again(build, damage):
    (cached("step", {}, build) / "out").write_text(damage)
    assert (cached("step", {}, build) / "out").read_text() == "whole"


def test_damage_that_keeps_the_size_and_the_date_is_noticed(build):
    file = cached("probe", {}, build) / "out"
    file.write_text("whale")
    assert [entry.state for entry in bench.cache_entries()] == ["damaged"]
    os.utime(file, (0, 0))
    assert (cached("probe", {}, build) / "out").read_text() == "whole"


def test_an_entry_of_the_first_format_is_kept_and_guarded_from_then_on(home, build, builds):
    entry = home / "cache/step" / digest([1, {}])
    entry.mkdir(parents=True)
    (entry / "out").write_text("older")
    (entry / "entry.json").write_text('{"format": 1, "subject": "", "inputs": {}, "files": {"out": 5}}')
    assert (cached("step", {}, build), builds) == (entry, [])
    (entry / "out").write_text("other")
    assert (cached("step", {}, build) / "out").read_text() == "whole"


def test_a_checkpoint_with_a_changed_byte_is_not_resumed():
    path, weight = Path("checkpoint.pt"), torch.ones(1000)
    save_checkpoint(path, Checkpoint(1, 0.0, [], {"weight": weight}, {}, {}))
    assert load_checkpoint(path).step == 1
    path.write_bytes(path.read_bytes().replace(weight.numpy().tobytes(), bytes(4000)))
    assert load_checkpoint(path) is None
