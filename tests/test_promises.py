"""What users rely on from one release to the next. Run as a script, it lists new public names.

Those are the commands, the functions, the plug-ins and their keys, and the members that the docs show.
"""

import inspect
import json
import re
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from PIL import Image
from pydantic import BaseModel

import bench
from bench.cli import app
from bench.registry import DATASETS, EVALUATORS, METHODS, PROTOCOLS
from bench.suites.suite import BUILT_IN, Suite
from bench.tiles.store import TileStore
from bench.training.checkpoint import load_checkpoint, load_weights

ROOT = Path(__file__).parents[1]
STORED = Path(__file__).with_name("stored")
PUBLIC, V1 = STORED / "public.json", STORED / "v1"


def commands(command, typed):
    yield typed
    for position, parameter in enumerate(p for p in command.params if p.param_type_name == "argument"):
        yield f"{typed} <{position}: {parameter.name}>"
    for parameter in (p for p in command.params if p.param_type_name == "option"):
        yield from (f"{typed} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{typed} {name}")


def arguments(function, name):
    yield name
    for position, p in enumerate(inspect.signature(function).parameters.values()):
        place = "" if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) else f"{position}: "
        yield f"{name}({place}{p.name}{'=' * (p.default is not p.empty)})"


@cache
def code_in_docs():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), ROOT / "bench/method.template"]
    texts = [page.read_text("utf-8") for page in pages]
    return " ".join([*re.findall(r"(?s)```.*?```|`[^`]+`", "\n".join(texts[:-1])), texts[-1]])


def is_shown(kind, member):
    """The engine's members are everyday words, so those count only as in `study.record`."""
    owner = (
        rf"{kind.__name__.lower()}\." if kind.__module__.startswith(("bench.engine", "bench.steps")) else ""
    )
    is_private = member.startswith("_")
    return not is_private and (
        issubclass(kind, Exception) or bool(re.search(rf"\b{owner}{member}\b", code_in_docs()))
    )


def python_names(counts):
    for name in bench.__all__:
        thing, name = getattr(bench, name), f"bench.{name}"
        if not inspect.isclass(thing):
            yield from arguments(thing, name)
            continue
        yield name
        for base in (base for base in thing.__mro__ if base.__module__.startswith("bench.")):
            for member in {*vars(base), *inspect.get_annotations(base)} - set(dir(BaseModel)):
                value = vars(base).get(member)
                if counts(thing, member):
                    own = f"{name}.{member}"
                    yield from arguments(value, own) if inspect.isfunction(value) else [own]


def public(counts=is_shown):
    names = {*commands(typer.main.get_command(app), "bench"), *python_names(counts)}
    names |= {f"suite {name}" for name in BUILT_IN} | {f"suite key {key}" for key in Suite.model_fields}
    for kind, registry in ((one.kind, one) for one in (METHODS, PROTOCOLS, DATASETS, EVALUATORS)):
        for name, plugin in registry.installed.items():
            settings = plugin.Config.model_fields if hasattr(plugin, "Config") else ()
            names |= {f"{kind} {name}", *(f"{kind} {name} {key}" for key in settings)}
    return names


def test_no_public_name_has_gone_and_each_is_listed():
    listed = set(json.loads(PUBLIC.read_bytes()))
    assert not listed - public(lambda kind, member: True), "These were promised."
    assert not public() - listed, "List these with: python -P tests/test_promises.py"


@pytest.fixture
def expected():
    """What each file held when it was written."""
    return json.loads((V1 / "expected.json").read_bytes())


def within(old, new):
    """A later version may add fields."""
    return all(within(old[key], new[key]) for key in old) if isinstance(old, dict) else old == new


def test_a_record_opens_whole_and_renders(expected):
    [record], [file] = bench.read_results(V1 / "results"), V1.glob("results/*.json")
    assert within(json.loads(file.read_bytes()), record.to_json())
    assert record.predictions.predicted.tolist() == expected["predicted"]
    bench.write_leaderboard(V1 / "results", "pages")
    assert record.method in Path("pages/README.md").read_text("utf-8")


def test_a_record_of_version_2_opens_whole():
    [record], [file] = bench.read_results(STORED / "v2/results"), STORED.glob("v2/results/*.json")
    assert within(json.loads(file.read_bytes()), record.to_json())
    assert (record.schema_version, len(record.validation.values), len(record.predictions.tile)) == (2, 2, 48)


def test_a_record_of_version_3_opens_whole_with_its_links():
    [record], [file] = bench.read_results(STORED / "v3/results"), STORED.glob("v3/results/*.json")
    assert within(json.loads(file.read_bytes()), record.to_json())
    assert (record.schema_version, record.design) == (3, "official test part")
    assert [np.bincount(groups).tolist() for groups in record.predictions.links.values()] == [[12, 12]]


def test_a_bundle_of_version_2_opens_as_the_record_that_it_was_made_from():
    [bundled], [record] = (bench.read_results(STORED / folder) for folder in ("v2/bundle", "v3/results"))
    assert bundled.to_json() == record.to_json()
    np.testing.assert_equal(bundled.predictions.to_columns(), record.predictions.to_columns())


def test_records_of_version_4_open_whole_and_still_form_a_pair():
    start, continued = sorted(bench.read_results(STORED / "v4/results"), key=lambda record: record.method)
    for record, file in zip((start, continued), sorted(STORED.glob("v4/results/*.json")), strict=True):
        assert within(json.loads(file.read_bytes()), record.to_json())
    assert (continued.init.is_of(start), continued.licence) == (True, "unknown")


def test_a_checkpoint_and_final_weights_load_into_their_method(expected):
    method = METHODS.get("gcmae")
    model = method(method.Config(), bench.Setup(**expected["setup"]))
    saved = load_checkpoint(V1 / "checkpoint.pt")
    assert saved.step == saved.log[-1]["step"] == expected["step"]
    model.load_state_dict(saved.method)
    assert saved.optimiser["state"]
    tiles = torch.from_numpy(np.array(TileStore.open(V1 / "store").tiles[:2]))
    for _ in range(2):
        assert model.encoder().eval()(tiles).detach() == pytest.approx(
            np.array(expected["features"]), abs=1e-4
        )
        model = method(method.Config(), model.setup)
        load_weights(V1 / "weights.safetensors", model)


def test_a_tile_store_holds_its_images(expected):
    store = TileStore.open(V1 / "store")
    images = [np.asarray(Image.open(V1 / "images" / origin)) for origin in store.manifest.origins]
    assert np.array_equal(store.tiles.transpose(0, 2, 3, 1), images)
    assert store.manifest.fingerprint == expected["fingerprint"]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_registration_still_describes_its_images(home, version):
    shutil.copytree(STORED / version / "datasets", home / "datasets")
    shutil.copytree(V1 / "images", "images")  # the registration's root is relative
    summary = bench.describe_dataset("stored")
    assert (summary.tiles, summary.groups, summary.classes) == (24, 6, {"blue": 12, "red": 12})
    assert summary.sizes.keys() == {"blue", "red"}


def test_an_export_predicts_as_it_did(expected):
    table = bench.predict(V1 / "model", V1 / "images")
    assert table.select_dtypes(float).to_numpy() == pytest.approx(np.array(expected["predictions"]), abs=1e-3)


if __name__ == "__main__":
    before = json.loads(PUBLIC.read_bytes())
    PUBLIC.write_text(json.dumps(sorted({*before, *public()}), indent=0) + "\n")
