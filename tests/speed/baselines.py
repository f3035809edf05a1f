"""Each job as a competent user would write it from the libraries' documentation."""

import shutil
import timeit
from functools import partial

import numpy as np
import torch
from lightly.data import LightlyDataset
from lightly.loss import DINOLoss, NTXentLoss
from lightly.models import utils
from lightly.models.modules import (
    DINOProjectionHead,
    MaskedVisionTransformerDecoderTIMM,
    MaskedVisionTransformerTIMM,
    SimCLRProjectionHead,
)
from lightly.transforms.multi_view_transform import MultiViewTransform
from lightly.transforms.rotation import RandomRotate
from skimage.filters import threshold_otsu
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset
from torchvision import transforms

import materials
from bench.backbones import resnet, vit
from bench.evaluation.recipes import ProbeRecipe
from bench.suites.suite import load_suite
from bench.transforms.colour import HED
from bench.transforms.preprocess import IMAGENET

SMALL = load_suite("small")[1]
RECIPE, STAINS = SMALL.recipe, torch.tensor(HED).T
UNMIXING = STAINS.inverse()


def contrast(device):
    bank, queries, compared = materials.contrast_inputs(device)

    def work():
        rows = bank.index_select(0, compared.flatten()).view(*compared.shape, -1)
        logits = torch.bmm(rows, queries[:, :, None])[:, :, 0] / 0.07
        loss = F.cross_entropy(logits, torch.zeros_like(compared[:, 0]))
        return loss.item(), torch.autograd.grad(loss, queries)[0].cpu().numpy()

    return work


def stain_jitter(image):
    """The suite's, on one image."""
    factors, offsets = 2 * torch.rand(2, 3, 1) - 1
    amounts = UNMIXING @ -image.flatten(1).clamp(min=1 / 255).log()
    amounts = amounts * (1 + RECIPE.hed_scale * factors) + RECIPE.hed_shift * offsets
    return (-STAINS @ amounts).exp().clamp(max=1).view_as(image)


def view(size, area=(RECIPE.smallest_crop, 1)):
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(size, area, interpolation=transforms.InterpolationMode.BICUBIC),
            RandomRotate(prob=0.5, angle=90),
            transforms.RandomHorizontalFlip(),
            transforms.RandomVerticalFlip(),
            transforms.ToTensor(),
            stain_jitter,
            transforms.Normalize(*IMAGENET),
        ]
    )


class SimCLR(nn.Module):
    transform = MultiViewTransform([view(RECIPE.view_size)] * 2)

    def __init__(self):
        super().__init__()
        self.backbone = resnet(SMALL).to(memory_format=torch.contiguous_format)
        width = self.backbone.num_features
        self.head, self.loss = SimCLRProjectionHead(width, width, 128, num_layers=3), NTXentLoss()

    def forward(self, views):
        return self.loss(*(self.head(self.backbone(view)) for view in views))


class DINO(nn.Module):
    sizes = SMALL.methods["dino"]
    transform = MultiViewTransform(
        [view(RECIPE.view_size, (0.4, 1))] * 2 + [view(16, (0.05, 0.4))] * sizes["local_crops"]
    )

    def __init__(self):
        super().__init__()
        width, prototypes = SMALL.vit.width, self.sizes["prototypes"]
        self.student, self.teacher = (
            nn.Sequential(
                vit(SMALL, learned_positions=True, dynamic_img_size=True, drop_path_rate=rate),
                DINOProjectionHead(width, 4 * width, 256, prototypes),
            )
            for rate in (0.1, 0)
        )
        utils.deactivate_requires_grad(self.teacher)
        self.loss = DINOLoss(prototypes)

    def forward(self, views):
        utils.update_momentum(self.student, self.teacher, 0.996)
        return self.loss([self.teacher(view) for view in views[:2]], [self.student(view) for view in views])


class MAE(nn.Module):
    transform = MultiViewTransform([view(SMALL.tile_size)])

    def __init__(self):
        super().__init__()
        self.backbone, size = MaskedVisionTransformerTIMM(vit(SMALL)), SMALL.decoder
        patches = self.backbone.sequence_length - 1
        self.decoder = MaskedVisionTransformerDecoderTIMM(patches, size.width, size.depth, size.heads)
        self.embed = nn.Linear(SMALL.vit.width, size.width)
        self.predict = nn.Linear(size.width, 3 * SMALL.vit.patch**2)

    def forward(self, views):
        [images], length = views, self.backbone.sequence_length
        kept, masked = utils.random_token_mask((len(images), length), mask_ratio=0.5)
        encoded = self.embed(self.backbone.encode(images=images, idx_keep=kept))
        tokens = utils.repeat_token(self.decoder.mask_token, (len(images), length))
        decoded = self.decoder(utils.set_at_index(tokens, kept, encoded))
        targets = utils.get_at_index(utils.patchify(images, SMALL.vit.patch), masked - 1)
        targets = utils.normalize_mean_var(targets)
        return F.mse_loss(self.predict(utils.get_at_index(decoded, masked)), targets)


def epoch(name, folder, precision="fp32"):
    model = {"simclr": SimCLR, "mae": MAE, "dino": DINO}[name]()
    optimiser = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    dataset = LightlyDataset(str(folder), model.transform)

    def work(loader):
        for views, _, _ in loader:
            with torch.autocast("cpu", enabled=precision == "bf16"):
                loss = model(views)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        return len(loader)

    def loader_with(workers, tiles=dataset):
        return DataLoader(tiles, SMALL.batch_size, shuffle=True, drop_last=True, **_loading(workers))

    def seconds_with(workers):
        loader = loader_with(workers, Subset(dataset, range(8 * SMALL.batch_size)))
        return min(timeit.repeat(partial(work, loader), number=1, repeat=2))

    return partial(work, loader_with(min({0, 1, 2, torch.get_num_threads()}, key=seconds_with)))


def probe():
    features, labels, draws = materials.probe_inputs()

    def repeat(fit, validation, test):
        standard = StandardScaler().fit(features[fit]).transform(features.numpy())
        regression, scores = LogisticRegression(class_weight="balanced", max_iter=1000, warm_start=True), []
        for c in ProbeRecipe().cs:
            regression.set_params(C=c).fit(standard[fit], labels[fit])
            scores.append(
                balanced_accuracy_score(labels[validation], regression.predict(standard[validation]))
            )
        known = np.union1d(fit, validation)
        standard = StandardScaler().fit(features[known]).transform(features.numpy())
        regression.set_params(C=ProbeRecipe().cs[np.argmax(scores)]).fit(standard[known], labels[known])
        return regression.score(standard[test], labels[test])

    return lambda: np.mean([repeat(*draw) for draw in draws])


def features(name, store, device, batch_size):
    """From the tiles that ours reads, so that neither side decodes a file."""
    model, tiles = materials.network(name).to(device), np.load(store / "tiles.npy", mmap_mode="r")
    normalise = transforms.Normalize(*IMAGENET)

    @torch.inference_mode()
    def work():
        batches = (
            torch.tensor(tiles[start : start + batch_size]) for start in range(0, len(tiles), batch_size)
        )
        return torch.cat([model(normalise(batch.to(device) / 255)).cpu() for batch in batches]).numpy()

    return work


def tiling(path, out, size=224, **png):
    import openslide  # a GPU host may lack it

    def work():
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        with openslide.OpenSlide(path) as slide:
            grid = [side // size for side in slide.dimensions]
            thumbnail = slide.get_thumbnail([8 * cells for cells in grid]).convert("HSV")
            saturation = np.asarray(thumbnail)[:, :, 1]
            tissue = saturation > threshold_otsu(saturation)
            scale = tissue.shape[1] / slide.dimensions[0] * size
            for column, row in np.ndindex(*grid):
                rows, columns = (slice(round(n * scale), round((n + 1) * scale)) for n in (row, column))
                if tissue[rows, columns].mean() >= 0.5:
                    tile = slide.read_region((column * size, row * size), 0, (size, size))
                    tile.convert("RGB").save(out / f"{column * size}_{row * size}.png", **png)
        return {path.stem for path in out.iterdir()}

    return work


def _loading(workers):
    """Forked, as in a script on Linux; this process would otherwise hand on its own way of starting."""
    return (
        {"num_workers": workers, "persistent_workers": True, "multiprocessing_context": "fork"}
        if workers
        else {}
    )
