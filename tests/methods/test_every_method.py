import pytest
import torch

import bench
import toys
from bench.interfaces.settings import ResNetSize

RESNET_50, VIT_B = 23_508_032, 85_798_656
ENCODERS = {"transpath": 98_820_928, "cs-co": 47_003_520}
ENCODERS |= dict.fromkeys(
    ["mae", "gcmae", "gcmae-released", "vit-supervised", "dino", "dinov2", "lejepa"], VIT_B
)
ENCODERS |= dict.fromkeys(["moco-v1", "moco-v2", "simclr", "resnet-supervised", "barlow-twins"], RESNET_50)
PARTS = {
    "mae": lambda m: (toys.parameters(m), toys.parameters(m, trainable=True)) == (111_907_840, 111_655_680),
    "gcmae": lambda m: toys.parameters(m, trainable=True) == 111_655_680 + 197 * 768,
    "gcmae-released": lambda m: toys.parameters(m, trainable=True) == 111_655_680,
    "transpath": lambda m: toys.parameters(m.online[0].embeddings.hybrid_model) == 11_894_848,
    "cs-co": lambda m: toys.parameters(m.decoders) == 75_115_398,
    "moco-v1": lambda m: toys.parameters(m.query[1]) == 2049 * 128,
    "moco-v2": lambda m: toys.parameters(m.query[1]) == 2049 * (2048 + 128),
    "simclr": lambda m: toys.parameters(m.head, trainable=True) == 2 * 2048 * 2050 + 2049 * 128,
}


@pytest.mark.parametrize("name", toys.LOCAL)
def test_contract(name):
    bench.check_method(name, suite=toys.SUITE)


def test_contract_of_the_other_transpath():
    bench.check_method("transpath", {"backbone": "resnet"}, suite=toys.SUITE)


@pytest.mark.parametrize("name", toys.TRAINABLE)
@pytest.mark.slow
def test_parameters_and_one_step_at_full_size(name):
    model = toys.build(name, suite=None, facts={"batch_size": 2})
    assert toys.parameters(model.encoder()) == ENCODERS[name]
    assert name not in PARTS or PARTS[name](model)

    def first_convolution():
        return next(p for p in model.encoder().parameters() if p.ndim == 4).detach().clone()

    for stage in model.stages:
        before = first_convolution()
        model.start_stage(stage)
        optimiser = model.optimiser()
        loss = sum(model(toys.batch(2, side=224)).values())
        loss.backward()
        with torch.no_grad():
            model.before_step(optimiser, 0.5)
            optimiser.step()
            model.after_step(0.5)
        assert loss.isfinite()
        assert first_convolution().isfinite().all()
        assert not torch.equal(first_convolution(), before)


def test_parameters_of_cs_co_with_resnet_18():
    small = {"resnet": ResNetSize(block="basic", depths=(2, 2, 2, 2), width=64)}
    model = toys.build("cs-co", suite=None, facts=small)
    assert (toys.parameters(model.encoders), toys.parameters(model.decoders)) == (22_340_480, 4_762_182)


@pytest.mark.parametrize(
    ("device", "precision"),
    [("cpu", "bf16"), *(pytest.param("cuda", p, marks=pytest.mark.cuda) for p in ("fp32", "bf16", "fp16"))],
)
@pytest.mark.slow
def test_all_run_in_each_precision(device, precision):
    results = toys.run(toys.LOCAL, device=device, precision=precision, settings={"epochs": 1, "repeats": 1})
    assert sorted(record.method for record in results) == toys.LOCAL
    assert {record.provenance.precision for record in results} == {precision}
    assert toys.record_of(results, "gcmae").metrics["auc"].mean > 0.7


@pytest.mark.slow
def test_all_train_on_fewer_tiles_than_a_batch():
    few = toys.dataset("few", toys.samples(seed=1, groups=2, each=5, tested=1))
    results = toys.run(toys.TRAINABLE, source=few, settings={"repeats": 1})
    assert {(r.cost.tiles, r.cost.steps) for r in results if r.source} == {(5, 2)}


@pytest.mark.parametrize("name", toys.TRAINABLE)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_losses_are_fp32_and_finite_under_16_bits_even_for_features_of_zero(name, dtype):
    model = toys.build(name)
    for stage in model.stages:
        model.start_stage(stage)
        for title, parameter in model.named_parameters():
            if not title.endswith("weight_v"):  # a normalised weight needs a direction
                parameter.data.zero_()
        batch = toys.batch()
        views = model.views(batch)
        with torch.autocast("cpu", dtype):
            losses = model.losses(views, batch)
        assert {(loss.dtype, bool(loss.isfinite())) for loss in losses.values()} == {(torch.float32, True)}
