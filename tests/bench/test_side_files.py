"""Files that a method reads without naming them in a `Path` setting."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import bench
import toys

METHOD = """
from functools import cache
from pathlib import Path
import numpy as np
import os, torch, bench, toys
from safetensors.torch import load_file
HERE = Path(__file__).parent
{before}
@bench.register("mine")
class Mine(toys.Linear):
    @bench.per_tile
    def losses(self, views, batch):
        return {{"error": {scale} * super().losses(views, batch)["error"]}}

    def encoder(self):
        encoder = super().encoder()
        encoder.register_forward_hook(lambda module, tiles, features: {features})
        return encoder
{after}
"""
READ = 'float(Path("scale.txt").read_text())'


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    toys.keep_floors(monkeypatch)


def write(scale="1", before="", after="", features="features", folder="."):
    Path(folder, "mine.py").write_text(METHOD.format(**locals()))


def run(value, folder=".", **options):
    Path(folder, "scale.txt").write_text(str(value))
    save_file({"scale": torch.tensor(float(value))}, Path(folder, "scale.safetensors"))
    Path(folder, "parts").mkdir(exist_ok=True)
    for part in range(9):
        Path(folder, "parts", str(part)).unlink(missing_ok=True)
    for part in range(value):
        Path(folder, "parts", str(part)).touch()
    [record] = toys.run(f"{folder}/mine.py", **options)
    return record


@pytest.mark.parametrize(
    "code",
    [
        {"scale": READ},
        {"scale": 'float(np.loadtxt(HERE / "scale.txt"))'},
        {"scale": 'load_file(HERE / "scale.safetensors")["scale"]'},
        {"scale": 'len(list(Path("parts").glob("*")))'},
        {"scale": "SCALE", "before": f"SCALE = {READ}"},
        {"scale": "SCALE", "after": f"SCALE = {READ}"},
    ],
    ids=["open", "numpy", "safetensors", "listing", "on import", "after the class"],
)
def test_an_edit_trains_anew_and_undoing_it_trains_nothing(code, home):
    write(**code)
    first, second, third = (run(value).provenance for value in (1, 5, 1))
    assert first.weights != second.weights
    assert first.code != second.code
    assert first == third
    assert len(toys.entries(home, "pretraining")) == 2
    shutil.rmtree(home / "cache")
    assert run(5).provenance == second


def test_a_file_that_only_the_first_trial_of_a_search_reads_counts_for_the_final_run():
    write("scale()", before=f"scale = cache(lambda: {READ})")
    assert len({run(value, settings={"search.factors": [1]}).provenance.weights for value in (1, 5)}) == 2


def test_a_file_that_only_the_encoder_reads_gives_new_features(home):
    write(features=f"features[:, : int({READ})]")
    first = run(1)
    shutil.rmtree(home / "cache/pretraining")
    assert run(3).metrics != first.metrics == run(1).metrics


def test_a_copy_of_the_method_s_folder_reads_its_own_file():
    for folder in "ab":
        Path(folder).mkdir()
        write('float((HERE / "scale.txt").read_text())', folder=folder)
    assert run(1, "a").provenance.weights != run(5, "b").provenance.weights


def test_a_run_that_diverged_is_tried_again_after_an_edit():
    write(f"1e30 ** ({READ} - 1)")
    with pytest.raises(bench.RunFailed):
        run(2)
    assert run(1).metrics


def test_a_file_that_the_method_writes_is_no_input(home):
    write(
        '(Path("log").write_text(str(np.random.default_rng().random())) > 0) * bool(Path("log").read_text())'
    )
    assert run(1).provenance.code == run(1, seed=1).provenance.code == run(1).provenance.code
    assert len(toys.entries(home, "pretraining")) == 2


@pytest.mark.parametrize(
    "code",
    [
        {"scale": f'({READ} if Path("scale.txt").exists() else 1)'},
        {"scale": f'({READ} if (HERE / "scale.txt").is_file() else 1)'},
        {"scale": f'({READ} if os.path.isfile("scale.txt") else 1)'},
        {"scale": 'max(1, len(list(Path("parts").glob("*"))))'},
    ],
    ids=["exists", "is_file", "os.path", "listing"],
)
def test_a_file_that_was_looked_for_in_vain_trains_anew_once_it_is_there(code, home):
    write(**code)
    stat = os.stat
    [first], [again] = toys.run("./mine.py"), toys.run("./mine.py")
    assert first.provenance == again.provenance
    assert run(5).provenance.weights != first.provenance.weights
    assert len(toys.entries(home, "pretraining")) == 2
    assert os.stat is stat


@pytest.mark.parametrize("make", ['Path("own").mkdir()', 'torch.save(1, "own")', 'Path("own").touch()'])
def test_a_file_that_the_method_makes_when_it_finds_none_is_no_input(make, home):
    write(f'(Path("own").exists() or {make} or 1)')
    assert run(1).provenance == run(1).provenance
    assert len(toys.entries(home, "pretraining")) == 1


def test_a_look_that_only_the_first_trial_of_a_search_takes_counts_for_the_final_run():
    write("scale()", before=f'scale = cache(lambda: {READ} if Path("scale.txt").exists() else 1)')
    [first] = toys.run("./mine.py", settings={"search.factors": [1]})
    assert run(5, settings={"search.factors": [1]}).provenance.weights != first.provenance.weights


def test_seeds_that_miss_different_numbers_of_files_have_one_code():
    write('(any(Path(f"start-{n}").exists() for n in range(1 + torch.initial_seed() % 50)) or 1)')
    assert run(1).provenance.code == run(1, seed=1).provenance.code


def test_what_a_library_looks_for_is_no_input(home):
    write('(shutil.which("tool", path=".") is None or 1)', before="import shutil")
    first = run(1)
    Path("tool").touch()
    assert run(1).provenance == first.provenance
    assert len(toys.entries(home, "pretraining")) == 1


def test_what_the_workers_of_a_shared_pretraining_read_counts(forked, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(toys.__file__).parent))
    write(READ)
    assert run(1, devices=2).provenance.code != run(5).provenance.code
    assert run(5).provenance.weights != run(1).provenance.weights
