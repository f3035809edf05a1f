"""Pretrain self-supervised methods on H&E tiles and compare them fairly."""

from importlib import import_module
from typing import TYPE_CHECKING

from bench import side_files

if TYPE_CHECKING:
    from bench.checking.check import Checked as Checked
    from bench.checking.check import check as check
    from bench.contract import check_method as check_method
    from bench.deployment.applying import Embedding as Embedding
    from bench.deployment.applying import embed as embed
    from bench.deployment.applying import predict as predict
    from bench.deployment.bundle import Model as Model
    from bench.deployment.bundle import load_model as load_model
    from bench.deployment.exporting import export_model as export_model
    from bench.downloads.fetch import fetch_dataset as fetch_dataset
    from bench.engine.rehearsal import dry_run as dry_run
    from bench.engine.runner import RunFailed as RunFailed
    from bench.engine.runner import run as run
    from bench.engine.study import Study as Study
    from bench.errors import BenchError as BenchError
    from bench.interfaces.dataset import Archive as Archive
    from bench.interfaces.dataset import Dataset as Dataset
    from bench.interfaces.dataset import DatasetInfo as DatasetInfo
    from bench.interfaces.dataset import Download as Download
    from bench.interfaces.dataset import Sample as Sample
    from bench.interfaces.encoder import Encoder as Encoder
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
    from bench.publishing.site import stale_pages as stale_pages
    from bench.publishing.site import write_leaderboard as write_leaderboard
    from bench.registry import register as register
    from bench.results.comparing import Comparison as Comparison
    from bench.results.comparing import compare as compare
    from bench.results.files import Results as Results
    from bench.results.files import read_results as read_results
    from bench.results.record import Record as Record
    from bench.scaffold import new_method as new_method
    from bench.slides.job import SlideResult as SlideResult
    from bench.slides.job import Tiling as Tiling
    from bench.slides.tiling import tile_slides as tile_slides
    from bench.tiles.catalogue import add_dataset as add_dataset
    from bench.tiles.registrations import remove_dataset as remove_dataset
    from bench.tiles.sheet import write_contact_sheet as write_contact_sheet
    from bench.tiles.summary import describe_dataset as describe_dataset

# Loaded on first use, so that `bench --help` does not wait for torch.
_HOMES = {
    "Archive": "interfaces.dataset",
    "Batch": "interfaces.method",
    "BenchError": "errors",
    "CacheEntry": "maintenance.pruning",
    "Checked": "checking.check",
    "Comparison": "results.comparing",
    "Dataset": "interfaces.dataset",
    "DatasetInfo": "interfaces.dataset",
    "Download": "interfaces.dataset",
    "Embedding": "deployment.applying",
    "Encoder": "interfaces.encoder",
    "Finding": "maintenance.doctor",
    "Method": "interfaces.method",
    "Model": "deployment.bundle",
    "Protocol": "interfaces.protocol",
    "Reconstruction": "interfaces.method",
    "Record": "results.record",
    "Results": "results.files",
    "RunFailed": "engine.runner",
    "Sample": "interfaces.dataset",
    "Settings": "interfaces.settings",
    "Setup": "interfaces.method",
    "SlideResult": "slides.job",
    "Stage": "interfaces.method",
    "Study": "engine.study",
    "Sweep": "interfaces.protocol",
    "Tiling": "slides.job",
    "add_dataset": "tiles.catalogue",
    "add_to_leaderboard": "publishing.adding",
    "cache_entries": "maintenance.pruning",
    "check": "checking.check",
    "check_method": "contract",
    "compare": "results.comparing",
    "describe_dataset": "tiles.summary",
    "doctor": "maintenance.doctor",
    "dry_run": "engine.rehearsal",
    "embed": "deployment.applying",
    "export_model": "deployment.exporting",
    "fetch_dataset": "downloads.fetch",
    "gathering": "interfaces.method",
    "load_model": "deployment.bundle",
    "new_method": "scaffold",
    "per_tile": "interfaces.method",
    "predict": "deployment.applying",
    "prune_cache": "maintenance.pruning",
    "read_results": "results.files",
    "register": "registry",
    "remove_dataset": "tiles.registrations",
    "run": "engine.runner",
    "stale_pages": "publishing.site",
    "tile_slides": "slides.tiling",
    "write_contact_sheet": "tiles.sheet",
    "write_leaderboard": "publishing.site",
}

side_files.listen()  # from here on, since a script may read its settings before it defines its method

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'bench' has no attribute {name!r}")
        return getattr(import_module(f"bench.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
