import json

import pytest

import bench
import encoders
import toys
from bench.engine.plan import make_plan
from bench.results.boards import boards
from bench.results.tables import lay_out
from bench.suites.suite import load_suite

pytestmark = pytest.mark.usefixtures("one_floor")


def scored(file, **settings):
    encoders.in_file(file)
    settings |= {"method.input_size": 32, "repeats": 1}
    return toys.run(f"timm:test_resnet@{file}", source=None, suite="frozen", settings=settings)


def test_it_has_the_targets_of_small_and_trains_nothing():
    assert load_suite("frozen")[1].targets == load_suite("small")[1].targets
    with pytest.raises(bench.BenchError, match="pretrains nothing"):
        make_plan("mae", None, "frozen", None, toys.TOY)
    assert not any(spec.trains for spec in make_plan("all", None, "frozen", None, toys.TOY).methods)


def test_only_what_can_move_a_frozen_row_splits_the_board():
    idle = {"epochs": 3, "batch_size": 8, "tile_size": 16, "vit.depth": 2, "recipe.symmetries": False}
    first, second = scored("a.safetensors"), scored("b.safetensors", **idle, **{"search.length": 0.5})
    [board] = boards([*first, *second])
    assert len(bench.Results(board).pooled()) == 6  # the floors are built by the sizes, and stay apart
    assert "tile_size" in second[1].variant.keys() - second[0].variant.keys()
    assert len(boards([*first, *scored("c.safetensors", split_seed=1)])) == 2


def test_rows_show_parameters_licence_and_training_data():
    encoders.on_hub("vit")
    results = toys.run("phikon", suite="frozen", settings={"phikon.folder": "vit", "phikon.input_size": 32})
    [table] = lay_out("", results).tables
    shown = dict(zip(table.header, table.rows[-1].cells, strict=True))
    assert (shown["Trained on"], shown["Licence"], shown["Params"]) == (
        "TCGA",
        "Owkin non-commercial",
        "0.01M",
    )


def test_short_names_are_listed_with_their_gate_and_are_no_part_of_all(cli):
    rows = {row["name"]: row for row in json.loads(cli("list", "methods", "--json").out)}
    assert "hf auth login" in rows["uni"]["description"]
    assert "Gated" not in rows["phikon"]["description"]
    assert not {"uni", "virchow2"} & {kind.name for kind in bench.registry.METHODS.find("all")}
