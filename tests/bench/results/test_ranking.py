import json
import re
from itertools import combinations
from statistics import stdev

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import bench
from bench.results.letters import letters
from bench.results.plots import plot
from bench.results.ranking import Rankings
from bench.results.scores import score_rows
from bench.results.tables import gap_interval, lay_out
from made_up import predictions, record, saved, scoring


def seeded(method, *scores, **options):
    return [record(method, score, seed=seed, **options) for seed, score in enumerate(scores)]


def shown(board, *columns, table=0, overall=False):
    found = lay_out("", board, wide=overall).tables[table]
    return [[row.cells[found.header.index(column)] for column in columns] for row in found.rows]


def test_ranks_are_places_and_ties_are_letters():
    board = [record("x", 0.8), record("y", scoring(0.79, start=900)), record("z", 0.6), record("floor", 0.7)]
    assert shown(board, "Rank", "Method", "Ties") == [
        ["1", "x", "a"],
        ["2", "y", "a"],
        ["3", "floor (floor)", "b"],
        ["4", "z †", "c"],
    ]
    low, high = map(float, shown(board, "95% CI°")[0][0].rstrip("¹").split("-"))
    assert [low, high] == pytest.approx(100 * np.array(stats.binomtest(1600, 2000).proportion_ci()), abs=0.2)


def test_the_test_is_paired_and_other_rows_do_not_change_it():
    """Their own intervals overlap, but y is right only where x is."""
    pair, others = [record("x", 0.8), record("y", 0.797)], seeded("z", 0.3, 0.5, 0.4)
    assert shown(pair, "Ties") == [["a"], ["b"]]
    assert bench.compare("x", "y", pair) == bench.compare("x", "y", [*pair, *others])


def test_a_higher_score_than_the_floor_s_is_marked_until_the_interval_clears_it():
    board = [record("x", scoring(0.72, start=900)), record("y", 0.71), record("floor", 0.7)]
    assert shown(board, "Method") == [["x †"], ["y"], ["floor (floor)"]]


def test_rows_with_outside_weights_are_ranked_apart_and_still_compared():
    board = [record("x", 0.8), record("floor", 0.7)]
    board += [record(name, score, None, outside_data="other") for name, score in {"u": 0.9, "v": 0.8}.items()]
    rows = shown(board, "Rank", "Ties", "Over floor (95% CI)°")
    assert [(rank, ties, gap.split()[0]) for rank, ties, gap in rows] == [
        ("1", "a", "+10.0"),
        ("2", "b", "-"),
        ("‡1", "c", "+20.0"),
        ("‡2", "a", "+10.0"),
    ]


@given(st.integers(1, 9), st.sets(st.tuples(st.integers(0, 8), st.integers(0, 8))))
def test_two_rows_share_a_letter_exactly_if_they_tie(count, ties):
    found = letters(range(count), lambda a, b: (a, b) in ties)
    assert all(found)
    for a, b in combinations(range(count), 2):
        assert bool(set(found[a]) & set(found[b])) == ((a, b) in ties)


def test_letters_are_few_and_do_not_run_out():
    assert letters(range(5), lambda a, b: b - a <= 2) == ["a", "ab", "abc", "bc", "c"]
    assert len(set(letters(range(60), lambda a, b: False))) == 60


@pytest.mark.parametrize("seed", range(3))
def test_tables_plots_json_and_compare_never_disagree(seed):
    random, slides = np.random.default_rng(seed), np.repeat(np.arange(15), 20)
    board = []
    for name, skill in {"floor": 0.55, "u": 0.5, "v": 0.6, "w": 0.66, "x": 0.75}.items():
        for target, number in np.ndindex(2, random.integers(1, 4)):
            right = random.random(300) < skill + random.normal(0, 0.05, 15)[slides]
            board.append(
                record(name, predictions(np.arange(300) % 2, right, slides), "a", "ab"[target], number)
            )
    lines, verdicts = bench.Results(board).pooled(), set()
    tables = dict(zip([None, "a", "b"], lay_out("", board, wide=True).tables, strict=True))
    axes = dict(zip("ab", plot("", board).axes, strict=True))
    for a, b in combinations(["u", "v", "w", "x", "floor"], 2):
        for found in bench.compare(a, b, board):
            table, differ = tables[found.target], found.better is not None
            rows = {
                row.records[0].method: dict(zip(table.header, row.cells, strict=True)) for row in table.rows
            }
            assert differ == (found.p < 0.05) == (found.low > 0 or found.high < 0)
            assert differ == set(rows[a]["Ties"]).isdisjoint(rows[b]["Ties"])
            verdicts.add(differ)
            if b != "floor":
                continue
            [line] = [one for one in lines if (one["name"], one["target"]) == (a, found.target)]
            numbers = [found.difference, found.low, found.high]
            assert [line["over_floor"], line["over_floor_low"], line["over_floor_high"]] == numbers
            printed = map(float, re.findall(r"[+-][\d.]+", rows[a]["Over floor (95% CI)"]))
            assert list(printed) == pytest.approx([100 * number for number in numbers], abs=0.051)
            assert ("†" not in rows[a]["Method"]) == line["beats_floor"] == (found.better == a)
            if found.target:
                [bar] = axes[found.target].containers[list(rows).index(a)][2][0].get_segments()
                assert bar[:, 0] / 100 - found.score_b == pytest.approx(numbers[1:])
    assert verdicts == {True, False}


def test_an_end_of_an_interval_keeps_its_sign():
    assert [gap_interval(low, 0.0312) for low in (0.0003, -0.00004, 0)] == [
        "+0.03 to +3.1",
        "-0.004 to +3.1",
        "0.0 to +3.1",
    ]


def test_seeds_merge_into_one_row_and_a_changed_setting_has_its_own():
    board = [*seeded("x", 0.7, 0.72, 0.77), record("x", 0.6, variant={"k": 1})]
    assert shown(board, "Method", "Balanced", "Seeds") == [
        ["x", "73.0±0.0", f"3 (sd {stdev([70, 72, 77]):.1f})"],
        ["x (k=1)", "60.0±0.0", "1"],
    ]


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        ((0.8, 0.7, 0.6), "3 (sd 0.0)"),
        ((0.7, 0.7, 0.7), "3 (sd 5.0)"),
        ((0.7, 0.8), "2-3 (sd 7.1)"),
        ((0.7,), "1-3"),
    ],
)
def test_the_sd_beside_a_mean_is_that_of_the_mean(second, expected):
    board = [*seeded("x", 0.6, 0.7, 0.8, target="a"), *seeded("x", *second, target="b")]
    assert shown(board, "Seeds", overall=True) == shown(board, "Seeds", table=-1) == [[expected]]


def test_a_mean_s_line_of_numbers_has_its_own_sd():
    board = [*seeded("x", 0.6, 0.7, 0.8, target="a"), *seeded("x", 0.7, 0.7, 0.7, target="b")]
    assert [line["seed_std"] for line in score_rows(board)] == pytest.approx([0.05, 0.1, 0])


def test_where_seeds_are_far_apart_the_interval_is_welch_s():
    ours, theirs = [0.6, 0.75, 0.9], [0.5, 0.52, 0.7]
    [found] = bench.compare("x", "y", [*seeded("x", *ours), *seeded("y", *theirs)])
    welch = stats.ttest_ind(ours, theirs, equal_var=False)
    assert (found.low, found.high) == pytest.approx(tuple(welch.confidence_interval()), abs=0.003)
    assert (found.p, found.seeded) == (pytest.approx(welch.pvalue, rel=0.02), True)


@pytest.mark.parametrize(("other", "means"), [({"target": "b"}, 1), ({"source": "b"}, 2)])
def test_seeds_vary_together_over_the_targets_of_a_pretraining_and_apart_over_sources(other, means):
    [overall] = Rankings([*seeded("x", 0.4, 0.6, 0.8), *seeded("x", 0.4, 0.6, 0.8, **other)]).overall
    assert overall.ranking.rows[0].estimate.std == pytest.approx(0.2 / (3 * means) ** 0.5, rel=0.01)


FROZEN = {"source": None, "outside_data": "other"}
UNTRAINED = {"parameters": 1000, "tiles": 0, "steps": 0, "seconds": 0}


@pytest.mark.parametrize(
    ("rows", "covers_seeds"),
    [
        (seeded("x", 0.8), False),
        (seeded("x", 0.8, 0.81), True),
        (seeded("x", 0.8, 0.8, 0.8), False),
        ([record("x", 0.8, seed=seed, provenance={"weights": str(seed)}) for seed in range(3)], True),
        (seeded("x", 0.8, source=None, cost=UNTRAINED), False),
        (seeded("x", 0.8, source=None, cost=UNTRAINED | {"parameters": 0}), True),
        (seeded("x", 0.8, **FROZEN, cost=UNTRAINED), True),
        (seeded("x", 0.8, **FROZEN, cost=UNTRAINED, setting={"evaluation": "finetune"}), False),
        (seeded("x", 0.8, outside_data="other"), False),
    ],
    ids=["one", "two", "equal", "saturated", "untrained", "no weights", "frozen", "tuned", "trained further"],
)
def test_a_row_with_one_seed_says_so_unless_no_seed_can_change_it(cli, rows, covers_seeds):
    saved(board := [*rows, *seeded("y", 0.5, 0.6, setting=rows[0].setting)])
    assert bench.compare("x", "y")[0].seeded == covers_seeds
    assert ["¹" in cli(*command).out for command in (["show"], ["compare", "x", "y"])] == [
        not covers_seeds
    ] * 2
    assert {row["name"]: row["seeded"] for row in bench.Results(board).pooled()} == {
        "x": covers_seeds,
        "y": True,
    }


@pytest.fixture
def matrix():
    cells = {("a", "a"): 0.9, ("a", "b"): 0.7, ("b", "a"): 0.8, ("b", "b"): 0.6}
    drops = {"x": 0, "y": 0.1}
    board = [
        record(name, score - drop, *cell) for name, drop in drops.items() for cell, score in cells.items()
    ]
    return [*board, record("part", 0.99), record("floor", 0.8), record("floor", 0.6, target="b")]


def test_the_overall_ranking_takes_only_rows_that_have_every_cell(matrix):
    assert shown(matrix, "Rank", "Method", "Mean", "a → a", "b → a", "b → b", overall=True) == [
        ["1", "x", "75.0", "90.0", "80.0", "60.0"],
        ["2", "floor (floor)", "70.0", "80.0", "80.0", "60.0"],
        ["3", "y †", "65.0", "80.0", "70.0", "50.0"],
        ["-", "part", "-", "99.0", "-", "-"],
    ]


def test_two_sources_on_one_test_set_do_not_narrow_the_interval(matrix):
    [overall] = Rankings(matrix).overall
    [floor] = [row for row in overall.ranking.rows if row.name == "floor"]
    variance = (0.8 * 0.2 + 0.6 * 0.4) / 2000 / 4
    assert floor.estimate.margin == pytest.approx(1.96 * variance**0.5, rel=0.05)


def test_a_cell_that_few_methods_have_is_not_in_the_mean(matrix):
    board = [*matrix, record("x", 0.1, source="c")]
    assert shown(board, "Mean", "c → a (not in the mean)", overall=True)[0] == ["75.0", "10.0"]


def test_a_source_that_few_methods_have_is_ranked_on_its_own():
    def rows(source, **scores):
        return [
            record(name, score - drop, source, target)
            for name, score in scores.items()
            for target, drop in [("a", 0), ("b", 0.1)]
        ]

    first = [*rows("s", v=0.9, w=0.85, x=0.8, y=0.7), record("floor", 0.6), record("floor", 0.5, target="b")]
    board = [*first, *rows("c", x=0.7, y=0.9)]
    ours, second = lay_out("", board, wide=True).tables[:2]
    alone = lay_out("", first, wide=True).tables[0]
    assert (ours.title, ours.header) == (alone.title, alone.header)
    assert [row.cells for row in ours.rows] == [row.cells for row in alone.rows]
    assert second.title.startswith("Overall ranking and matrix from c (")
    assert shown(board, "Method", "Mean", "b", table=1, overall=True) == [
        ["y", "85.0", "80.0"],
        ["x", "65.0", "60.0"],
        ["floor (floor)", "55.0", "50.0"],
    ]
    titles = [re.split(r",| \(", table.title)[0] for table in lay_out("", board).tables]
    assert titles == ["s → a", "s → b", "c → a", "c → b", "Mean of 2 cells from c", "Mean of 2 cells"]
    means = [(one.source, one.difference) for one in bench.compare("x", "y", board)[-2:]]
    assert means == [("c", pytest.approx(-0.2)), (None, pytest.approx(0.1))]
    lines = {one["table"]: one["score"] for one in bench.Results(board).pooled() if one["name"] == "x"}
    assert [lines["overall"], lines["overall from c"]] == pytest.approx([0.75, 0.65])


def test_the_seeds_beside_a_mean_are_its_own():
    board = [
        record(name, 0.7, target=target, seed=seed) for name in "xyz" for target in "ab" for seed in (0, 1)
    ]
    assert shown([*board, record("x", 0.1, source="c")], "Seeds", overall=True) == shown(
        board, "Seeds", overall=True
    )


def test_a_row_without_predictions_has_an_interval_and_no_rank():
    [path, *_] = saved([*seeded("x", 0.8, 0.8), record("y", 0.7)])
    before = shown(bench.read_results("results"), "Rank", "95% CI°")
    path.with_suffix(".npz").unlink()
    assert shown(bench.read_results("results"), "Rank", "95% CI°") == [
        ["-", before[0][1]],
        ["1", before[1][1]],
    ]


def test_without_predictions_an_interval_still_covers_the_seeds():
    paths = saved(seeded("x", 0.5, 0.6, 0.7))
    [whole] = bench.read_results("results").pooled()
    paths[0].with_suffix(".npz").unlink()
    [bare] = bench.read_results("results").pooled()
    assert whole["low"] - 0.005 < bare["low"] < whole["low"] < 0.4


def test_compare_gives_each_cell_and_their_mean(cli, matrix):
    saved(matrix)
    found = json.loads(cli("compare", "Y", "floor", "--json").out)
    cells = {(one["source"], one["target"]): (round(one["difference"], 6), one["better"]) for one in found}
    assert cells == {
        ("a", "a"): (0, None),
        ("b", "a"): (-0.1, "floor"),
        ("a", "b"): (0, None),
        ("b", "b"): (-0.1, "floor"),
        (None, None): (-0.05, "floor"),
    }
    assert found[1]["high"] - found[1]["low"] == pytest.approx(2 * 1.96 * (0.09 / 2000) ** 0.5, rel=0.05)
    lines = [line.split() for line in cli("compare", "y", "floor").out.splitlines()]
    assert ["b", "→", "a", "B", "70.0", "80.0", "-10.0"] in [line[:7] for line in lines]


def test_compare_sets_one_s_own_runs_before_the_published_ones():
    saved([record("x", 0.9), record("mine", 0.7)])
    saved([record("x", 0.5), record("y", 0.6)], "leaderboard/records")
    assert [bench.compare(name, "y")[0].difference for name in ("x", "mine")] == pytest.approx([0.3, 0.1])


def test_compare_passes_over_a_namesake_on_another_board():
    elsewhere = record("y", 0.9, suite="another", variant={"k": 2})
    [found] = bench.compare("x", "y", [record("x", 0.7), record("y", 0.6, variant={"k": 1}), elsewhere])
    assert (found.b, found.difference) == ("y (k=1)", pytest.approx(0.1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("xx", "other"), "Did you mean"),
        (("x", "X"), "Give two methods"),
        (("x", "v"), "v (k=1); v (k=2)"),
        (("x", "other"), "share no cell"),
        (("x", "other", "--suite", "none"), "Unknown suite"),
    ],
)
def test_compare_names_a_mistake(cli, arguments, message):
    other = record("other", 0.5, provenance={"data": {"source": "a", "target": "other tiles"}})
    saved([record("x", 0.9), other, *(record("v", 0.5, variant={"k": k}) for k in (1, 2))])
    done = cli("compare", *arguments)
    assert (done.code, message in done.err) == (2, True)


@pytest.mark.parametrize(("holders", "header"), [(1, "95% CI°"), (2, "95% CI")])
def test_a_class_in_one_test_group_makes_an_interval_optimistic(holders, header):
    groups = np.repeat(np.arange(12), 10)
    said = predictions((groups < holders).astype(int), np.arange(120) % 4 > 0, groups)
    assert header in lay_out("", [record("x", said)]).tables[0].header


def test_compare_takes_every_name_that_a_table_prints(cli):
    board = [
        record("x", 0.5, variant={"k": [1, 2]}, provenance={"code": code}, seed=len(code))
        for code in ("a", "bb")
    ]
    board += [record("y", 0.8, provenance={"precision": precision}) for precision in ("bf16", "fp32")]
    board += [record("s", 0.7, supervised=True, collapsed=True), record("floor", 0.6)]
    saved([*board, record("hf:lab/v_1", 0.9, source=None, outside_data="other"), record("last", 0.1)])
    names = [name for [name] in shown(bench.read_results("results"), "Method") if "last" not in name]
    assert "x (k=[1, 2], code=a) †" in names
    found = [json.loads(cli("compare", name, "last", "--json").out) for name in names]
    assert [one["score_a"] for [one] in found] == pytest.approx([0.8, 0.8, 0.7, 0.6, 0.5, 0.5, 0.9])
    assert len({one["a"] for [one] in found}) == 7
    assert bench.compare("x (k=[1, 2],\n  code=bb)", "last")[0].a == "x (k=[1, 2], code=bb)"
    assert bench.compare("s (code=x)", "last")[0].a == "s"  # its only version


@pytest.mark.parametrize(
    ("other", "told"),
    [
        ({"provenance": {"config": {"suite": {"epochs": 80, "repeats": 2}, "protocol": {}}}}, "epochs 8 80"),
        ({"suite": "mine"}, "suite s mine"),
        ({"source": "b"}, "source a b"),
        ({"setting": {"evaluation": "knn"}}, "evaluation probe knn"),
        ({"provenance": {"data": {"source": "a", "target": "new"}}}, "fingerprint a new"),
    ],
)
def test_compare_says_which_key_differs(other, told):
    far = record("y", 0.7, target="c", protocol_version=2)
    with pytest.raises(bench.BenchError, match=r"\b.*\b".join(told.split()) + " for the second[.]"):
        bench.compare("x", "y", [record("x", 0.8), far, record("y", 0.7, **other)])


def test_compare_says_that_a_sweep_needs_its_protocol():
    board = [record(name, 0.8, setting={"k": 1}, sweep=bench.Sweep(across="k")) for name in "xy"]
    with pytest.raises(bench.BenchError, match="--protocol p"):
        bench.compare("x", "y", board)
    assert bench.compare("x", "y", board, protocol="p")
