"""The paper's analyses: domain similarity, similarity maps and the frequency sweep, for models side by side."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional as F

from cdcls.data import Dataset, Scale
from cdcls.markup import csv_table
from cdcls.model import ClsViT, Encoder, Export, random_tokens
from cdcls.plotting import figure_style
from cdcls.settings import FeatureSettings
from cdcls.storage import write_text

RADII = (1.0, 0.7, 0.5, 0.35, 0.25, 0.18, 0.12, 0.08, 0.05, 0.02)
TOP_SHARES = (0.5, 0.2, 0.1)
MAPS_PER_DATASET = 2


def channel_cka(first: Tensor, second: Tensor) -> float:
    """Linear CKA of two samples (images, channels), with the channels as the examples.

    Each sample enters through its (channels, channels) Gram matrix, so the order of its images is irrelevant.
    """
    centred = (sample.cpu().double() - sample.cpu().double().mean(1, keepdim=True) for sample in (first, second))
    one, other = (sample.T @ sample for sample in centred)
    return float((one * other).sum() / (one.norm() * other.norm()))


def low_pass(images: Tensor, radius: float) -> Tensor:
    """Keep the frequencies within a circle. At `radius` 1 it reaches the spectrum's corners, and keeps all."""
    rows, columns = (torch.fft.fftfreq(side, device=images.device) for side in images.shape[-2:])
    kept = torch.hypot(rows[:, None], columns) <= radius * math.sqrt(0.5) + 1e-6
    return torch.fft.ifft2(torch.fft.fft2(images) * kept).real


@torch.no_grad()
def similarity_maps(model: ClsViT, images: Tensor, tokens: Tensor) -> Tensor:
    """(B, rows, columns): the cosine of `tokens`, (D,) or (B, D), with each patch's embedding at the input."""
    cosines = F.cosine_similarity(model.vit.patch_embed(images), tokens.to(images.device)[..., None, :], dim=-1)
    return cosines.unflatten(1, (math.isqrt(cosines.shape[1]), -1)).cpu()


@dataclass(eq=False)
class Subject:
    name: str
    export: Export
    encoder: Encoder

    def __post_init__(self) -> None:
        self.encoder = self.encoder.reading(FeatureSettings())  # the paper analyses the last CLS token

    def tokens(self, seed: int) -> dict[str, Tensor]:
        own = self.encoder.module.token[0, 0]
        return {"CLS": own, "random": random_tokens(1, len(own), 0.02, seed, "analysis")[0]}

    def domain_token(self, class_name: str) -> Tensor | None:
        classes, extras = self.export.origin.source_classes, self.export.extras
        if class_name not in classes or "token_of_class" not in extras:
            return None
        return extras["domain_tokens"][extras["token_of_class"][classes.index(class_name)]]

    def pixels(self, sample: "Sample", count: int | None = None) -> np.ndarray:
        return np.stack(list(self.encoder.scaled_for(sample.scale).views(sample.paths[:count])))


class Sample(NamedTuple):
    name: str
    paths: list[str]
    classes: list[str]
    scale: Scale


class Analysis(NamedTuple):
    figure: Figure
    header: list[str]
    rows: list[list[Any]]


def domain_similarity(subjects: list[Subject], samples: list[Sample], seed: int) -> Analysis:
    source, *targets = samples
    figure = Figure((max(5, 1.2 * len(targets) * len(subjects)), 3.4))
    axes, width, rows = figure.subplots(), 0.8 / len(subjects), []
    for position, subject in enumerate(subjects):
        embedded = (subject.encoder.scaled_for(sample.scale).embed(sample.paths) for sample in samples)
        first, *others = map(torch.from_numpy, embedded)
        values = [channel_cka(first, other) for other in others]
        rows += [[subject.name, source.name, target.name, value] for target, value in zip(targets, values, strict=True)]
        bars = axes.bar(np.arange(len(targets)) + position * width, values, width, label=subject.name)
        axes.bar_label(bars, fmt="%.3f")
    axes.margins(y=0.1)
    axes.set_xticks(np.arange(len(targets)) + 0.4 - width / 2, [target.name for target in targets])
    axes.set(ylabel=f"CKA with {source.name}", title=f"Domain similarity ({len(source.paths)} images each)")
    figure.legend(loc="outside lower center", ncols=3)
    return Analysis(figure, ["model", "source", "target", "cka"], rows)


def token_maps(subjects: list[Subject], samples: list[Sample], seed: int) -> Analysis:
    """A column per image, and a row per model and token. Only the source's images have a domain token."""
    shown = [(sample, index) for sample in samples for index in range(min(MAPS_PER_DATASET, len(sample.paths)))]
    maps: dict[tuple[str, str], dict[int, Tensor]] = {}
    rows = []
    for subject in subjects:
        model = subject.encoder.module
        for column, (sample, index) in enumerate(shown):
            image = model.prepare(subject.pixels(sample, MAPS_PER_DATASET)[index : index + 1])
            domain = subject.domain_token(sample.classes[index]) if sample is samples[0] else None
            for kind, token in (subject.tokens(seed) | ({} if domain is None else {"domain": domain})).items():
                grid = maps.setdefault((subject.name, kind), {})[column] = similarity_maps(model, image, token)[0]
                for place, value in np.ndenumerate(grid.numpy()):
                    rows.append([subject.name, kind, sample.name, sample.paths[index], *place, float(value)])

    figure = Figure((1.3 * len(shown) + 2.2, 1.3 * (1 + len(maps)) + 0.3))
    panels = figure.subplots(
        1 + len(maps), len(shown), squeeze=False, subplot_kw={"xticks": [], "yticks": [], "frame_on": False}
    )
    for panel, (sample, index) in zip(panels[0], shown, strict=True):
        panel.imshow(subjects[0].pixels(sample, MAPS_PER_DATASET)[index])
        panel.set_title(sample.name)
    limit = max(float(grid.abs().max()) for grids in maps.values() for grid in grids.values())
    for line, ((name, kind), grids) in zip(panels[1:], maps.items(), strict=True):
        line[0].set_ylabel(f"{name}\n{kind} token", rotation=0, ha="right", va="center")
        for column, grid in grids.items():
            picture = line[column].imshow(grid, cmap="RdBu_r", vmin=-limit, vmax=limit)
    figure.colorbar(picture, ax=panels, shrink=0.5, label="cosine with the patch embedding")
    return Analysis(figure, ["model", "token", "data", "image", "row", "column", "cosine"], rows)


def frequency_sweep(subjects: list[Subject], samples: list[Sample], seed: int) -> Analysis:
    figure = Figure((max(5.5, 3 * len(samples)), 5.4))
    panels, rows = figure.subplots(2, len(samples), squeeze=False, sharex=True, sharey="row"), []
    for column, sample in enumerate(samples):
        for position, subject in enumerate(subjects):
            for kind, curves in _sweep(subject, sample, seed).items():
                for radius, values in zip(RADII, curves.tolist(), strict=True):
                    rows.append([subject.name, kind, sample.name, radius, *values])
                style = "-" if kind == "CLS" else ":"
                for line in (0, 1):
                    panels[line, column].plot(RADII, curves[:, line], style, color=f"C{position}")
        panels[0, column].set_title(sample.name)
        panels[1, column].set(xlabel="radius of the frequencies kept", xlim=(1.02, 0))
    panels[0, 0].set_ylabel("mean cosine")
    panels[1, 0].set_ylabel("share of patches above\nthe unfiltered median")
    labels = [f"{subject.name}: {kind} token" for subject in subjects for kind in ("CLS", "random")]
    figure.legend(panels[0, 0].lines, labels, loc="outside lower center", ncols=2)
    shares = [f"above_top_{round(100 * share)}" for share in TOP_SHARES]
    return Analysis(figure, ["model", "token", "data", "radius", "mean_cosine", *shares], rows)


def _sweep(subject: Subject, sample: Sample, seed: int) -> dict[str, Tensor]:
    """Per token (radii, 4): the mean cosine, and the share of patches above each of the unfiltered thresholds."""
    model, tokens = subject.encoder.module, subject.tokens(seed)
    maps: dict[str, list[Tensor]] = {kind: [] for kind in tokens}
    for pixels in np.array_split(subject.pixels(sample), 1 + len(sample.paths) // 32):
        filtered = [low_pass(model.prepare(pixels), radius) for radius in RADII]
        for kind, token in tokens.items():
            maps[kind].append(torch.stack([similarity_maps(model, images, token).flatten(1) for images in filtered]))
    curves = {}
    for kind, batches in maps.items():
        cosines = torch.cat(batches, dim=1)  # (radii, images, patches)
        above = [cosines > cosines[0].quantile(1 - share, dim=1, keepdim=True) for share in TOP_SHARES]
        curves[kind] = torch.stack([values.float().mean((1, 2)) for values in (cosines, *above)], dim=1)
    return curves


ANALYSES = {"similarity": domain_similarity, "maps": token_maps, "frequency": frequency_sweep}


def run_analyses(
    names: list[str], subjects: list[Subject], datasets: dict[str, Dataset], count: int, seed: int, folder: Path
) -> list[Path]:
    """The first dataset is the source. Every model sees the same seeded sample, of equal size, of each."""
    count = min(count, *map(len, datasets.values()))
    samples = []
    for name, dataset in datasets.items():
        rows = np.random.default_rng(seed).choice(len(dataset), count, replace=False)
        classes = [dataset.classes[label] for label in dataset.labels[rows]]
        samples.append(Sample(name, [dataset.paths[row] for row in rows], classes, dataset.scale))
    written = []
    for name in names:
        table, *pictures = (folder / f"{name}.{suffix}" for suffix in ("csv", "png", "pdf"))
        with figure_style():
            result = ANALYSES[name](subjects, samples, seed)
            write_text(table, csv_table(result.header, result.rows))
            for picture in pictures:
                result.figure.savefig(picture, dpi=150, bbox_inches="tight")
        written += [table, *pictures]
    return written
