"""The rules that keep imports pointing one way."""

import ast
import re
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import bench
from bench.registry import DATASETS, METHODS, PROTOCOLS

ROOT = Path(__file__).parents[1]
FOLDERS = ("methods", "datasets", "protocols")
LAYERS = (
    "cli",
    "maintenance",
    "checking",
    "publishing",
    "review",
    "deployment",
    "engine",
    "steps",
    "results",
    "evaluation",
    "training",
    "transforms",
    "downloads",
    "slides",
    "tiles",
    "interfaces",
)


def trees(*folders):
    files = [file for folder in folders for file in sorted((ROOT / folder).rglob("*.py"))]
    assert files
    return [(file.relative_to(ROOT), ast.parse(file.read_text(encoding="utf-8"))) for file in files]


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (
                "." * node.level + f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names
            )


def test_nothing_imports_a_plug_in_folder_but_its_own_files():
    for file, tree in trees("bench", *FOLDERS):
        for name in imports(tree):
            assert not re.match(rf"(bench\.)?({'|'.join(FOLDERS)})\b|\.\.", name), (file, name)


def test_plug_ins_use_neither_the_engine_nor_private_names():
    for file, tree in trees(*FOLDERS):
        for name in imports(tree):
            assert not re.match(r"bench\.(engine|deployment|cli|registry|cache)\b|bench.*\._", name), (
                file,
                name,
            )


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_down(layer):
    above = LAYERS[: LAYERS.index(layer)]
    for file, tree in trees(f"bench/{layer}"):
        statements = (node for node in running(tree) if isinstance(node, ast.Import | ast.ImportFrom))
        for name in (name for node in statements for name in imports(node)):
            if layer != "steps" or not name.startswith(("bench.engine.step.", "bench.engine.distributed.")):
                assert not any(name.startswith(f"bench.{higher}.") for higher in above), (file, name)


def running(node):
    """The nodes outside `if TYPE_CHECKING:` blocks."""
    yield node
    skipped = node.body if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING" else []
    for child in ast.iter_child_nodes(node):
        if child not in skipped:
            yield from running(child)


def test_imports_have_no_cycle():
    """Those inside functions count too, and so does the use of an export such as `bench.run`."""
    modules = {
        ".".join(file.with_suffix("").parts).removesuffix(".__init__"): tree for file, tree in trees("bench")
    }

    def module_of(name):
        name = bench._HOMES.get(name.removeprefix("bench."), name) if name.startswith("bench.") else name
        return name if name in modules else name.rpartition(".")[0]

    graph = {}
    for module, tree in modules.items():
        names = set()
        for node in running(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names.update(imports(node))
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "bench":
                names.add(f"bench.{node.attr}")
        graph[module] = modules.keys() & set(map(module_of, names)) - {module}
    assert "bench.errors" in graph["bench.registry"]
    TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    ("folder", "registries"), [("bench", [METHODS, DATASETS, PROTOCOLS]), ("protocols", [METHODS, DATASETS])]
)
def test_code_names_no_plug_in(folder, registries):
    words = {"fp16", "stain", "epochs", "hospital"}  # also a precision, keys of the suites and a column
    names = "|".join(re.escape(name) for registry in registries for name in registry.installed.keys() - words)
    for file, tree in trees(folder):
        prose = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in set(ast.walk(tree)) - prose:
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                # A command that is suggested has to name a method or a protocol.
                text = re.sub(r"--protocol transfer|bench run --method \S+", "", node.value)
                assert not re.search(rf"(?<![\w-])({names})(?![\w-])", text), (file, node.value)


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = [".".join(file.parent.relative_to(ROOT).parts) for file in ROOT.glob("bench/**/__init__.py")]
    assert sorted(listed) == sorted(found + [f"bench.{folder}" for folder in (*FOLDERS, "leaderboard")])


def test_every_built_in_loads():
    for registry in (METHODS, DATASETS, PROTOCOLS):
        assert registry.installed
        assert not registry.broken
    assert all(getattr(bench, name) for name in bench.__all__)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "bench", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--method" in re.sub(r"\x1b\[[\d;]*m", "", done.stdout)
    assert not re.search(r"\| +(torch|numpy|pandas|timm)$", done.stderr, re.MULTILINE)


def test_a_run_that_trains_nothing_does_not_wait_for_lightning():
    script = "import sys, bench; bench.run; sys.exit('lightning_fabric' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.slow
def test_the_gpu_tests_are_collected_without_the_packages_that_a_gpu_host_lacks():
    lacking = ["jsonschema", "openslide", "playwright", "shapely", "submitit", "torchstain"]
    script = f"import sys, pytest; sys.modules.update(dict.fromkeys({lacking})); sys.exit(pytest.main())"
    files = [
        file for file in ROOT.glob("tests/**/test_*.py") if re.search(r"mark\.cuda", file.read_text("utf-8"))
    ]
    command = [sys.executable, "-c", script, "--collect-only", "-q", "-m", "cuda", *files]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, "test_gpu.py::test_steps" in done.stdout) == (0, True), done.stdout
