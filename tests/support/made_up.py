"""Predictions and records of a chosen quality, without any training."""

from pathlib import Path

import numpy as np

from bench.evaluation.predictions import Predictions
from bench.results.files import write_record
from bench.results.record import Interval, Metric, Record

TILES = 2000


def predictions(labels, right, groups=None):
    """`right` has a row for each repeat."""
    right = np.atleast_2d(right)
    repeat, tile = (index.ravel() for index in np.indices(right.shape))
    groups = np.full(len(labels), -1) if groups is None else groups
    return Predictions(repeat, tile, groups[tile], labels[tile], labels[tile] + ~right.ravel())


def scoring(score, start=0):
    """Exactly that share of each class is right, from tile `start` on."""
    right = np.roll(np.arange(TILES) < round(score * TILES), start)
    return predictions(np.arange(TILES) % 2, [right, right])


def record(method, score, source="a", target="a", seed=0, provenance=None, **changes):
    """`score` is a fraction or predictions."""
    said = scoring(score) if isinstance(score, float) else score
    repeats = [
        (said.label[said.repeat == n], said.predicted[said.repeat == n]) for n in np.unique(said.repeat)
    ]
    recalls = [[(p[y == label] == label).mean() for label in np.unique(y)] for y, p in repeats]
    floor = method == "floor"
    source = None if floor else source
    fields = {
        "suite": "s",
        "protocol": "p",
        "protocol_version": 1,
        "method": method,
        "variant": {},
        "source": source,
        "target": target,
        "relation": source and ("in-domain" if source == target else "cross-disease"),
        "setting": {"evaluation": "probe"},
        "metrics": {
            "accuracy": Metric.of([(y == p).mean() for y, p in repeats]),
            "balanced_accuracy": Metric.of([np.mean(own) for own in recalls]),
        },
        "interval": Interval.of(said),
        "chosen": {},
        "floor": floor,
        "supervised": False,
        "outside_data": None,
        "synthetic": False,
        "feature_spread": 0.5,
        "collapsed": False,
        "cost": {"parameters": 1000, "tiles": 10, "steps": 10, "seconds": 10, "flops": 10**12 * bool(source)},
        "notes": [f"{target}: a copy."],
        "provenance": {
            "command": f"bench run --method {method} --seed {seed}",
            "config": {"suite": {"epochs": 8, "repeats": len(repeats)}, "protocol": {}, "method": {}},
            "changes": {},
            "search": None,
            "data": {"target": target} | ({"source": source} if source else {}),
            "seed": seed,
            "packages": {},
            **dict.fromkeys(["code", "weights", "commit", "device", "precision"], "x"),
            **(provenance or {}),
        },
    }
    return Record(**fields | changes).with_predictions(said)


def saved(records, folder="results"):
    return [write_record(Path(folder), record) for record in records]
