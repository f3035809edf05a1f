"""Networks that give a slide's logits from the features of its tiles."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from bench.evaluation.classifier import linear_head

WIDTH, HIDDEN = 128, 64


class SlideClassifier(nn.Module):
    def forward(self, bags: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """From (B, N, D) features and a (B, N) mask without the padding: (B, classes) and (B, N) weights."""
        raise NotImplementedError

    @torch.no_grad()
    def verdict(self, bag: Tensor) -> tuple[Tensor, Tensor]:
        """One slide's probabilities, and the weight of each of its tiles."""
        logits, weights = self(bag[None], torch.ones(1, len(bag), dtype=torch.bool, device=bag.device))
        return logits[0].double().softmax(dim=0), weights[0]


class MeanPooling(SlideClassifier):
    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.head = head

    def forward(self, bags: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        weights = present / present.sum(dim=1, keepdim=True)
        return self.head((weights[:, None] @ bags)[:, 0]), weights


class GatedAttention(nn.Module):
    """Ilse et al., ICML 2018: a = softmax(w · (tanh(V h) * sigmoid(U h))), and the bag's vector is Σ a h."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.v, self.u = nn.Linear(width, hidden), nn.Linear(width, hidden)
        self.w = nn.Linear(hidden, 1, bias=False)

    def forward(self, h: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.w(self.v(h).tanh() * self.u(h).sigmoid())[..., 0]  # (B, N)
        weights = scores.masked_fill(~present, -torch.inf).softmax(dim=1)
        return (weights[:, None] @ h)[:, 0], weights


class AttentionPooling(SlideClassifier):
    """It has the sizes of eva's network, and standardises the features so that one rate suits any encoder."""

    mean: Tensor
    scale: Tensor

    def __init__(self, mean: Tensor, scale: Tensor, classes: int) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("scale", scale)
        self.projection = nn.Linear(len(mean), WIDTH)
        self.attention = GatedAttention(WIDTH, WIDTH)
        self.hidden = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, HIDDEN), nn.ReLU())
        self.head = nn.Linear(HIDDEN, classes)

    def forward(self, bags: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        pooled, weights = self.attention(self.projection((bags - self.mean) * self.scale), present)
        return self.head(self.hidden(pooled)), weights


def slide_classifier(state: Mapping[str, Tensor]) -> SlideClassifier:
    """From its `state_dict`."""
    if "mean" not in state:
        return MeanPooling(linear_head(state["head.weight"], state["head.bias"]))
    with torch.random.fork_rng(devices=[]):
        network = AttentionPooling(state["mean"], state["scale"], len(state["head.bias"]))
    network.load_state_dict(state)
    return network.eval()
