"""Cutting slides side by side, and always in other processes, since a damaged file can crash its decoder."""

import multiprocessing
import os
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.process import BaseProcess
from threading import Thread

from bench.progress import note, progress
from bench.slides.cutting import cut_slide
from bench.slides.folder import TileFolder
from bench.slides.job import Job, SlideResult

MOST_WORKERS = 8
"""By default. Each may take a gigabyte."""


def cut_slides(jobs: Sequence[Job], folder: TileFolder, workers: int | None = None) -> list[SlideResult]:
    """In the jobs' order. Finished slides are not cut again, and spare workers help with the rest."""
    results = {job.name: result for job in jobs if (result := folder.finished(job))}
    if results:
        note(f"Already cut: {len(results)} of {len(jobs)} slides.")
    waiting = [job for job in jobs if job.name not in results]
    workers = workers or min(os.cpu_count() or 1, MOST_WORKERS)
    processes = max(1, min(workers, len(waiting)))
    threads = workers // processes
    if waiting:
        with progress("Tiling", len(waiting), quiet=processes == 1) as advance:
            for result in _in_processes(waiting, folder, processes, threads, quiet=processes > 1):
                results[result.slide] = result
                advance()
    return [results[job.name] for job in jobs]


def _serve_parent() -> None:
    """A worker ends with its parent, or it would write into a folder that a new run has taken over."""

    def end_with(parent: BaseProcess) -> None:
        parent.join()
        os._exit(1)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    Thread(target=end_with, args=[multiprocessing.parent_process()], daemon=True).start()


def _in_processes(
    jobs: Sequence[Job], folder: TileFolder, workers: int, threads: int, *, quiet: bool
) -> Iterator[SlideResult]:
    """A crash in a decoder takes the whole pool with it, so its unfinished slides then get a process each."""
    others = set(multiprocessing.active_children())
    lost, pool = [], ProcessPoolExecutor(workers, initializer=_serve_parent)
    try:
        futures = {pool.submit(cut_slide, job, folder, quiet, threads): job for job in jobs}
        for future in as_completed(futures):
            try:
                yield future.result()
            except BrokenProcessPool:
                lost.append(futures[future])
    except BaseException:
        for worker in set(multiprocessing.active_children()) - others:  # or each would finish its slide first
            worker.terminate()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
    for job in lost:
        if len(jobs) > 1:
            yield from _in_processes([job], folder, 1, threads, quiet=quiet)
        else:
            error = "The process that read it died. The file may be corrupt, or memory short."
            yield SlideResult(slide=job.name, error=error, failed=True)
