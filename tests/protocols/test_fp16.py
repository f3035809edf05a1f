import pytest
import torch

import bench
import toys
from bench.results.plots import plot
from bench.results.tables import lay_out
from bench.training.hardware import tf32

WIDE = {"vit.width": 64, "epochs": 1}


@pytest.fixture(autouse=True)
def no_floors(monkeypatch):
    toys.keep_floors(monkeypatch)


def passes(method, **options):
    results = toys.run(method, protocol="fp16", **options)
    assert [record.setting["precision"] for record in results] == ["fp32", "fp16-stored", "fp16-computed"]
    return results


def test_the_file_is_half_the_size_and_each_pass_computes_in_its_own_type(monkeypatch):
    toys.run("mae", settings=WIDE, precision="bf16")
    seen, forward = [], torch.nn.Linear.forward

    def noting(self, inputs):
        outputs = forward(self, inputs)
        seen.append((outputs.dtype, torch.equal(self.weight, self.weight.half().to(self.weight))))
        return outputs

    monkeypatch.setattr(torch.nn.Linear, "forward", noting)
    results = passes("mae", settings=WIDE | {"protocol.cpu_sample": 10}, precision="bf16")
    assert list(dict.fromkeys(seen)) == [(torch.float32, False), (torch.float32, True), (torch.float16, True)]
    exact, stored, computed = (record.rounding for record in results)
    assert stored.file_bytes / exact.file_bytes == pytest.approx(0.5, abs=0.005)
    assert (exact.cosine, exact.agreement, exact.score_change) == (1, 1, 0)
    assert 0.999 < computed.cosine < 1 and stored.cosine < 1
    assert [(r.tiles, r.sampled, r.passed) for r in (stored, computed)] == [
        (24, False, True),
        (10, True, True),
    ]
    assert (len(results[2].predictions.tile), computed.score_change) == (20, 0)
    assert "CPU" in computed.device


@pytest.mark.parametrize(("weight", "passed"), [(1e6, [True, False, False]), (3e4, [True, True, False])])
def test_overflow_fails_the_check_and_gets_no_score(weight, passed):
    results = passes(toys.Huge, settings={"method.weight": weight})
    assert [record.rounding.passed for record in results] == passed
    assert [record.metrics["accuracy"].mean is not None for record in results] == passed
    broken = results[2].rounding
    assert (broken.agreement, broken.cosine, broken.score_change) == (0, None, None)
    assert "FAIL: non-finite" in lay_out("", results).tables[0].rows[2].cells[3]
    assert plot("", results).axes[0].get_yticklabels()[0].get_text().startswith("FAIL")


def test_weights_that_vanish_fail_by_score_agreement_and_cosine():
    class Faint(toys.Huge):
        def encoder(self):
            self.network[2].bias.data.zero_()
            self.preprocess.std.fill_(1e-10)
            return super().encoder()

    _, stored, _ = passes(bench.register("faint")(Faint), settings={"method.weight": 1e-9})
    assert stored.rounding.exceeded == ("score", "agreement", "cosine")
    assert stored.rounding.score_change < -0.2


@pytest.mark.parametrize("name", ["cs-co", "transpath", "colour-histogram"])
def test_other_encoders_and_a_redrawn_test_part(name):
    target = toys.dataset("redrawn", toys.samples(seed=3, tested=0))
    before = toys.run(name, target=target, settings={"epochs": 0})[0]
    results = passes(name, target=target, settings={"epochs": 0, "protocol.cpu_sample": 4})
    assert results[0].metrics["accuracy"] == before.metrics["accuracy"]
    assert results[2].rounding.cosine > 0.99


def test_tf32_is_off_meanwhile():
    with tf32(allowed=False):
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["gcmae", "simclr"])
def test_a_gpu_runs_half_precision_over_the_whole_test_part(name):
    results = passes(name, device="cuda", precision="auto", settings=WIDE | {"protocol.cpu_sample": 4})
    exact, _, computed = (record.rounding for record in results)
    assert (computed.tiles, computed.sampled, computed.device) == (24, False, torch.cuda.get_device_name())
    assert (computed.non_finite, computed.cosine > 0.999) == (0, True)
    assert exact.peak_bytes > exact.file_bytes / 2 and computed.peak_bytes > computed.file_bytes / 2


@pytest.mark.cuda
def test_a_gpu_runs_the_other_protocols():
    options = {
        "device": "cuda",
        "precision": "auto",
        "protocol": "noise,corruption,stain",
        "evaluation": "probe,knn,finetune",
    }
    assert all(record.metrics["auc"].mean is not None for record in toys.run("gcmae", **options))


def test_an_encoder_s_own_forward_is_used():
    class Signs(bench.Encoder):
        def forward(self, tiles):
            return -super().forward(tiles)

    @bench.register("signs")
    class Mine(toys.Linear):
        def encoder(self):
            return Signs(self.network, self.preprocess)

    assert [record.metrics["auc"] for record in passes(Mine)] == [toys.run(Mine)[0].metrics["auc"]] * 3


def test_it_lays_out_its_own_board_and_without_it_the_ordinary_tables_serve():
    results = passes("vit-random")
    own = lay_out("", results)
    ordinary = lay_out("", [record.model_copy(update={"protocol": "gone"}) for record in results])
    assert (len(own.tables), len(ordinary.tables)) == (2, 3)
    assert own.tables[0].header != ordinary.tables[0].header
