"""Global contrast-masked autoencoder: Quan et al., Pattern Recognition 156:110745, 2024.

It is MAE plus a memory bank and one loss term: L = λ₁·L_MSE + λ₂·L_NCE.
"""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from bench import Batch, Setup, per_tile, register
from bench.interfaces.settings import ProperFraction
from bench.training.sharing import Collector, whole_batch

from .mae import MAE


@register("gcmae")
class GCMAE(MAE):
    """MAE plus global contrast against a memory bank, as the paper's text has it (InfoNCE)."""

    class Config(MAE.Config):
        learned_positions: bool = True
        contrast: Literal["info-nce", "binary-nce"] = "info-nce"
        temperature: PositiveFloat = 0.07  # τ
        momentum: ProperFraction = 0.5  # t
        negatives: PositiveInt = 8192  # K
        reconstruction_weight: NonNegativeFloat = 1.0  # λ₁
        contrast_weight: NonNegativeFloat = 0.1  # λ₂

    config: Config
    shares_rate_with: ClassVar[str | None] = "gcmae"  # MAE's best rate is too high for this loss
    checkpoint_statistics: ClassVar = Setup().mean, Setup().std
    checkpoint_extras = (*MAE.checkpoint_extras, "lemniscate.")  # the bank

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.bank = MemoryBank(setup.tiles, setup.vit.width, config.momentum)
        self.contrast = InfoNCE() if config.contrast == "info-nce" else BinaryNCE(setup.tiles)
        self.latest = Collector()

    def views(self, batch: Batch) -> Sequence[Tensor]:
        return [*super().views(batch), self.bank.draw(batch.indices, self.config.negatives)]

    @per_tile
    def losses(self, views: Sequence[Tensor], batch: Batch) -> Mapping[str, Tensor]:
        *masked, compared = views
        latent, error = self.autoencode(*masked)
        with torch.autocast(latent.device.type, enabled=False):  # exp(1/τ) overflows fp16
            queries = query(latent.float())
            contrast = self.contrast(self.bank(queries / self.config.temperature, compared))
        self.latest.add(batch.indices, queries)
        return {
            "reconstruction": self.config.reconstruction_weight * error,
            "contrast": self.config.contrast_weight * contrast,
        }

    def after_step(self, progress: float) -> None:
        self.bank.update(*self.latest.take())


@register("gcmae-released")
class ReleasedGCMAE(GCMAE):
    """GCMAE as its released code has it: binary NCE and fixed position embeddings."""

    class Config(GCMAE.Config):
        learned_positions: bool = False
        contrast: Literal["info-nce", "binary-nce"] = "binary-nce"

    shares_rate_with: ClassVar[str | None] = "gcmae-released"


def query(latent: Tensor) -> Tensor:
    """q: the mean of the class token and the visible patches, at unit length. There is no projection head."""
    return F.normalize(latent.mean(dim=1), dim=1)


class MemoryBank(nn.Module):
    """One row M[i] for each pretraining tile."""

    rows: Tensor

    def __init__(self, tiles: int, width: int, momentum: float) -> None:
        super().__init__()
        self.momentum = momentum
        bound = math.sqrt(3 / width)  # so that rows start at about unit length
        self.register_buffer("rows", torch.empty(tiles, width).uniform_(-bound, bound))

    def draw(self, indices: Tensor, negatives: int) -> Tensor:
        """(B, 1 + K): each tile's own row i, then its own draw from all rows, with replacement."""
        compared = torch.randint(len(self.rows), (len(indices), 1 + negatives), device=indices.device)
        compared[:, 0] = indices
        return compared

    def forward(self, queries: Tensor, compared: Tensor) -> Tensor:
        """s (B, 1 + K): q·M[j] for each row j that q is compared with.

        One product with the whole bank costs far less than gathering B·K rows of it.
        """
        return (queries @ self.rows.T).gather(1, compared)

    def update(self, indices: Tensor, queries: Tensor) -> None:
        """M[i] ← unit(t·M[i] + (1 - t)·q)."""
        mixed = self.momentum * self.rows[indices] + (1 - self.momentum) * queries
        self.rows[indices] = F.normalize(mixed, dim=1)


class InfoNCE(nn.Module):
    """-ln(exp(s₀/τ) / Σⱼ exp(sⱼ/τ)), from logits s/τ."""

    def forward(self, logits: Tensor) -> Tensor:
        return -logits.log_softmax(dim=1)[:, 0].mean()


class BinaryNCE(nn.Module):
    """-ln(P₀/(P₀ + c + ε)) - Σⱼ ln(c/(Pⱼ + c + ε)), from logits s/τ, with P = exp(s/τ)/Z and c = K/N.

    Z is N times the mean of exp(s/τ) in the first batch, or in its first micro-batch, and stays frozen.
    """

    EPSILON = 1e-7
    log_z: Tensor
    calibrated: Tensor

    def __init__(self, tiles: int) -> None:
        super().__init__()
        self.tiles = tiles
        self.register_buffer("log_z", torch.tensor(0.0))
        self.register_buffer("calibrated", torch.tensor(False))

    def forward(self, logits: Tensor) -> Tensor:
        totals = whole_batch(logits.detach().logsumexp(dim=1))
        estimate = totals.logsumexp(dim=0) + math.log(self.tiles / (len(totals) * logits.shape[1]))
        self.log_z.copy_(torch.where(self.calibrated, self.log_z, estimate))  # an `if` would wait for the GPU
        self.calibrated.fill_(True)
        negatives = logits.shape[1] - 1
        c = negatives / self.tiles
        odds = logits - self.log_z - math.log(c + self.EPSILON)  # ln(P/(c + ε))
        per_query = F.softplus(-odds[:, 0]) + F.softplus(odds[:, 1:]).sum(dim=1)
        return per_query.mean() + negatives * math.log1p(self.EPSILON / c)
