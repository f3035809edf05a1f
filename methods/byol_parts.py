"""The views, heads and loss of BYOL (Grill et al., NeurIPS 2020), which later methods borrow."""

from collections.abc import Sequence

from lightly.loss import NegativeCosineSimilarity
from lightly.models.modules import BYOLPredictionHead, BYOLProjectionHead
from torch import Tensor, nn

from bench.transforms.blur import random_blur
from bench.transforms.colour import Jitter, random_grey, random_jitter, random_solarise

PROJECTION = 256


def distort(images: Tensor, blur: float, solarise: float, side: int | None = None) -> Tensor:
    """With these probabilities. The blur suits views of that `side`, by default the images' own."""
    images = random_grey(random_jitter(images, Jitter(0.4, 0.4, 0.2, 0.1), 0.8), 0.2)
    images = random_blur(images, blur, (side or images.shape[-1]) / 224)
    return random_solarise(images, solarise) if solarise else images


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
