import sys
import textwrap
from pathlib import Path

import pytest

import bench
from bench import codehash
from bench.codehash import code_digest, own_files
from bench.plugin_files import execute
from bench.registry import METHODS
from bench.training.loop import train


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("stains", None)


def loaded(site, text="AREA = 0.2", version="1.0", **metadata):
    """A method that imports the library `stains` from the folder `site`."""
    info = Path(site, f"stains-{version}.dist-info")
    info.mkdir(parents=True)
    Path(site, "stains").mkdir()
    Path(site, "stains/__init__.py").write_text(text)
    files = {"METADATA": f"Name: stains\nVersion: {version}\n"}
    files["RECORD"] = f"stains/__init__.py,sha256={text.encode().hex()},10\n"
    for name, content in (files | metadata).items():
        (info / name).write_text(content)
    sys.modules.pop("stains", None)
    sys.path.insert(0, str(Path(site).absolute()))
    if not Path("mine.py").exists():
        file = bench.new_method("mine")
        file.write_text("import stains\n" + file.read_text())
    return METHODS.get("./mine.py")


def test_a_library_that_pip_put_in_any_folder_counts_by_its_version():
    first = loaded("a")
    assert "stains" not in own_files(first)
    assert code_digest(first) == code_digest(loaded("b", "AREA = 0.3"))
    assert code_digest(first) != code_digest(loaded("c", version="1.1"))


@pytest.mark.parametrize(
    "metadata",
    [{"RECORD": "__editable__.stains.pth,,\n"}, {"direct_url.json": '{"url": "file:///x", "dir_info": {}}'}],
    ids=["editable", "from a folder"],
)
def test_a_library_of_one_s_own_changes_without_a_new_version(metadata):
    assert code_digest(loaded("a", **metadata)) != code_digest(loaded("b", "AREA = 0.3", **metadata))


HEADER = """
import typing
from typing import TYPE_CHECKING

from bench.errors import BenchError, unknown
from bench.progress import note

def step(x, queue):
"""


def hash_of(body):
    Path("steps.py").write_text(HEADER + textwrap.indent(body, "    "))
    return code_digest(execute(Path("steps.py")).step)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("raise BenchError('It is bad.')", "raise BenchError(f'{x.name!r} has {len(queue):,} faults.')"),
        ("raise ValueError('too ' + x)", "raise ValueError('far too ' + x)"),
        ("raise OSError(f'a {queue.pop()}')", "raise OSError(f'{queue.pop()} is the last')"),
        ("raise BenchError('a b' if x else 'c d')", "raise BenchError('e f')"),
        ("raise unknown('colour', x, queue)", "raise unknown('stain', x, queue)"),
        ("return BenchError('It is bad.')", "return BenchError('It is worse.')"),
        ("hint = 'Use less.'\nnote(f'Bad. {hint}')", "hint = 'Use more.'\nnote(f'Bad. {hint}')"),
        ("note('Starting')", "note(f'Starting {x}')"),
        ("assert x, 'x is empty'", "assert x, f'{x} is missing'"),
        ("pass", "if TYPE_CHECKING:\n    import numpy"),
        ("x = 1", "if typing.TYPE_CHECKING:\n    import numpy\nelse:\n    x = 1"),
    ],
)
def test_wording_and_type_checking_do_not_count(before, after):
    assert hash_of(before) == hash_of(after)


@pytest.mark.parametrize(
    ("template", "before", "after"),
    [
        ("if x > {}:\n    raise BenchError('It is bad.')", "1", "2"),
        ("assert x > {}, 'It is bad.'", "1", "2"),
        ("raise {}('It is bad.')", "BenchError", "KeyError"),
        ("raise StopIteration({})", "0.5", "0.6"),
        ("raise StopIteration({})", "x", "queue"),
        ("raise LookupError('{}')", "mean", "cls"),
        ("raise BenchError(f'It is {}')", "{x}", "{queue.pop()}"),
        ("note(f'It is {}')", "{x}", "{queue.pop()}"),
        ("note(f'It is {}')", "{len(x)}", "{len(queue.pop())}"),
        ("note(f'It is {{(x := {})}}')", "1", "2"),
        ("note = queue.append\nnote('{}')", "a b", "a c"),
        ("hint = '{}'\nnote(hint)\nreturn hint", "a b", "a c"),
        ("hint = '{}'\nreturn locals()", "a b", "a c"),
        ("global hint\nhint = '{}'", "a b", "a c"),
        ("class Config:\n    mode = '{}'\nreturn Config", "a b", "a c"),
        ("x.note('{}')", "a b", "a c"),
        ("return '{}'", "a b", "a c"),
        ("if TYPE_CHECKING:\n    pass\nelse:\n    x = {}", "1", "2"),
        ("if not TYPE_CHECKING:\n    x = {}", "1", "2"),
        ("TYPE_CHECKING = True\nif TYPE_CHECKING:\n    x = {}", "1", "2"),
        ("try:\n    raise OSError('{}')\nexcept OSError as error:\n    x = 'b' in str(error)", "a b", "a c"),
    ],
)
def test_whatever_can_move_a_number_counts(template, before, after):
    assert hash_of(template.format(before)) != hash_of(template.format(after))


@pytest.mark.parametrize(("guard", "counts"), [("if TYPE_CHECKING", False), ("def later()", True)])
def test_a_file_counts_only_if_its_import_can_run(guard, counts):
    hashes = set()
    for area in (0.2, 0.55):
        Path(f"areas_{counts}.py").write_text(f"AREA = {area}")
        Path("steps.py").write_text(f"{HEADER}    pass\n{guard}:\n    import areas_{counts}")
        hashes.add(code_digest(execute(Path("steps.py")).step))
    assert len(hashes) == (2 if counts else 1)


def test_the_engine_is_not_followed_and_other_parts_of_bench_are():
    Path("steps.py").write_text("from bench import Encoder, Study\ndef step(): pass")
    assert {name for name in own_files(execute(Path("steps.py")).step) if name.startswith("bench.")} == {
        "bench.interfaces.encoder"
    }
    assert bench.Study.__module__ in own_files(bench.Study)


def test_bench_s_own_code_is_walked_once(monkeypatch):
    first = code_digest(train)
    monkeypatch.delattr(codehash, "_parts")
    assert code_digest(train) == first
