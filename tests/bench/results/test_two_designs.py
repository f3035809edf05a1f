"""One target can have two test designs on a board, and nothing mixes them."""

import csv
from pathlib import Path

import numpy as np
import pytest

import bench
import toys
from bench.results.boards import boards
from bench.results.plots import plot
from bench.results.ranking import Rankings
from bench.results.tables import lay_out
from made_up import predictions, record, saved

FIXED, FOLDS, OFFICIAL = "fixed test part", "5-fold cross-validation by slide", "official test part"


def designed(method, score, source, target, design, fingerprint=None, **changes):
    tiles = np.arange(200 if design == FIXED else 1000)
    data = {"target": fingerprint or f"{target} {design}"} | ({"source": source} if source else {})
    said = predictions(tiles % 2, tiles < score * len(tiles))
    return record(method, said, source, target, design=design, provenance={"data": data}, **changes)


FLOORS = [("k", FIXED, 0.4), ("k", FOLDS, 0.6), ("p", OFFICIAL, 0.7)]


def sourceless(method="floor", gain=0.0, **changes):
    return [designed(method, score + gain, None, *test, **changes) for *test, score in FLOORS]


def trained(**changes):
    cells = [(0.8, "p", "k", FOLDS), (0.9, "p", "p", OFFICIAL), (0.5, "k", "k", FIXED)]
    return [designed("x", *cell, **changes) for cell in cells]


def test_each_cell_has_the_floor_of_its_design_in_files_tables_plots_and_compare(cli):
    assert len(set(saved([*trained(), *sourceless()]))) == 6
    [board] = boards(bench.read_results("results"))
    found = {(one.source, one.target, one.design): one.score_b for one in bench.compare("x", "floor")}
    assert found == pytest.approx(
        {("k", "k", FIXED): 0.4, ("p", "k", FOLDS): 0.6, ("p", "p", OFFICIAL): 0.7, (None,) * 3: 1.7 / 3}
    )
    overall, *cells = lay_out("", board, wide=True).tables
    for designs in (
        [table.title for table in cells],
        [axes.get_title() for axes in plot("", board).axes],
    ):
        assert all(design in text for design, text in zip((FOLDS, FIXED, OFFICIAL), designs, strict=True))
    bench.write_leaderboard()
    pages = [Path(f"leaderboard/boards/s_p_v1.{suffix}").read_text("utf-8") for suffix in ("md", "html")]
    for text in (overall.note, *pages, cli("show", "-v").out, cli("compare", "x", "floor", "-v").out):
        assert all(part in text for part in (f"{FIXED} (k → k)", f"{FOLDS} (p → k)", f"{OFFICIAL} (p)"))
    rows = csv.DictReader(Path("leaderboard/scores.csv").read_text("utf-8").splitlines())
    assert {(row["table"], row["design"]) for row in rows} > {("k to k", FIXED), ("p to k", FOLDS)}


@pytest.mark.parametrize("pretrained", [trained()[:2], []], ids=["with a pretrained row", "without"])
def test_a_design_that_no_pretrained_row_has_is_shown_and_not_averaged(pretrained):
    overall = lay_out("", [*pretrained, *sourceless(), *sourceless("frozen", 0.1)], wide=True).tables[0]
    rows = {row.cells[1]: dict(zip(overall.header, row.cells, strict=True)) for row in overall.rows}
    floor = rows["floor (floor)"]
    assert (floor["Mean"], rows["frozen"]["Mean"]) == ("65.0", "75.0")
    assert (floor[f"k, {FOLDS}"], floor["p"], floor[f"k, {FIXED} (not in the mean)"]) == (
        "60.0",
        "70.0",
        "40.0",
    )


def test_a_run_gives_a_floor_one_record_for_each_design_and_links_their_slides(monkeypatch):
    toys.keep_floors(monkeypatch, "colour-histogram")
    unsplit = toys.dataset("unsplit", toys.samples(1, tested=0))
    toys.run(toys.Linear, [toys.TOY, unsplit], unsplit, out="results")
    [board] = boards(bench.read_results("results"))
    cells = Rankings(board).cells
    assert {cell.source: cell.design == FIXED for cell in cells} == {"toy": False, "unsplit": True}
    assert [len(ranking.rows) for ranking in cells.values()] == [2, 2]
    assert len({cohort for one in cells.values() for row in one.rows for cohort in row.effects.groups}) == 1


def test_two_designs_stay_two_records_even_with_one_fingerprint():
    saved([designed("floor", score, None, "k", design, "same") for _, design, score in FLOORS[:2]])
    assert [row["score"] for row in bench.read_results("results").pooled() if row["design"]] == [0.6, 0.4]


def test_other_data_under_one_design_is_another_board():
    assert len(boards([*trained(), designed("y", 0.7, "p", "k", FOLDS, "other")])) == 2


def test_a_sweep_has_a_table_for_each_design():
    sweep = {"sweep": bench.Sweep(across="ratio"), "setting": {"ratio": 1}}
    tables = lay_out("", [*trained(**sweep), *sourceless(**sweep)]).tables
    assert [[row.cells[2] for row in table.rows] for table in tables[:2]] == [
        ["80.0", "60.0"],
        ["50.0", "40.0"],
    ]
    assert FOLDS in tables[0].title


def test_compare_says_that_the_designs_differ():
    with pytest.raises(bench.BenchError, match=f"design is {FIXED} for the first and {FOLDS}"):
        bench.compare("x", "floor", [trained()[2], sourceless()[1]])
