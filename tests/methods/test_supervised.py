import pytest
import torch
from torch import nn

import bench
import toys


def test_cross_entropy_oracle():
    model = toys.build("resnet-supervised")
    model.backbone = model.head = nn.Identity()
    loss = model.losses([torch.tensor([[2.0, 0, -1]])], bench.Batch(None, None, torch.tensor([0])))
    assert loss["labels"].item() == pytest.approx(0.336513, abs=1e-5)


def test_a_source_without_labels_is_refused():
    pool = toys.dataset("pool", toys.changed(toys.samples(seed=1, tested=0), label=None), classes=())
    with pytest.raises(bench.RunFailed, match="trains on labels, and pool has too few"):
        toys.run("vit-supervised", source=pool)
