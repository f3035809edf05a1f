"""Pretrain self-supervised methods on H&E tiles and compare them fairly."""

import ast
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from bench import side_files

# The exports. Each is loaded on first use, so that `bench --help` does not wait for torch.
if TYPE_CHECKING:
    from bench.checking.check import Checked as Checked
    from bench.checking.check import check as check
    from bench.contract import check_method as check_method
    from bench.deployment.applying import Embedding as Embedding
    from bench.deployment.bundle import Model as Model
    from bench.deployment.bundle import load_model as load_model
    from bench.deployment.embedding import embed as embed
    from bench.deployment.embedding import embed_slides as embed_slides
    from bench.deployment.exporting import export_model as export_model
    from bench.deployment.predicting import predict as predict
    from bench.deployment.predicting import summarise_slides as summarise_slides
    from bench.downloads.fetch import fetch_dataset as fetch_dataset
    from bench.engine.run import RunFailed as RunFailed
    from bench.engine.run import dry_run as dry_run
    from bench.engine.run import run as run
    from bench.engine.split_table import write_splits as write_splits
    from bench.engine.step import Context as Context
    from bench.engine.step import Node as Node
    from bench.engine.step import Step as Step
    from bench.engine.study import Study as Study
    from bench.errors import BenchError as BenchError
    from bench.interfaces.dataset import Archive as Archive
    from bench.interfaces.dataset import Dataset as Dataset
    from bench.interfaces.dataset import DatasetInfo as DatasetInfo
    from bench.interfaces.dataset import Download as Download
    from bench.interfaces.dataset import Sample as Sample
    from bench.interfaces.encoder import Encoder as Encoder
    from bench.interfaces.evaluator import BagTask as BagTask
    from bench.interfaces.evaluator import Classified as Classified
    from bench.interfaces.evaluator import EncoderTask as EncoderTask
    from bench.interfaces.evaluator import Evaluator as Evaluator
    from bench.interfaces.evaluator import FeatureTask as FeatureTask
    from bench.interfaces.method import Batch as Batch
    from bench.interfaces.method import Method as Method
    from bench.interfaces.method import Reconstruction as Reconstruction
    from bench.interfaces.method import Setup as Setup
    from bench.interfaces.method import Stage as Stage
    from bench.interfaces.method import gathering as gathering
    from bench.interfaces.method import per_tile as per_tile
    from bench.interfaces.protocol import Protocol as Protocol
    from bench.interfaces.protocol import Sweep as Sweep
    from bench.interfaces.settings import Settings as Settings
    from bench.maintenance.doctor import Finding as Finding
    from bench.maintenance.doctor import doctor as doctor
    from bench.maintenance.pruning import CacheEntry as CacheEntry
    from bench.maintenance.pruning import cache_entries as cache_entries
    from bench.maintenance.pruning import prune_cache as prune_cache
    from bench.publishing.adding import add_to_leaderboard as add_to_leaderboard
    from bench.publishing.latex import latex_table as latex_table
    from bench.publishing.packing import pack_board_data as pack_board_data
    from bench.publishing.site import stale_pages as stale_pages
    from bench.publishing.site import write_leaderboard as write_leaderboard
    from bench.registry import register as register
    from bench.results.comparing import Comparison as Comparison
    from bench.results.comparing import compare as compare
    from bench.results.files import Results as Results
    from bench.results.files import read_results as read_results
    from bench.results.record import Record as Record
    from bench.review.errors import write_errors as write_errors
    from bench.scaffold import new_method as new_method
    from bench.slides.job import SlideResult as SlideResult
    from bench.slides.job import Tiling as Tiling
    from bench.slides.tiling import tile_slides as tile_slides
    from bench.steps.record import Cell as Cell
    from bench.tiles.catalogue import add_dataset as add_dataset
    from bench.tiles.registrations import remove_dataset as remove_dataset
    from bench.tiles.summary import describe_dataset as describe_dataset
    from bench.tiles.summary import write_contact_sheet as write_contact_sheet
    from bench.training.recipe import Recipe as Recipe
    from bench.training.recipe import TwoViewRecipe as TwoViewRecipe

_HOMES = {
    alias.name: str(node.module)
    for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(node, ast.ImportFrom)
    for alias in node.names
    if alias.asname
}

side_files.listen()  # from here on, since a script may read its settings before it defines its method

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'bench' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return __all__
