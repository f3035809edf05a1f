"""Each job as a competent user would write it from the libraries' documentation."""

import shutil
import timeit
from functools import partial

import numpy as np
import torch
from lightly.data import LightlyDataset
from lightly.loss import NTXentLoss
from lightly.models import utils
from lightly.models.modules import (
    MaskedVisionTransformerDecoderTIMM,
    MaskedVisionTransformerTIMM,
    SimCLRProjectionHead,
)
from lightly.transforms import MAETransform, SimCLRTransform
from skimage.filters import threshold_otsu
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import materials
from bench.backbones import resnet, vit
from bench.evaluation.recipes import ProbeRecipe
from bench.suites.suite import load_suite
from bench.transforms.preprocess import IMAGENET

SMALL = load_suite("small")[1]


def contrast(device):
    bank, queries, compared = materials.contrast_inputs(device)

    def work():
        rows = bank.index_select(0, compared.flatten()).view(*compared.shape, -1)
        logits = torch.bmm(rows, queries[:, :, None])[:, :, 0] / 0.07
        loss = F.cross_entropy(logits, torch.zeros_like(compared[:, 0]))
        return loss.item(), torch.autograd.grad(loss, queries)[0].cpu().numpy()

    return work


class SimCLR(nn.Module):
    transform = SimCLRTransform(input_size=SMALL.tile_size)
    optimiser = partial(torch.optim.SGD, lr=0.06)

    def __init__(self):
        super().__init__()
        self.backbone = resnet(SMALL).to(memory_format=torch.contiguous_format)
        width = self.backbone.num_features
        self.head, self.loss = SimCLRProjectionHead(width, width, 128, num_layers=3), NTXentLoss()

    def forward(self, views):
        return self.loss(*(self.head(self.backbone(view)) for view in views))


class MAE(nn.Module):
    transform = MAETransform(input_size=SMALL.tile_size)
    optimiser = partial(torch.optim.AdamW, lr=1.5e-4)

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


def epoch(name, folder):
    model = {"simclr": SimCLR, "mae": MAE}[name]()
    optimiser, dataset = model.optimiser(model.parameters()), LightlyDataset(str(folder), model.transform)

    def work(loader):
        for views, _, _ in loader:
            model(views).backward()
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


def features(name, folder, device, batch_size, workers):
    model = materials.network(name).to(device)
    dataset = ImageFolder(
        folder, transforms.Compose([transforms.ToTensor(), transforms.Normalize(*IMAGENET)])
    )
    loader = DataLoader(dataset, batch_size, pin_memory=device == "cuda", **_loading(workers))

    @torch.inference_mode()
    def work():
        return torch.cat([model(images.to(device, non_blocking=True)).cpu() for images, _ in loader]).numpy()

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
