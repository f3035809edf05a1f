import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import bench
import made_up
import toys
from bench.results.plots import plot, styles
from bench.results.record import Metric, Record
from bench.results.tables import lay_out


@pytest.fixture
def cell(monkeypatch):
    toys.keep_floors(monkeypatch)
    [record] = toys.run(toys.Linear, out="results")

    def make(sweep, method, score, **setting):
        changes = {"sweep": sweep, "method": method, "setting": setting, "floor": method == "floor"}
        changes |= {"metrics": {"balanced_accuracy": Metric.of([score, score])}}
        changes |= {"source": None} if method == "floor" else {}
        return record.model_copy(update=changes).with_predictions(None)

    return make


def rows(table):
    return [[row.cells[0], *row.cells[2:-1]] for row in table.rows]


def test_drops_are_taken_from_the_clean_score_and_not_given_for_an_incomplete_row(cell):
    sweep = bench.Sweep(across="severity", within="kind", baseline=0)
    scores = {(None, 0): 0.9, ("a", 1): 0.8, ("a", 2): 0.6, ("b", 1): 0.9, ("b", 2): 0.1}
    board = [
        cell(sweep, "whole", score, kind=kind, severity=level) for (kind, level), score in scores.items()
    ]
    board += [record.model_copy(update={"method": "cut"}) for record in board[:-1]]
    summary, detail = lay_out("", board[::-1]).tables
    assert summary.header[2:] == ["Clean", "a", "b", "Mean drop", "Margin"]
    assert rows(summary) == [
        ["cut", "90.0±0.0", "70.0", "n/a", "n/a"],
        ["whole", "90.0±0.0", "70.0", "50.0", "30.0"],
    ]
    assert [row.cells[3:-1] for row in detail.sections[1]] == [
        ["90.0±0.0", "90.0±0.0", "-", "n/a"],
        ["90.0±0.0", "90.0±0.0", "10.0±0.0", "40.0"],
    ]
    assert plot("", board).axes[1].containers[1][0].get_xydata().tolist() == [[0, 90], [1, 90], [2, 10]]


def test_a_reference_line_fills_its_row_and_marks_the_cells_below_it(cell):
    sweep = bench.Sweep(across="ratio", shares=True)
    board = [
        cell(sweep, "m$", 0.8, ratio=0.5),
        cell(sweep, "m$", 0.6, ratio=0.1),
        cell(sweep, "floor", 0.7, ratio=None),
    ]
    [table] = lay_out("", board).tables
    assert table.header[2:-1] == ["10%", "50%"]
    assert rows(table) == [["m$", "60.0±0.0 ↓", "80.0±0.0"], ["floor", "70.0±0.0", "70.0±0.0"]]
    figure = plot("", board)
    assert list(figure.axes[0].lines[-1].get_ydata()) == [70, 70]
    assert figure.legends[0].texts[0].get_text() == r"m\$"


def test_a_page_has_each_source_s_mean_over_its_targets_and_none_where_a_target_is_missing(cell):
    sweep = bench.Sweep(across="ratio")
    scores = [
        ("m", "one", "a", 1, 0.6),
        ("m", "one", "b", 1, 0.9),
        ("m", "one", "a", 2, 0.8),
        ("m", "two", "b", 1, 0.2),
        ("m", "two", "c", 1, 0.4),
        ("m", "lone", "c", 1, 0.9),
        ("floor", None, "a", None, 0.1),
        ("floor", None, "b", None, 0.3),
        ("floor", None, "c", None, 0.7),
    ]
    board = [
        cell(sweep, method, score, ratio=ratio).model_copy(update={"source": source, "target": target})
        for method, source, target, ratio, score in scores
    ]
    page = lay_out("", board, wide=True)
    means = [sorted(row.cells for row in table.rows) for table in page.tables[: page.summaries]]
    assert means == [
        [["floor (floor)", "20.0", "20.0"], ["m", "75.0", "-"]],
        [["floor (floor)", "50.0"], ["m", "30.0"]],
    ]


def test_the_notes_name_only_the_machines_that_pretrained(cell):
    sweep = bench.Sweep(across="ratio")
    trained, floor = cell(sweep, "m", 0.8, ratio=1), cell(sweep, "floor", 0.7, ratio=None)
    floor = floor.model_copy(update={"provenance": floor.provenance.model_copy(update={"device": "Abacus"})})
    notes = " ".join(lay_out("", [trained, floor]).notes)
    assert trained.provenance.device in notes
    assert "Abacus" not in notes


def test_a_change_is_signed_and_the_baseline_stands_first(cell):
    sweep = bench.Sweep(across="way", baseline="none")
    scores = {"a": 0.6, "none": 0.7, "z": 0.9}
    [table] = lay_out("", [cell(sweep, "m", score, way=way) for way, score in scores.items()]).tables
    assert table.header[2:-1] == ["none", "a", "z", "Change with a", "Change with z"]
    assert rows(table) == [["m", "70.0±0.0", "60.0±0.0", "90.0±0.0", "-10.0", "+20.0"]]


def by_slide(scores):
    """Predictions on slides of 200 tiles, each with that score on both classes."""
    tiles = np.arange(200 * len(scores))
    right = tiles % 200 < np.repeat(np.round(200 * scores), 200)
    return made_up.predictions(tiles % 2, [right, right], tiles // 200)


def paired_interval(after, before):
    low, high = stats.ttest_rel(after, before).confidence_interval()
    return f"({100 * low:+.1f} to {100 * high:+.1f})"


def test_a_change_and_a_drop_have_the_interval_of_a_paired_t_test_over_slides():
    chance = np.random.default_rng(0)
    clean = chance.integers(50, 95, 10) / 100
    mild, severe = (clean - chance.integers(0, most, 10) / 100 for most in (10, 40))
    curve = {0: clean, 1: mild, 2: severe}

    def first_row(within):
        sweep = bench.Sweep(across="severity", within=within, baseline=0)
        board = []
        for severity, scores in curve.items():
            setting = {"severity": severity} | ({within: "a" if severity else None} if within else {})
            board.append(made_up.record("m", by_slide(scores), sweep=sweep, setting=setting))
        table = lay_out("", board).tables[0]
        return dict(zip(table.header, table.rows[0].cells, strict=True))

    change, changed = 100 * (mild - clean).mean(), (mild + severe) / 2
    assert first_row(None)["Change with 1 (95% CI)"] == f"{change:+.1f} {paired_interval(mild, clean)}¹"
    assert first_row("kind")["Mean drop (95% CI)"].endswith(f" {paired_interval(clean, changed)}¹")


def test_a_change_is_paired_by_seed():
    def change(gains):
        sweep, board = bench.Sweep(across="way", baseline="none"), []
        for seed, (start, gain) in enumerate(zip([0.5, 0.6, 0.7], gains, strict=True)):
            for way, score in ({"none": start} | ({"a": start + gain} if gain else {})).items():
                said = by_slide(np.full(10, score))
                board.append(made_up.record("m", said, seed=seed, sweep=sweep, setting={"way": way}))
        return lay_out("", board).tables[0].rows[0].cells[4]

    # The same scores on each side, in another order.
    assert change([0.1, 0.1, 0.1]) == "+10.0 (+9.9 to +10.1)"
    assert change([0.3, 0.1, -0.1]).startswith("+10.0 (-")
    assert change([0.1, 0.1, None]) == "+10.0 (+9.9 to +10.1) on 2 seeds"  # its third run failed


def test_seeds_merge_and_the_bars_are_intervals():
    sweep = {"sweep": bench.Sweep(across="ratio")}
    cells = [(0.6, 0, 1), (0.8, 1, 1), (0.5, 0, 2)]
    board = [made_up.record("m", s, seed=seed, setting={"ratio": r}, **sweep) for s, seed, r in cells]
    [row] = lay_out("", board).tables[0].rows
    assert row.cells[2:4] == ["70.0±0.0", "50.0±0.0"]
    assert row.cells[4:] == ["100.0¹", "1-2 (sd 14.1)"]  # two such seeds allow any score
    bar = plot("", board).axes[0].containers[0][2][0].get_segments()[1][:, 1]
    assert list(bar) == pytest.approx([47.8, 52.2], abs=0.11)


def test_a_record_needs_no_sweep_recall_or_rounding(cell):
    saved = json.loads(next(Path("results").glob("*.json")).read_text())
    bare = {key: value for key, value in saved.items() if key not in ("sweep", "recall", "rounding")}
    assert Record.model_validate(bare).metrics == Record.model_validate(saved).metrics


@pytest.mark.parametrize("baseline", [None, 4])
def test_epochs_are_plotted_on_a_linear_axis(baseline):
    def at(method, epoch, score):
        sweep = bench.Sweep(across="epoch", baseline=baseline)
        return made_up.record(method, score, setting={"evaluation": "probe", "epoch": epoch}, sweep=sweep)

    board = [at("m", epoch, 0.5 + epoch / 200) for epoch in (80, 1, 10, 4)]
    board += [at("n", 2, 0.6), at("n", 40, 0.7), at("floor", None, 0.55)]
    [axes] = plot("", board).axes
    m, n = (bars[0].get_xydata() for bars in axes.containers)
    assert (axes.get_xscale(), axes.get_xlabel()) == ("linear", "epoch")
    assert m.ravel().tolist() == pytest.approx([1, 50.5, 4, 52, 10, 55, 80, 90])
    assert n.ravel().tolist() == pytest.approx([2, 60, 40, 70])
    assert list(axes.lines[-1].get_ydata()) == pytest.approx([55, 55])


def test_a_supervised_curve_says_so_although_it_has_met_no_label_at_epoch_0():
    sweep, cost = bench.Sweep(across="epoch"), {"parameters": 1, "tiles": 1, "seconds": 1, "flops": 1}
    board = [
        made_up.record(
            "x", 0.8, sweep=sweep, setting={"epoch": n}, supervised=n > 0, cost=cost | {"steps": n}
        )
        for n in (0, 1)
    ]
    [table] = lay_out("", board).tables
    assert table.rows[0].cells[1] == "a labels, in-domain"


def test_each_of_small_s_six_floors_has_a_line_of_its_own():
    floors = [made_up.record("floor", 0.6, variant={"bins": bins}) for bins in range(6)]
    assert len({tuple(style.values()) for style in styles(floors).values()}) == 6
