"""Datasets, methods and a suite that are small enough to run in a moment."""

import dataclasses
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import bench
from bench.engine.graph import Graph
from bench.engine.plan import make_plan
from bench.plugin_index import Index
from bench.registry import DATASETS, METHODS
from bench.steps.data import Select, Store
from bench.suites.suite import load_suite
from bench.tiles.manifest import Manifest
from bench.tiles.splits import cross_validation
from bench.training.hardware import Hardware
from bench.transforms.preprocess import Preprocess, to_float

SUITE = str(Path(__file__).with_name("toy.toml"))
INFO = bench.DatasetInfo(
    disease="toy",
    organ="none",
    microns_per_pixel=None,
    classes=("blue", "red"),
    licence="CC0",
    citation="none",
    synthetic=True,
)
TRAINABLE = [name for name, method in METHODS.installed.items() if method.stages]
LOCAL = [name for name, method in METHODS.installed.items() if not method.outside_data]


def picture(seed, red=False, side=32):
    """Noise whose mean colour tells its class, most of the time."""
    random = np.random.default_rng(seed)
    tint = random.normal(128, 12, 3) + np.array([15, 0, -15]) * (1 if red else -1)
    return Image.fromarray(random.normal(tint, 30, (side, side, 3)).clip(0, 255).astype(np.uint8))


def samples(seed=0, groups=8, each=12, tested=2):
    return [
        bench.Sample(
            f"{group}/{tile}",
            partial(picture, [seed, group, tile], red=tile % 2),
            INFO.classes[tile % 2],
            f"slide{group}",
            ("test" if group < tested else "train") if tested else None,
        )
        for group in range(groups)
        for tile in range(each)
    ]


def dataset(name, listed=None, **info):
    listed = samples() if listed is None else listed
    body = {"info": INFO.model_copy(update=info), "samples": lambda self, root: listed}
    return bench.register(name)(type(name, (bench.Dataset,), body))


def changed(listed, **changes):
    return [dataclasses.replace(sample, **changes) for sample in listed]


TOY = dataset("toy")


def run(method, source=TOY, target=TOY, protocol="transfer", **options):
    options = {"suite": SUITE, "out": None, "device": "cpu", "precision": "fp32"} | options
    return bench.run(method, protocol, source=source, target=target, **options)


def dry_run(method, protocol="transfer", **options):
    place = {"suite": SUITE, "source": TOY, "target": TOY, "device": "cpu", "precision": "fp32"}
    return bench.dry_run(method, protocol, **place | options)


def context():
    return bench.Context.on(Hardware("cpu", "fp32"))


def graph(method, source=TOY, target=TOY, protocol="transfer", **options):
    """Planned, and not run."""
    planned = Graph(make_plan(method, protocol, SUITE, source, target, **options), context())
    planned.add_protocols()
    return planned


def steps(planned, kind):
    return [node for node in planned.nodes if type(node) is kind]


def stored(name, size):
    return context().get(Store(Select(DATASETS.get(name), False, None, None, 0), size))


def record_of(results, method, **setting):
    [record] = [r for r in results if r.method == method and setting.items() <= r.setting.items()]
    return record


def keep_floors(monkeypatch, *names):
    """The others would only cost time."""
    for name, method in METHODS.installed.items():
        monkeypatch.setattr(method, "floor", name in names)


def install(monkeypatch, registry, *plugins, alone=False):
    """As if a package brought them. `alone` hides the built-ins."""
    added = {plugin.name: plugin for plugin in plugins}
    monkeypatch.setattr(registry, "installed", added if alone else registry.installed | added)
    monkeypatch.setattr(registry, "unindexed", added)
    if alone:
        monkeypatch.setattr(registry, "index", Index({}, []))


def entries(home, step):
    return {entry for entry in home.glob(f"cache/{step}/*") if entry.is_dir()}


def manifest(labels, groups=None, splits=None):
    blank = [""] * len(labels)
    return Manifest(
        classes=tuple(map(str, range(max(labels) + 1))),
        origins=np.arange(len(labels)).astype(str),
        labels=np.array(labels),
        groups=np.array(blank if groups is None else groups).astype(str),
        splits=np.array(blank if splits is None else splits),
        pixels=np.arange(len(labels)).astype(str),
        slides=np.array(blank),
    )


def folds(manifest, repeats=1, seed=0, count=5):
    rows = np.flatnonzero(manifest.labels >= 0)
    return cross_validation(manifest, rows, rows, count, repeats, seed)


def build(name, suite=SUITE, seed=0, facts=None, **settings):
    """A method at the suite's sizes, or without a suite at the paper's."""
    sizes = dict(load_suite(suite)[1].architecture) if suite else {}
    facts = {"tiles": 64, "classes": 2, "batch_size": 8, "steps": 100} | (facts or {})
    method = METHODS.get(name)
    torch.manual_seed(seed)
    return method(method.Config(**settings), bench.Setup(**sizes, **facts))


def batch(count=8, side=32):
    tiles = np.stack([picture(number, number % 2, side) for number in range(count)]).transpose(0, 3, 1, 2)
    return bench.Batch(torch.from_numpy(tiles.copy()), torch.arange(count), torch.arange(count) % 2)


def parameters(module, trainable=False):
    return sum(p.numel() for p in module.parameters() if p.requires_grad or not trainable)


@bench.register("linear")
class Linear(bench.Method):
    """Regresses a tile's mean colour."""

    class Config(bench.Settings):
        learning_rate: float = 0.01

    def __init__(self, config, setup):
        super().__init__(config, setup)
        self.network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
        self.preprocess = Preprocess(setup.tile_size, setup.mean, setup.std)

    def views(self, batch):
        return [self.preprocess.normalise(to_float(batch.tiles))]

    def losses(self, views, batch):
        return {"error": (self.network(views[0]) - views[0].mean(dim=(2, 3))).square().mean()}

    def optimiser(self):
        return torch.optim.SGD(self.parameters(), self.config.learning_rate)

    def encoder(self):
        return bench.Encoder(self.network, self.preprocess)


def spy(name="spy", **attributes):
    """A method, and the list that receives every batch it is trained on."""
    seen = []

    def views(self, batch):
        self.batch = batch
        return Linear.views(self, batch)

    hooks = {"views": views, "after_step": lambda self, progress: seen.append(self.batch)}
    return bench.register(name)(type(name, (Linear,), hooks | attributes)), seen


@bench.register("huge")
class Huge(Linear):
    """Its weights, or only its features, lie beyond fp16."""

    class Config(Linear.Config):
        weight: float = 1e6

    stages = ()

    def __init__(self, config, setup):
        super().__init__(config, setup)
        self.network[2].weight.data = config.weight * torch.eye(3)
        self.preprocess = Preprocess(setup.tile_size, (0, 0, 0), (0.1, 0.1, 0.1))
