import bench
import toys
from bench.transforms.corruptions import Brightness


def test_the_precision_of_training_does_not_reach_the_features(monkeypatch):
    @bench.register("unchanged")
    class Unchanged(bench.Protocol):
        version = 1

        def run(self, study):
            for model, target in study.pairs():
                yield study.record(model, target, study.probe(model, target))
                yield study.record(model, target, study.probe(model, target, Brightness(amount=0)))

    toys.keep_floors(monkeypatch)
    target = toys.dataset("redrawn", toys.samples(tested=0))
    rounded = toys.run("vit-random", target=target, protocol=Unchanged, precision="bf16")
    monkeypatch.setenv("BENCH_HOME", "other")
    [exact] = toys.run("vit-random", target=target)
    for record in rounded:
        assert abs(record.metrics["calibration_error"].mean - exact.metrics["calibration_error"].mean) < 1e-6
