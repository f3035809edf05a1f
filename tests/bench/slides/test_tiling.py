import json
import multiprocessing
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bench
import toys
from bench.slides import cutting, pool
from scans import PINK, asap, corrupt, grid, labels, paint, rows, slide, square

NEEDS_FORK = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
SMALL = bench.Tiling(size=64)


@pytest.fixture
def slides():
    return [slide(f"in/{name}.tif", paint(512, 256, glass=PINK, seed=n)) for n, name in enumerate("ab")]


def stamps():
    return {path: path.stat().st_mtime_ns for path in Path("out/tiles").glob("*/*.png")}


def test_the_output_is_a_pool_that_pretrains(cli, slides):
    done = cli("tile", "in", "--out", "out", "--size", 64, "--json")
    assert [(r["slide"], r["tiles"], r["error"]) for r in json.loads(done.out)] == [
        ("a", 32, None),
        ("b", 32, None),
    ]
    pixels = np.stack([Image.open(Path("out", row["path"])) for row in rows()]) / 255
    summary = json.loads(Path("out/tiles.json").read_text())
    assert np.allclose(
        [summary["mean"], summary["std"]], [f(pixels, axis=(0, 1, 2)) for f in (np.mean, np.std)]
    )
    assert Image.open("out/overviews/a.jpg").width >= 512
    assert cli("data", "add", "lab", "out").code == 0
    info = bench.describe_dataset("lab")
    assert (info.unlabelled, info.groups, info.classes) == (64, 2, {})
    record = toys.run("mae", source="lab")[0]
    assert (record.cost.tiles, record.relation) == (64, "cross-dataset")


@pytest.mark.parametrize(
    "start", [pytest.param("fork", marks=NEEDS_FORK), pytest.param("spawn", marks=pytest.mark.slow)]
)
def test_workers_give_the_tiles_of_one_process(slides, start, monkeypatch):
    executor, context = pool.ProcessPoolExecutor, multiprocessing.get_context(start)
    monkeypatch.setattr(
        pool, "ProcessPoolExecutor", lambda workers, **options: executor(workers, context, **options)
    )
    capped = bench.Tiling(size=64, max_tiles=5)
    assert bench.tile_slides(slides, "out", capped, workers=2) == bench.tile_slides(
        slides, "one", capped, workers=1
    )
    assert rows() == rows("one")


def test_a_cap_is_a_seeded_sample_for_each_slide_and_label(slides):
    def drawn(out, chosen=slides, **settings):
        bench.tile_slides(chosen, out, bench.Tiling(size=64, **settings), annotations="notes", workers=1)
        return [(row["x"], row["y"], row["label"]) for row in rows(out) if row["slide"] == "a"]

    asap("notes/a.xml", ("Tumor", square(0, 0, 128, 256)))
    five = drawn("five", max_tiles=5)
    assert five == drawn("alone", slides[:1], max_tiles=9)[:5] != drawn("other", max_tiles=5, seed=1)
    assert (
        sorted(label for *_, label in drawn("each", max_tumor=2, max_normal=3))
        == ["normal"] * 3 + ["tumor"] * 2
    )


def test_a_rerun_cuts_only_what_is_missing_or_changed(slides):
    asap("notes/a.xml", ("Tumor", square(0, 0, 64, 64)))

    def recut():
        before = stamps()
        bench.tile_slides(slides, "out", SMALL, annotations="notes", workers=1)
        assert {Path("out", row["path"]) for row in rows()} == stamps().keys()
        return {path.parent.name for path, stamp in stamps().items() if before.get(path) != stamp}

    assert (recut(), recut()) == ({"a", "b"}, set())
    Path("out/records/b.json").write_text('{"format":2,"k')
    assert recut() == {"b"}
    asap("notes/a.xml", ("Tumor", square(64, 0, 128, 64)))
    assert recut() == {"a"}
    slide(slides[1], paint(512, 256, (0, 0, 64, 64, PINK)))
    assert recut() == {"b"}


def test_an_interrupted_slide_is_left_out_and_then_cut_again(slides, monkeypatch):
    visit = cutting.Cutter.visit

    def interrupt(self, pending):
        if self.job.name == "b" and pending.y:
            raise KeyboardInterrupt
        visit(self, pending)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cutting.Cutter, "visit", interrupt)
        bench.tile_slides(slides, "out", SMALL, workers=1)
    assert [file.stem for file in Path("out/records").iterdir()] == ["a"]
    bench.tile_slides(slides[1], "out", SMALL)
    assert len(rows()) == 64


@pytest.mark.parametrize("caps", [{}, {"max_tiles": 7}, {"max_tumor": 2, "max_normal": 3}])
def test_threads_give_the_tiles_of_one(slides, caps):
    def cut(out, workers):
        tiling = bench.Tiling(size=64, **caps)
        results = bench.tile_slides(slides[0], out, tiling, annotations="notes", workers=workers)
        return results, {path.name: path.read_bytes() for path in Path(out).rglob("*.png")}

    asap("notes/a.xml", ("Tumor", square(0, 0, 140, 256)))
    assert cut("many", 8) == cut("one", 1)


def test_a_corrupt_block_costs_other_threads_no_tile():
    corrupt(slide("a.tif", paint(2048, 512, glass=PINK)), *range(0, 64, 2))
    [result] = bench.tile_slides("a.tif", "out", SMALL, workers=8)
    assert (result.tiles, result.skipped) == (128, {"unreadable": 128})


@pytest.mark.parametrize("downsamples", [(), (4,)])
def test_corrupt_tiles_are_counted_and_the_rest_is_cut(downsamples):
    corrupt(slide("a.tif", paint(4608, 128, glass=PINK), downsamples=downsamples), 1)
    [result] = bench.tile_slides("a.tif", "out", SMALL)
    assert (result.failed, result.skipped) == (False, {"unreadable": 4})
    assert labels().keys() == grid(0, 0, 4608, 128) - grid(128, 0, 256, 128)


def test_failed_slides_do_not_stop_the_others(cli, slides):
    corrupt(slides[0])
    Path("in/text.svs").write_text("no slide")
    done = cli("tile", "in", "gone.svs", "--out", "out", "--size", 64, "--json")
    errors = {result["slide"]: result["error"] for result in json.loads(done.out)}
    assert (done.code, errors["b"], len(rows())) == (2, None, 32)
    for name, cause in [("a", "32 are corrupt"), ("text", "cannot be opened"), ("gone", "no file")]:
        assert cause in errors[name]


@NEEDS_FORK
def test_a_worker_that_dies_fails_its_slide_alone(slides, monkeypatch):
    executor, context, cut = pool.ProcessPoolExecutor, multiprocessing.get_context("fork"), cutting._cut
    monkeypatch.setattr(
        pool, "ProcessPoolExecutor", lambda workers, **options: executor(workers, context, **options)
    )
    monkeypatch.setattr(
        cutting, "_cut", lambda s, job, *rest: os._exit(1) if job.name == "a" else cut(s, job, *rest)
    )
    results = bench.tile_slides(slides, "out", SMALL, workers=2)
    assert [(result.failed, result.tiles) for result in results] == [(True, 0), (False, 32)]


def test_a_folder_never_mixes_scales_or_namesakes_and_keeps_edits(slides):
    bench.tile_slides(slides, "out", SMALL, workers=1)
    before, namesake = rows(), slide("elsewhere/a.tif", paint(128, 128, glass=PINK))
    for chosen, tiling, cause in [
        (slides[0], bench.Tiling(size=128), "tiles of b with --size 64"),
        (namesake, SMALL, "another slide a"),
        ([slides[0], namesake], SMALL, "share the slide id a"),
    ]:
        with pytest.raises(bench.BenchError, match=cause):
            bench.tile_slides(chosen, "out", tiling)
    assert rows() == before
    Path("out/manifest.csv").write_text("my edits")
    bench.tile_slides(slides, "out", bench.Tiling(size=128), workers=1)
    assert len(rows()) == len(stamps()) == 16
    assert [file.read_text() for file in Path("out").glob("manifest-edited-*.csv")] == ["my edits"]


def test_a_users_own_files_are_not_replaced(slides):
    Path("out/tiles/a").mkdir(parents=True)
    with pytest.raises(bench.BenchError, match="not made by this command"):
        bench.tile_slides(slides, "out")


def test_a_slides_name_stays_text():
    bench.tile_slides(slide('=1+1,"é".tif', paint(64, 64, glass=PINK)), "out", SMALL)
    assert rows()[0]["slide"] == '\'=1+1,"é"'
    bench.add_dataset("lab", "out")
    assert bench.describe_dataset("lab").tiles == 1


def test_the_output_is_never_read_as_class_folders(slides):
    bench.tile_slides(slides, "all/out", SMALL, workers=1)
    for path in ("all", "all/out/tiles"):
        with pytest.raises(bench.BenchError, match="out is the output of `bench tile`"):
            bench.add_dataset("lab", path)
    Path("all/out/manifest.csv").unlink()
    with pytest.raises(bench.BenchError, match="its tiling did not end"):
        bench.add_dataset("lab", "all/out")


def test_full_resolution_warns_of_mixed_scales(cli):
    files = [slide(f"{mpp}.tif", paint(64, 64, glass=PINK), mpp) for mpp in (0.25, 1)]
    assert "from 0.250 to 1.000" in cli("tile", *files, "--out", "out", "--size", 64, "--mpp", "full").err


def test_an_interrupted_tiling_is_neither_added_nor_run_until_it_is_finished(cli, monkeypatch):
    def interrupted(jobs, folder, workers):
        pool.cut_slides(jobs[:1], folder, workers)
        raise KeyboardInterrupt

    paths = [slide(f"{name}.tif", paint(256, 256, glass=PINK, seed=ord(name))) for name in "ab"]
    bench.tile_slides(paths, "out", bench.Tiling(size=64), workers=1)
    bench.add_dataset("lab", "out")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("bench.slides.tiling.cut_slides", interrupted)
        bench.tile_slides(paths, "out", bench.Tiling(size=64, max_tiles=3), workers=1)
    for command in (["add", "other", "out"], ["info", "lab"]):
        assert "its tiling did not end" in cli("data", *command).err
    bench.tile_slides(paths, "out", bench.Tiling(size=64), workers=1)
    assert bench.describe_dataset("lab").tiles == 32
