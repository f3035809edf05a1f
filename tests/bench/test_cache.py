import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.cache import cached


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


def test_a_truncated_entry_is_built_again(build):
    (cached("step", {}, build) / "out").write_text("wh")
    assert (cached("step", {}, build) / "out").read_text() == "whole"
