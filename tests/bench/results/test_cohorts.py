"""Targets that share patients or slides vary together, and their records name none."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import bench
import toys
from bench.evaluation.predictions import Predictions
from bench.results.ranking import Rankings
from bench.steps.data import Select
from bench.steps.links import Links
from made_up import predictions, record, saved

SLIDES, LABELS = np.repeat(np.arange(12), 20), np.arange(240) % 2
RIGHT = np.random.default_rng(0).random((2, 240)) < np.linspace([0.3, 0.9], [0.9, 0.6], 12)[SLIDES].T


def linked(right=RIGHT[0], groups=SLIDES, **links):
    return replace(predictions(LABELS, right, groups), links=links)


def overall_std(*board):
    [overall] = Rankings(board).overall
    return overall.ranking.rows[0].estimate.std


def test_a_second_target_on_the_same_patients_adds_no_patients():
    alone = overall_std(record("x", linked()), record("x", linked(), source="b"))
    first, renumbered = record("x", linked(a=SLIDES)), 11 - SLIDES
    assert overall_std(first, record("x", linked(groups=renumbered, a=SLIDES), target="b")) == pytest.approx(
        alone
    )
    assert overall_std(first, record("x", linked(b=SLIDES), target="b")) == pytest.approx(alone / 2**0.5)


def test_patients_that_only_one_target_has_stay_apart():
    def std(*shared):
        some = np.where(np.isin(SLIDES, shared), SLIDES, -1)
        return overall_std(record("x", linked(a=SLIDES)), record("x", linked(a=some), target="b"))

    scores = RIGHT[0].reshape(12, 20).mean(axis=1)
    squares = (scores - scores.mean()) ** 2 / (12 * 11)
    assert std(0, 5, 11) ** 2 == pytest.approx((squares.sum() + squares[[0, 5, 11]].sum()) / 2)


@pytest.mark.parametrize("knows", ["one row", "the relative"])
def test_all_rows_take_the_best_known_groups(knows):
    tiles = np.arange(240)
    board = [record(name, linked(right, None, a=tiles)) for name, right in zip("xy", RIGHT, strict=True)]
    [by_tile] = bench.compare("x", "y", board)
    if knows == "one row":
        board[0] = record("x", linked(RIGHT[0], None, a=tiles, b=SLIDES))
    else:
        board.append(record("z", linked(a=tiles, b=SLIDES), target="b"))
    saved(board)
    found = bench.compare("x", "y")[0]
    [by_slide] = bench.compare("x", "y", [record("x", linked(RIGHT[0])), record("y", linked(RIGHT[1]))])
    assert (found.low, found.high) == pytest.approx((by_slide.low, by_slide.high))
    assert found.low < by_tile.low - 0.02
    assert (found.optimistic, by_tile.optimistic) == (False, True)


@pytest.mark.parametrize(("unknown", "units", "over"), [(20, 31, "groups"), (40, 50, "tiles")])
def test_tiles_that_no_relative_has_are_a_group_each(unknown, units, over):
    said = linked(groups=None, b=np.where(np.arange(240) < unknown, -1, SLIDES))
    interval = record("x", said).interval
    assert (interval.units, interval.over) == (units, over)


def test_links_come_back_whole_and_those_of_other_tiles_are_a_damaged_file():
    links = dict(zip("ab", np.random.default_rng(0).integers(-1, 50, (2, 240)), strict=True))
    [path] = saved([record("x", linked(RIGHT, np.arange(240) % 7, **links))])
    np.testing.assert_equal(bench.read_results("results")[0].predictions.links, links)
    with np.load(packed := path.with_suffix(".npz")) as file:
        columns = dict(file)
    np.savez(packed, **columns | {"links": columns["links"][:, 1:]})
    with pytest.raises(bench.BenchError, match="damaged"):
        bench.read_results("results")


def select(name, samples, fixed_test=False, most=None):
    return Select(toys.dataset(name, samples), fixed_test, most, None, 0)


def test_patients_are_matched_by_id_whatever_the_design_and_the_spelling():
    ours = toys.samples(tested=0)
    theirs = [
        replace(one, group=one.group.replace("slide", "Slide_0")) for one in toys.samples(1, 6, tested=0)
    ]
    context, whole = toys.context(), select("ours", ours)
    capped, relative = select("ours", ours, fixed_test=True, most=40), select("theirs", theirs[12:])
    [(key, their_numbers)] = context.get(Links(relative, ())).items()
    known = dict(zip(context.get(relative).manifest.groups, their_numbers, strict=True))
    own = set()
    for tiles in (whole, capped):
        links, ids = context.get(Links(tiles, (relative,))), context.get(tiles).manifest.groups
        assert links[key].tolist() == [known.get(f"Slide_0{name[-1]}", -1) for name in ids]
        own |= {
            (other, *pair) for other in links.keys() - {key} for pair in zip(ids, links[other], strict=True)
        }
    assert len(own) == 8


def test_tiles_without_ids_take_the_slide_of_the_same_pixels_unless_two_slides_have_them():
    samples = toys.samples(tested=0)
    twice = replace(samples[0], origin="again", group="slide7")
    context, bare = toys.context(), select("bare", toys.changed(samples, group=None))
    relative = select("slides", [*samples[:-5], twice])
    [key] = context.get(Links(relative, ()))
    found = dict(
        zip(context.get(bare).manifest.origins, context.get(Links(bare, (relative,)))[key], strict=True)
    )
    expected = [-1, *(int(one.group[-1]) for one in samples[1:-5]), *[-1] * 5]
    assert [found[one.origin] for one in samples] == expected


def test_a_relative_that_does_not_open_is_passed_over():
    tiles, context = select("ours", toys.samples()), toys.context()
    assert len(context.get(Links(tiles, (select("empty", []),)))) == 1


def test_a_run_s_record_has_its_design_and_its_relative_s_slides_but_no_id(monkeypatch):
    toys.keep_floors(monkeypatch)
    samples = [replace(one, group=f"TCGA-ZZ-000{one.group[-1]}") for one in toys.samples(tested=3)]
    bare = toys.dataset("bare", toys.changed(samples, group=None), cohort="one")
    slides = toys.dataset("slides", samples, cohort="one")
    made, _ = toys.run(toys.Linear, bare, [bare, slides], out="results")
    assert (made.design, made.interval.over, made.interval.units) == ("official test part", "groups", 3)
    [packed] = Path("results").glob("*_bare_bare_*.npz")
    assert sorted(len(set(groups)) for groups in Predictions.load(packed).links.values()) == [3, 36]
    with np.load(packed) as columns:
        assert "zz-" not in f"{made.to_json()}{[columns[name].tolist() for name in columns]}".lower()
