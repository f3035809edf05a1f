import json
from itertools import combinations
from statistics import stdev

import numpy as np
import pytest
from scipy import stats

import bench
from bench.results.ranking import Rankings, holm
from bench.results.tables import lay_out
from made_up import TILES, predictions, record, saved, scoring


def seeded(method, *scores, **options):
    return [record(method, score, seed=seed, **options) for seed, score in enumerate(scores)]


def shown(board, *columns, table=0, overall=False):
    found = lay_out("", board, wide=overall).tables[table]
    return [[row.cells[found.header.index(column)] for column in columns] for row in found.rows]


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.6]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.6])
    assert holm([0.7, 0.6]) == [1, 1]
    assert holm([]) == []


def test_rows_that_cannot_be_told_apart_share_a_rank():
    board = [record("x", 0.8), record("y", scoring(0.79, start=900)), record("z", 0.6), record("floor", 0.7)]
    assert shown(board, "Rank", "Method") == [["1=", "x"], ["1=", "y"], ["3", "floor (floor)"], ["4", "z †"]]
    low, high = map(float, shown(board, "95% CI°")[0][0].split("-"))
    assert [low, high] == pytest.approx(100 * np.array(stats.binomtest(1600, 2000).proportion_ci()), abs=0.2)
    assert any("No pretrained row has several seeds" in note for note in lay_out("", board).notes)


def test_the_test_is_paired():
    """The same gap as above, but y is right only where x is."""
    assert shown([record("x", 0.8), record("y", 0.79)], "Rank") == [["1"], ["2"]]


def test_more_rows_ask_for_more_evidence():
    pair, others = [record("x", 0.8), record("y", 0.797)], [record(name, 0.6) for name in "abcd"]
    assert shown(pair, "Rank") == [["1"], ["2"]]
    assert shown(pair + others, "Rank")[:2] == [["1="], ["1="]]


def test_seeds_merge_into_one_row_and_a_changed_setting_has_its_own():
    board = [*seeded("x", 0.7, 0.72, 0.77), record("x", 0.6, variant={"k": 1})]
    assert shown(board, "Method", "Balanced", "Seeds") == [
        ["x", "73.0±0.0", f"3 (sd {stdev([70, 72, 77]):.1f})"],
        ["x (k=1)", "60.0±0.0", "1"],
    ]


@pytest.mark.parametrize(("step", "ranks"), [(0.001, ["1", "2"]), (0.04, ["1=", "1="])])
@pytest.mark.parametrize("lender", [{}, {"source": "b"}, {"target": "b"}])
def test_a_gap_must_exceed_the_spread_that_other_rows_show(step, ranks, lender):
    board = [record("x", 0.83), record("y", 0.8), *seeded("z", 0.5, 0.5 + step, 0.5 + 2 * step, **lender)]
    board += seeded("floor", *[0.4] * 9)  # which would thin the spread out
    assert [rank for [rank] in shown(board, "Rank")[:2]] == ranks


def test_the_bound_on_seeds_is_welch_s():
    ours, theirs = [0.6, 0.75, 0.9], [0.5, 0.52, 0.7, 0.61]
    [found] = bench.compare("x", "y", [*seeded("x", *ours), *seeded("y", *theirs)])
    welch = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
    assert found.by_seeds == pytest.approx(np.ptp(welch) / 2, rel=0.02)


def test_many_seeds_do_not_make_a_gap_within_their_spread_count():
    scores = [0.7, 0.8] * 15
    [found] = bench.compare("x", "y", [*seeded("x", *scores), *seeded("y", *(s - 0.04 for s in scores))])
    assert found.p < 0.001
    assert (found.better, found.by_seeds) == (None, pytest.approx(stdev(scores)))


def test_a_gap_that_other_splits_could_explain_is_a_tie():
    scores = {"x": [0.9, 0.6, 0.85, 0.7, 0.8], "y": [0.7, 0.75, 0.65, 0.72, 0.68]}
    right = {name: np.arange(TILES) < TILES * np.array(own)[:, None] for name, own in scores.items()}
    board = [record(name, predictions(np.arange(TILES) % 2, right[name])) for name in scores]
    [found] = bench.compare("x", "y", board)
    assert (found.p < 0.001, found.better) == (True, None)
    paired = stats.ttest_rel(*scores.values()).confidence_interval()
    assert found.by_seeds == pytest.approx(np.ptp(paired) / 2, rel=0.02)


@pytest.mark.parametrize(
    ("origin", "score", "better"),
    [(None, 0.9, "x"), ("a", 0.9, None), (None, 0.82, None)],
    ids=["frozen", "trained further", "within the spread"],
)
def test_weights_from_elsewhere_add_no_seeds_to_the_bound(origin, score, better):
    """The spread is 3 points: the bound is 7.5 with y's three seeds alone, and 15 with one more of x."""
    board = [record("x", score, source=origin, outside_data="other"), *seeded("y", 0.77, 0.8, 0.83)]
    assert bench.compare("x", "y", board)[0].better == better


def test_a_pretraining_lends_its_seeds_once_however_often_it_was_scored():
    pair = [record(name, 0.8, setting={"evaluation": "finetune"}) for name in "xy"]
    probed, knn = (seeded("z", 0.5, 0.52, 0.54, setting={"evaluation": name}) for name in ("probe", "knn"))
    [found] = bench.compare("x", "y", [*pair, *probed, *knn])
    assert found.by_seeds == pytest.approx(stats.t.ppf(0.975, 2) * 0.02 * 2**0.5)


@pytest.mark.slow
@pytest.mark.parametrize(("spread", "by_split"), [(0, 0), (0.01, 0), (0.04, 0), (0, 0.04)])
def test_equal_methods_are_seldom_called_different_whatever_their_seeds_and_splits_do(spread, by_split):
    random, labels, called = np.random.default_rng(0), np.arange(600) % 2, []
    for _ in range(150):
        board = []
        for name, count in {"a": 3, "b": 3, "c": 1, "d": 1}.items():
            splits = random.normal(0, by_split, (3, 1))
            for seed in range(count):
                right = random.random(600) < random.normal(0.75, spread) + splits
                board.append(record(name, predictions(labels, right), seed=seed))
        [ranking] = Rankings(board).cells.values()
        called += [ranking.differences[pair].is_real for pair in combinations(ranking.rows, 2)]
    print(f"seeds {spread}, splits {by_split}: {np.mean(called):.1%} called different")
    assert np.mean(called) <= 0.05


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
    assert floor.margin == pytest.approx(1.96 * variance**0.5, rel=0.05)


def test_a_cell_that_few_methods_have_is_not_in_the_mean(matrix):
    board = [*matrix, record("x", 0.1, source="c")]
    assert shown(board, "Mean", "c → a (not in the mean)", overall=True)[0] == ["75.0", "10.0"]


def test_a_row_without_predictions_has_an_interval_and_no_rank():
    [path, _] = saved([record("x", 0.8), record("y", 0.7)])
    before = shown(bench.read_results("results"), "Rank", "95% CI°")
    path.with_suffix(".npz").unlink()
    assert shown(bench.read_results("results"), "Rank", "95% CI°") == [
        ["-", before[0][1]],
        ["1", before[1][1]],
    ]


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


def test_the_floors_lend_no_spread(cli):
    board = [record("x", 0.8), record("y", 0.77, seed=1), *seeded("floor", 0.5, 0.56)]
    [found] = bench.compare("x", "y", board)
    assert (found.seeded, found.better) == (False, "x")
    saved(board)
    assert "¹ No pretrained row has several seeds" in cli("compare", "x", "y").out
    assert any("No pretrained row has several seeds" in note for note in lay_out("", board).notes)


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
    names = [name for [name] in shown(bench.read_results("results"), "Method")][:-1]
    assert "x (k=[1, 2], code=a) †" in names
    found = [json.loads(cli("compare", name, "last", "--json").out) for name in names]
    assert [one["score_a"] for [one] in found] == pytest.approx([0.9, 0.8, 0.8, 0.7, 0.6, 0.5, 0.5])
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
