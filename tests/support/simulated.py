"""Pairs of equal methods, whose true score is known. As a script, it prints docs/intervals.md's table.

A tile is classified rightly if a sum of normal effects is positive. Their stds are given in points of score.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import stats

from bench.evaluation.estimate import Effects
from bench.evaluation.grouping import Grouping
from bench.evaluation.jackknife import jackknife
from bench.evaluation.predictions import Predictions

TRUTH = 0.7
POINT = 0.01 / stats.norm.pdf(stats.norm.ppf(TRUTH))
KATHER = np.array(  # the tiles of each class on the ten slides of Kather 2016
    [
        [54, 107, 30, 62, 57, 38, 120, 55, 77, 25],
        [51, 50, 170, 124, 27, 54, 68, 23, 31, 27],
        [72, 16, 132, 7, 90, 90, 84, 25, 52, 57],
        [208, 106, 4, 16, 159, 20, 6, 8, 85, 13],
        [15, 2, 111, 141, 32, 20, 59, 193, 21, 31],
        [1, 3, 111, 0, 152, 120, 77, 85, 76, 0],
        [0, 0, 182, 31, 144, 129, 89, 0, 0, 50],
        [0, 0, 0, 0, 0, 590, 0, 0, 0, 35],
    ]
).T


@dataclass(frozen=True)
class Spread:
    """Each effect of a group has two independent parts of this std: one for all its classes, one for each."""

    group: float = 6
    method_by_group: float = 3
    seed: float = 1
    """It has a part for all targets of a pretraining, and one for each."""
    seed_by_group: float = 2


def groups(count, random, rare=None):
    """A layout: by cohort, each target's tiles by group and class. The last class lies in `rare` groups."""
    tiles = random.integers(5, 10 + 500 // count, (count, 3))
    tiles[rare or count :, 2] = 0
    return [[tiles]]


def kather(random):
    return [[KATHER]]


def same_slides(random):
    """As `pcam` and `pcam-hospitals`, which test on the same tiles."""
    tiles = random.integers([2, 15], [22, 45], (128, 2))
    tiles[48:, 1] = 0
    return [[tiles, tiles]]


def five_targets(random):
    """As `small`: Kather's slides, two targets on PCam's slides, and two on 100 patients."""
    nuclei, fields = random.integers(0, 31, (100, 3)), random.poisson(3 * random.exponential(size=(100, 3)))
    return [*kather(random), *same_slides(random), [nuclei, fields]]


def simulate(layout, trials, seeds=(3, 3), spread=Spread(), linked=True):
    """The coverage of a score, how often the methods are called different, and the median half-widths.

    A method with 0 seeds is one that no seed changes.
    """
    random, scores, gaps = np.random.default_rng(0), [], []
    for trial in range(trials):
        if not trial % 20:
            cohorts = layout(random)
            targets = dict(_targets(cohorts, linked))
            grouping = Grouping((name, said) for name, (_, said) in targets.items())
        draw = partial(_by_tile, random, cohorts, targets)
        shared, rows = draw(spread.group, tile=0.6), []
        for method, count in enumerate(seeds):
            noise = spread if count else replace(spread, seed=0, seed_by_group=0)
            own, by_target = draw(spread.method_by_group, tile=0.2), {name: {} for name in targets}
            points = [spread.group, spread.method_by_group, noise.seed, noise.seed_by_group]
            skill = stats.norm.ppf(TRUTH) * np.sqrt(1 + 2 * np.square(POINT * np.array(points)).sum())
            for seed in range(count or 1):
                luck, by_seed = random.normal(), draw(noise.seed_by_group, tile=0.2)
                for name, (_, said) in targets.items():
                    level = skill + POINT * noise.seed * (luck + random.normal())
                    wrong = level + shared[name] + own[name] + by_seed[name] < 0
                    answered = replace(said, predicted=said.label + wrong)
                    by_target[name][seed] = jackknife(answered, name, grouping)
            cells = [Effects.over_seeds(method, one) if count > 1 else one[0] for one in by_target.values()]
            rows.append(Effects.mean(cells))
        scores.append(rows[0].estimate())
        gaps.append((rows[0] - rows[1]).estimate())
    return {
        "covered": np.mean([abs(one.score - TRUTH) <= one.margin for one in scores]),
        "different": np.mean([one.sign != 0 for one in gaps]),
        "margin": 100 * np.median([one.margin for one in scores]),
        "paired margin": 100 * np.median([one.margin for one in gaps]),
    }


def _targets(cohorts, linked):
    for cohort, targets in enumerate(cohorts):
        for number, tiles in enumerate(targets):
            group, label = (np.repeat(index.ravel(), tiles.ravel()) for index in np.indices(tiles.shape))
            links = {f"cohort {cohort}": group} if linked else {}
            said = Predictions(np.zeros_like(group), np.arange(len(group)), group, label, label, links)
            yield f"{cohort}.{number}", (cohort, said)


def _by_tile(random, cohorts, targets, points, tile):
    """By target. A cohort shares its groups' effects, and equal tiles share their own, of variance `tile`."""
    shapes = [first.shape for first, *_ in cohorts]
    effects = [POINT * points * (random.normal(size=(n, 1)) + random.normal(size=(n, c))) for n, c in shapes]
    of_tiles, found = {}, {}
    for name, (cohort, said) in targets.items():
        own = of_tiles.setdefault((cohort, len(said.tile)), random.normal(0, tile**0.5, len(said.tile)))
        found[name] = effects[cohort][said.group, said.label] + own
    return found


CASES = {
    "3 groups": {"layout": partial(groups, 3)},
    "10 groups": {"layout": partial(groups, 10)},
    "100 groups": {"layout": partial(groups, 100)},
    "10 groups, a class in only two": {"layout": partial(groups, 10, rare=2)},
    "Kather's ten slides": {"layout": kather},
    "100 groups, seeds three times as far apart": {"layout": partial(groups, 100), "spread": Spread(seed=3)},
    "The same, against a frozen encoder": {
        "layout": partial(groups, 100),
        "spread": Spread(seed=3),
        "seeds": (3, 0),
    },
    "100 groups, two frozen encoders": {"layout": partial(groups, 100), "seeds": (0, 0)},
    "100 groups, one seed each (¹)": {"layout": partial(groups, 100), "seeds": (1, 1)},
    "Five targets": {"layout": five_targets},
    "Five targets, against a frozen encoder": {"layout": five_targets, "seeds": (3, 0)},
    "Five targets, two frozen encoders": {"layout": five_targets, "seeds": (0, 0)},
    "The same, if shared groups were ignored": {"layout": five_targets, "seeds": (0, 0), "linked": False},
    "Two targets on the same slides, two frozen encoders": {"layout": same_slides, "seeds": (0, 0)},
    "The same, if shared slides were ignored": {"layout": same_slides, "seeds": (0, 0), "linked": False},
}

if __name__ == "__main__":
    for title, case in CASES.items():
        covered, different, margin, paired = simulate(trials=4000, **case).values()
        print(
            f"| {title} | {covered:.1%} | ±{margin:.1f} | {1 - different:.1%} | ±{paired:.1f} |", flush=True
        )
