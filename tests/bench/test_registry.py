import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import bench
from bench.errors import ImportFailed
from bench.interfaces.plugin import Plugin
from bench.plugin_index import Entry
from bench.registry import DATASETS, METHODS, PROTOCOLS, Registry

HEAVY = {"lightly", "lightning_fabric", "timm", "torch._dynamo", "torchvision", "transformers"}


def modules_after(script):
    """In a fresh interpreter."""
    script += "\nimport json, sys; print(json.dumps(list(sys.modules)))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(json.loads(done.stdout.splitlines()[-1]))


@pytest.mark.parametrize("registry", [METHODS, DATASETS, PROTOCOLS], ids=lambda registry: registry.kind)
def test_the_index_says_what_importing_does(registry):
    def facts(entry):
        get = entry.attributes.get
        listed = bool(get("stages", True)), bool(get("floor")), get("version")
        return entry.module, entry.class_name, entry.summary, listed

    imported = {
        plugin.name: Entry.of(plugin)
        for file in Path(bench.__file__).parents[1].glob(f"{registry.kind}s/[!_]*.py")
        for plugin in vars(import_module(f"{registry.group}.{file.stem}")).values()
        if isinstance(plugin, type) and "name" in vars(plugin) and issubclass(plugin, Plugin)
    }
    assert registry.index.unreadable == []
    assert {name: facts(entry) for name, entry in registry.index.entries.items()} == {
        name: facts(entry) for name, entry in imported.items()
    }


def test_listing_a_new_method_and_a_mistyped_name_need_no_torch():
    script = """
from contextlib import suppress
from bench import BenchError, registry
from bench.cli import main

for command in ("list methods", "list protocols", "list datasets", "list suites", "new method mine"):
    try:
        main(command.split())
    except SystemExit as stop:
        assert not stop.code
for known in (registry.METHODS, registry.PROTOCOLS, registry.DATASETS):
    with suppress(BenchError):
        known.require_known("mistyped")
"""
    assert not modules_after(script) & {"torch", "pandas", "scipy", "sklearn"}


def test_a_method_and_the_floors_import_only_their_files_and_nothing_heavy():
    modules = modules_after("from bench.registry import METHODS; METHODS.find('gcmae'); METHODS.floors")
    files = {name.removeprefix("bench.methods.") for name in modules if name.startswith("bench.methods.")}
    assert files == {"gcmae", "mae", "colour_histogram", "untrained"}
    assert not modules & HEAVY


def test_the_floors():
    assert [floor.name for floor in METHODS.floors] == ["colour-histogram", "resnet-random", "vit-random"]


@pytest.mark.parametrize("text", ["mae", "MAE", "all", "./none.py", "hf:some/repo", "TIMM:resnet18"])
def test_names_files_and_families_are_known(text):
    METHODS.require_known(text)


@pytest.mark.parametrize(
    ("registry", "text"),
    [(METHODS, "gcmea"), (METHODS, "hf:"), (METHODS, "hff:x"), (PROTOCOLS, "transfr"), (DATASETS, "pcan")],
)
def test_a_mistyped_name_gets_the_error_of_find(registry, text):
    with pytest.raises(bench.BenchError) as early:
        registry.require_known(text)
    with pytest.raises(bench.BenchError) as late:
        registry.find(text)
    assert str(early.value) == str(late.value)


@pytest.fixture
def registry_of(monkeypatch, tmp_path):
    """A registry whose built-in files have these texts."""

    def make(**texts):
        for module, text in texts.items():
            Path(f"{module}.py").write_text(f"import bench\n{text}")
        made.extend(texts)
        monkeypatch.syspath_prepend(tmp_path)
        return Registry("method", modules=list(texts))

    made = []
    yield make
    for module in made:
        sys.modules.pop(module, None)


def method(name):
    return f"@bench.register({name})\nclass Mine(bench.Method): pass\n"


def test_given_modules_are_imported_one_at_a_time(registry_of):
    registry = registry_of(first=method("'a'"), second=method("'b'"))
    assert (registry.names, "first" in sys.modules) == (["a", "b"], False)
    assert (registry.get("a").__module__, "second" in sys.modules) == ("first", False)


def test_a_computed_name_is_found_by_importing(registry_of):
    registry = registry_of(first=method("'a' + 'b'"))
    assert (registry.names, registry.get("ab").__module__) == (["ab"], "first")


def test_broken_built_ins_leave_the_others(registry_of):
    registry = registry_of(
        first=method("'a'"), twin=method("'a'"), garbled="def (", lacking="import no_such\n" + method("'b'")
    )
    with pytest.raises(ImportFailed, match="no_such"):
        registry.find("b")
    assert {name: plugin.__module__ for name, plugin in registry.installed.items()} == {"a": "first"}
    assert registry.broken.keys() == {"twin", "garbled", "lacking"}
