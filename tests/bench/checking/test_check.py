import json
from pathlib import Path

import pytest
import torch

import bench
import toys
from bench.checking.check import BUILT_IN
from bench.methods import gcmae, mae, moco


def moved(method):
    [checked] = bench.check(method)
    assert checked.error is None
    assert checked.passed == (not checked.moved)
    return {one.figure for one in checked.moved}


def test_every_method_that_trains_has_references():
    assert sorted(json.loads(BUILT_IN.read_text())["methods"]) == toys.TRAINABLE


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
        latent, tokens = self.encode(patches, visible), []
        with self.decoder.blocks.register_forward_hook(lambda module, inputs, output: tokens.append(output)):
            self.decoder(latent, visible, hidden)
        predictions = self.decoder.pred(self.decoder.norm(tokens[0][:, 1 : latent.shape[1]]))
        return latent, mae.reconstruction_error(predictions, mae.pick(patches, visible), True)

    monkeypatch.setattr(mae.MAE, "autoencode", autoencode)
    assert {"loss: reconstruction by step 6", "features: sketch"} <= moved("mae")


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
    loose = dict.fromkeys(["loss", "movement", "features", "score"], 9.0)
    references.write_text(json.dumps(json.loads(references.read_text()) | {"tolerances": loose}))
    assert cli(*command).code == 0

    with path.open("a") as file:
        file.write("MineMethod.schedule = lambda self, progress: 1 / 0\n")
    before, done = references.read_bytes(), cli(*command, "--update")
    assert (done.code, "ZeroDivisionError" in done.out) == (1, True)
    assert (references.read_bytes(), BUILT_IN.read_bytes()) == (before, built_in)


def test_a_figure_that_comes_or_goes_fails():
    bench.check(toys.Linear, references="other.json", update=True)
    Path("bench-check.json").write_text(Path("other.json").read_text().replace("error by step 3", "old"))
    [checked] = bench.check(toys.Linear)
    assert list(map(str, checked.moved)) == ["loss: old is gone", "loss: error by step 3 is new"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "no file of references"),
        ('{"format": 2}', "Upgrade"),
        ('{"format": 1, "tolerance": 1}', "tolerance"),
    ],
)
def test_a_bad_file_of_references_is_named_and_kept(cli, text, message):
    Path("mine.json").write_text(text)
    done = cli("check", "--method", "mae", "--references", "mine.json", "--update")
    assert (done.code, message in done.err, Path("mine.json").read_text()) == (2, True, text)
