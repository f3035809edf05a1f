import json
from functools import cache
from pathlib import Path

import pytest
import torch

import bench
import toys
from bench.checking.check import BUILT_IN
from bench.checking.references import References
from bench.datasets import synthetic
from bench.methods import dino, gcmae, mae, moco
from bench.registry import METHODS
from bench.training.optim import adamw


@pytest.fixture(scope="module", autouse=True)
def tiles_drawn_once():
    """Each check has an empty home, and would spend most of its time drawing the same tiles."""
    drawn = cache(synthetic.draw_tile)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(synthetic, "draw_tile", lambda *tile: drawn(*tile).copy())
        yield


def moved(method):
    [checked] = bench.check(method)
    assert checked.error is None
    assert checked.passed == (not checked.moved)
    return {one.figure for one in checked.moved}


def test_every_method_that_trains_has_references():
    assert sorted(json.loads(BUILT_IN.read_text())["methods"]) == toys.TRAINABLE


@pytest.mark.slow
def test_the_thread_count_does_not_matter_and_the_cache_is_left_alone(home):
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        assert all(checked.passed for checked in bench.check("gcmae,mae,moco-v2"))
    finally:
        torch.set_num_threads(threads)
    assert not list(home.iterdir())


def test_gcmae_without_its_contrast_fails(cli, monkeypatch):
    built = gcmae.GCMAE.__init__
    monkeypatch.setattr(
        gcmae.GCMAE,
        "__init__",
        lambda self, config, setup: built(self, config.model_copy(update={"contrast_weight": 0}), setup),
    )
    done = cli("check", "--method", "gcmae,mae")
    assert done.code == 1
    assert "gcmae: FAILED\n  loss: contrast by step 3 moved from" in done.out
    assert "\nmae: ok" in done.out


def test_moco_with_a_frozen_key_encoder_fails(monkeypatch):
    monkeypatch.setattr(moco, "update_momentum", lambda *arguments: None)
    assert "movement: weights of key" in moved("moco-v2")


def test_mae_scored_on_its_visible_patches_fails(monkeypatch):
    def autoencode(self, images, visible, hidden):
        patches = mae.patchify(images, self.setup.vit.patch)
        latent = self.encode(patches, visible)
        predictions = self.decoder(latent, visible, hidden)
        return latent, mae.reconstruction_error(predictions, mae.pick(patches, visible), True)

    monkeypatch.setattr(mae, "last_outputs", lambda blocks, tokens, rows: blocks(tokens)[:, 1 : rows.start])
    monkeypatch.setattr(mae.MAE, "autoencode", autoencode)
    assert {"loss: reconstruction by step 6", "features: sketch"} <= moved("mae")


@pytest.mark.slow
def test_a_method_of_one_s_own(cli):
    built_in, command = BUILT_IN.read_bytes(), ("check", "--method", "./mine.py")
    path = bench.new_method("mine")
    first = cli(*command)
    assert (first.code, "Add --update once" in first.err) == (2, True)
    assert cli(*command, "--update").out == "mine: updated in bench-check.json\n"
    assert cli(*command)[:2] == (0, "mine: ok\n")

    with path.open("a") as file:
        file.write("\nMineMethod.schedule = lambda self, progress: 0.1\n")
    done = cli(*command, "--json")
    [checked] = json.loads(done.out)
    assert (done.code, checked["passed"]) == (1, False)
    assert any(one["figure"].startswith("movement") for one in checked["moved"])

    references = Path("bench-check.json")
    loose = dict.fromkeys(["loss", "movement", "features", "score", "recipe"], 9.0)
    references.write_text(json.dumps(json.loads(references.read_text()) | {"tolerances": loose}))
    assert cli(*command).code == 0

    with path.open("a") as file:
        file.write("MineMethod.schedule = lambda self, progress: 1 / 0\n")
    before, done = references.read_bytes(), cli(*command, "--update")
    assert (done.code, "ZeroDivisionError" in done.out) == (1, True)
    assert (references.read_bytes(), BUILT_IN.read_bytes()) == (before, built_in)


def test_a_changed_weight_decay_fails(monkeypatch):
    monkeypatch.setattr(
        "bench.training.recipe.adamw", lambda model, rate, decay, betas: adamw(model, rate, 0.04, betas)
    )
    [checked] = bench.check("mae")
    [one] = checked.moved
    assert (one.figure, one.change) == ("optimiser: weight_decay", pytest.approx(0.2))


def test_decay_on_biases_fails(monkeypatch):
    def everywhere(model, rate, decay, betas):
        return torch.optim.AdamW(model.parameters(), rate, betas, weight_decay=decay)

    monkeypatch.setattr("bench.training.recipe.adamw", everywhere)
    assert "optimiser: weight_decay" in moved("mae")


def test_a_changed_schedule_of_the_decay_fails(monkeypatch):
    monkeypatch.setattr(dino, "along_cosine", lambda start, end, progress: start + (end - start) * progress)
    assert "optimiser: weight_decay" in moved("dino")


def test_a_schedule_that_differs_only_between_the_steps_fails(monkeypatch):
    monkeypatch.setattr(moco.MoCoV1, "schedule", lambda self, at: 0.1 ** ((at >= 0.7) + (at >= 0.9)))
    assert moved("moco-v1") == {"schedule: pretrain"}


def test_a_changed_default_that_a_short_run_scales_away_fails(monkeypatch):
    class Config(moco.MoCoV2.Config):
        momentum: float = 0.99
        added: int = 1

    monkeypatch.setattr(moco.MoCoV2, "Config", Config)
    assert moved("moco-v2") == {"setting: momentum"}


@pytest.fixture
def adapter(monkeypatch):
    """In a folder below its references, under another name than the method's. Of the built-ins, only mae."""
    monkeypatch.setattr(METHODS, "installed", {"mae": METHODS.get("mae")})
    Path("nets").mkdir()
    path = bench.new_method("mine").rename("nets/contrast.py")
    bench.check(path, update=True)
    return path


def verdicts(**options):
    return {checked.method: checked.passed for checked in bench.check(**options)}


def test_the_bare_check_covers_the_adapters_in_the_references(adapter, cli):
    built_in = BUILT_IN.read_bytes()
    Path("nets/copy.py").write_text(adapter.read_text())
    adapter.write_text(adapter.read_text().replace("weight_decay: float = 0.05", "weight_decay: float = 0.1"))
    done = cli("check", "--json")
    assert done.code == 1
    assert {one["method"]: one["passed"] for one in json.loads(done.out)} == {"mae": True, "mine": False}
    assert [checked.method for checked in bench.check(update=True) if checked.updated] == ["mine"]
    assert BUILT_IN.read_bytes() == built_in


def test_an_adapter_is_found_from_the_folder_of_its_references(adapter, monkeypatch):
    monkeypatch.chdir("nets")
    assert verdicts(references="../bench-check.json") == {"mine": True}


@pytest.mark.slow
def test_references_of_version_1_still_check(adapter, cli):
    file = Path("bench-check.json")
    kept = ("loss", "movement", "features", "score")
    entry = json.loads(file.read_text())["methods"]["mine"]
    old = {
        "torch": entry["torch"],
        "figures": {k: v for k, v in entry["figures"].items() if k.startswith(kept)},
    }
    file.write_text(json.dumps({"format": 1, "tolerances": {"loss": 0.002}, "methods": {"mine": old}}))
    assert verdicts() == {"mae": True, "mine": True}
    adapter.write_text(adapter.read_text().replace("logits = first", "logits = 2 * first"))
    assert verdicts(references=file) == {"mine": False}
    bench.check(references=file, update=True)
    saved = References.load(file)
    assert (saved.format, saved.tolerances.loss, saved.methods["mine"].file) == (2, 0.002, "nets/contrast.py")


@pytest.mark.parametrize("text", [None, "", "bench.check(MineMethod, update=True)"])
def test_an_adapter_that_cannot_be_checked_stops_the_check(adapter, cli, text):
    before = Path("bench-check.json").read_bytes()
    if text is None:
        adapter.unlink()
    else:
        adapter.write_text(text and adapter.read_text().replace("0.05", "0.5") + text)
    assert (cli("check").code, Path("bench-check.json").read_bytes()) == (2, before)


def test_stored_references_open():
    stored = References.load(Path(__file__).parents[2] / "stored/v2/bench-check.json")
    assert stored.methods["mine"].file == "mine.py"
    assert stored.methods["mine"].figures["optimiser: betas[1]"] == (0.999,) * 6


def test_a_figure_that_comes_or_goes_fails():
    bench.check(toys.Linear, references="other.json", update=True)
    Path("bench-check.json").write_text(Path("other.json").read_text().replace("error by step 3", "old"))
    [checked] = bench.check(toys.Linear)
    assert list(map(str, checked.moved)) == ["loss: old is gone", "loss: error by step 3 is new"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "no file of references"),
        ('{"format": 3}', "Upgrade"),
        ('{"format": 1, "tolerance": 1}', "tolerance"),
    ],
)
def test_a_bad_file_of_references_is_named_and_kept(cli, text, message):
    Path("mine.json").write_text(text)
    done = cli("check", "--method", "mae", "--references", "mine.json", "--update")
    assert (done.code, message in done.err, Path("mine.json").read_text()) == (2, True, text)
