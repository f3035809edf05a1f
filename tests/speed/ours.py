"""Each job through the code that `bench run` and `bench tile` use."""

import itertools
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch

import bench
import materials
import toys
from bench.engine.method_spec import specify
from bench.evaluation.features import extract_features
from bench.evaluation.linear import Probe
from bench.evaluation.recipes import ProbeRecipe
from bench.methods.gcmae import InfoNCE, MemoryBank
from bench.registry import METHODS
from bench.storage import home
from bench.suites.suite import load_suite
from bench.tiles.splits import Split
from bench.tiles.store import TileStore
from bench.training.fabric import fabric_for
from bench.training.hardware import Hardware
from bench.training.loader import Loader
from bench.training.loop import train
from bench.training.step import TrainStep
from bench.training.taps import without_idle_taps
from bench.transforms.preprocess import IMAGENET, Preprocess

SMALL = load_suite("small")[1]


def contrast(device):
    bank = MemoryBank(1, materials.WIDTH, momentum=0.5)
    torch.manual_seed(0)
    bank.rows, queries, compared = materials.contrast_inputs(device)

    def work():
        loss = InfoNCE()(bank(queries / 0.07, compared))
        return loss.item(), torch.autograd.grad(loss, queries)[0].cpu().numpy()

    return work


def build(name, suite, **facts):
    """With the suite's recipe."""
    config = specify(METHODS.get(name), load_suite(suite)[1], {}).config
    return toys.build(name, suite, facts=facts, **config.model_dump())


def steps(name, suite, folder, hardware, bank, count, linear_layers=nullcontext):
    """So many steps at the suite's sizes, with a bank as large as a dataset of `bank` tiles has.

    The work gives the losses of the very first steps, before rounding has led two runs apart.
    """
    store, size = TileStore.open(folder), load_suite(suite)[1].batch_size
    fabric = fabric_for(hardware)
    method = build(name, suite, tiles=bank, batch_size=size).to(fabric.device)
    if hardware.compile == "on":
        method.compile(dynamic=False)
    take_step, loader = TrainStep(method, fabric, hardware), Loader(store, np.arange(len(store.tiles)), size)
    batches, losses = loader.batches(range(10**9), 0, fabric.device), []

    def work():
        with hardware.tuned_for_training(), without_idle_taps(method), linear_layers(method):
            losses.extend(take_step(batch, 0.1) for batch in itertools.islice(batches, count))
        return [next(iter(step.values())).item() for step in losses[:3]]

    return work


def stored(dataset, side):
    return toys.stored(dataset, side)


def one_epoch(name, store, hardware):
    loader = Loader(store, np.arange(len(store.tiles)), SMALL.batch_size)
    facts = {"tiles": len(loader.rows), "batch_size": loader.batch_size, "steps": loader.steps_per_epoch}
    with tempfile.TemporaryDirectory() as folder:
        history = train(build(name, "small", **facts), loader, hardware, 0, Path(folder, "last"), name)
    return history.log[-1]["step"]


def epoch(name, dataset, hardware, first=False):
    """The `first` epoch on a dataset also decodes its files into the store."""

    if first:
        os.environ["BENCH_HOME"] = shutil.copytree(home(), "home of its own")

    def work():
        if first:
            shutil.rmtree(home() / "cache", ignore_errors=True)
        return one_epoch(name, stored(dataset, SMALL.tile_size), hardware)

    return work


def probe(device):
    features, labels, draws = materials.probe_inputs()
    features = features.to(device)

    def repeat(draw):
        found = Probe(ProbeRecipe()).classify(bench.FeatureTask(features, labels, materials.CLASSES, draw, 0))
        predicted = found.probabilities.argmax(dim=1).cpu().numpy()
        return (predicted == labels[draw.test]).mean()

    return lambda: np.mean([repeat(Split(*draw, inner=(Split(*draw),))) for draw in draws])


def features(name, store, device, precision):
    encoder = bench.Encoder(materials.network(name), Preprocess(224, *IMAGENET))
    return partial(extract_features, encoder, TileStore.open(store).tiles, device, None, precision=precision)


def tiling(path, out):
    def work():
        shutil.rmtree(out, ignore_errors=True)
        bench.tile_slides(path, out)
        return {tile.stem.partition("_")[2] for tile in out.rglob("*.png")}

    return work


def at_scale(job, folder):
    """The work gives the tiles that it saw, and its peak of memory without mapped files and the bank."""
    store = TileStore.open(folder)

    def anonymous():
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(1024 * int(line.split()[1]) for line in lines if line.startswith("RssAnon"))

    def run():
        if job == "epoch":
            return one_epoch("gcmae", store, Hardware("cpu", "fp32")) * SMALL.batch_size
        return len(extract_features(toys.build("gcmae", "small").encoder(), store.tiles, "cpu", None))

    def work():
        with ThreadPoolExecutor(1) as pool:
            running, peak = pool.submit(run), 0
            while not wait([running], timeout=0.05).done:
                peak = max(peak, anonymous())
        return running.result(), peak - (job == "epoch") * 4 * SMALL.vit.width * len(store.tiles)

    return work
