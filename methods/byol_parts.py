"""The heads and the loss of BYOL (Grill et al., NeurIPS 2020), which TransPath and CS-CO both train by."""

from collections.abc import Sequence

from lightly.loss import NegativeCosineSimilarity
from lightly.models.modules import BYOLPredictionHead, BYOLProjectionHead
from torch import Tensor, nn

PROJECTION = 256


def projector_and_predictor(features: int) -> tuple[nn.Module, nn.Module]:
    """4,096 wide inside, or eight times the features of a backbone narrower than those of the papers."""
    hidden = min(4096, 8 * features)
    return BYOLProjectionHead(features, hidden, PROJECTION), BYOLPredictionHead(
        PROJECTION, hidden, PROJECTION
    )


def crossed_distance(predictions: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
    """The batch mean of d(p₁, z₂) + d(p₂, z₁), where d = 2 - 2·cos. No gradient reaches the targets."""
    first, second = (
        2 + 2 * NegativeCosineSimilarity()(prediction.float(), target.detach().float())
        for prediction, target in zip(predictions, reversed(targets), strict=True)
    )
    distance: Tensor = first + second
    return distance
