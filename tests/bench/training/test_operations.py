import pytest

import toys


def test_the_count_is_that_of_the_layers_by_hand():
    cost = toys.record_of(toys.run(toys.Linear), "linear").cost
    assert cost.flops == cost.steps * 24 * 2 * (2 * 3 * 3)  # its output and its weights' gradient


def test_a_transformer_s_count_has_attention_and_both_passes():
    record = toys.record_of(toys.run("vit-supervised"), "vit-supervised")
    suite = record.provenance.config["suite"]
    width, depth, patch = (suite["vit"][key] for key in ("width", "depth", "patch"))
    tokens = 1 + (suite["tile_size"] // patch) ** 2
    blocks = (depth - 1) * (24 * tokens * width**2 + 4 * tokens**2 * width)
    blocks += (
        6 * tokens * width**2 + 18 * width**2 + 4 * tokens * width
    )  # the last gives the class token alone
    embedding = 2 * width * 3 * suite["tile_size"] ** 2
    assert record.cost.flops == pytest.approx(record.cost.steps * 24 * (3 * blocks + 2 * embedding), rel=0.01)


def test_a_method_that_needs_its_whole_batch_gets_its_scores_without_a_count():
    def losses(self, views, batch):
        return toys.Linear.losses(self, [views[0].view(24, 3, 32, 32)], batch)

    assert toys.record_of(toys.run(toys.spy(losses=losses)[0]), "spy").cost.flops is None
