"""The paper's findings that need no training: random CLS tokens against the pretrained one, on DINO ViT-S/16.

python -m benchmarks.accuracy.tokens SAMPLES FOLDER --sizes 224 96 --blocks 1 2

It prints a row for each image size and each block at which the token joins. FOLDER keeps the features, so an
interrupted run goes on where it stopped.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from joblib import Parallel, delayed
from scipy import stats

from cdcls import hardware
from cdcls.analysis import channel_cka
from cdcls.data import DataSpec, evaluation_pixels, open_dataset
from cdcls.fewshot import PairedOutcomes, Pool, paired_interval
from cdcls.fewshot.evaluation import PoolFeatures, predictions
from cdcls.model import ClsViT, load_backbone, random_tokens
from cdcls.model.blocks import packed_weights
from cdcls.settings import AdaptSettings, BackboneSettings, EvaluationSettings, TrialSettings

SOURCE = "mini/train"
TARGETS = ["EuroSAT", "CropDiseases", "skin"]
IMAGES_PER_CLASS = {SOURCE: 5, "EuroSAT": 60, "CropDiseases": 20, "skin": 50}
RANDOM_TOKENS = 6
EVALUATION = EvaluationSettings(episodes=4000)
BOOTSTRAP_DRAWS = 100


def open_pool(samples, name):
    dataset = open_dataset(DataSpec(path=str(samples / name)))
    return Pool(dataset, np.arange(len(dataset))).thinned(IMAGES_PER_CLASS[name], seed=0)


@torch.no_grad()
def embed(pool, size, block, folder):
    """Features (tokens, images, width): the pretrained token first, then those of seeds 0, 1, …"""
    path = folder / f"{pool.dataset.fingerprint}-{size}-{block}.npy"
    if path.exists():
        return torch.from_numpy(np.load(path))
    torch.set_num_threads(1)
    hardware.keep_freed_memory()
    model = ClsViT(load_backbone(BackboneSettings()), size, block).eval()
    width, std = model.architecture.width, TrialSettings().cls.init_std
    tokens = [model.token[0], *(random_tokens(1, width, std, seed, "cls") for seed in range(RANDOM_TOKENS))]
    pixels, last_cls = evaluation_pixels(pool.dataset, size), model.pieces_of(model.features)
    batches = []
    with packed_weights(model, model.tokens_per_pass):
        for rows in np.array_split(pool.rows, math.ceil(len(pool.rows) / model.images_per_pass)):
            patches, _ = model.before_join(model.prepare(pixels, rows), last_cls)  # the same for every token
            features = [model.after_join(patches, token.expand(len(rows), -1), pieces=last_cls) for token in tokens]
            batches.append(torch.stack(features)[:, :, 0])
    features = torch.cat(batches, dim=1)
    np.save(path, features.numpy())
    return features


def compare_tokens(pool, features, shot):
    """Each query's outcome with the pretrained token, and with each random one."""
    episodes = pool.episodes(EVALUATION, shot)
    given = np.stack([predictions(PoolFeatures([each]), episodes, AdaptSettings()) for each in features])
    outcomes = given == episodes.answers(pool.labels)
    return PairedOutcomes(episodes, pool.labels, pool.units, reference=outcomes[:1], arm=outcomes[1:])


def accuracy_gain(cells):
    interval = paired_interval([[cell] for cell in cells])
    return f"{interval.difference:+.2f} ({interval.low:+.2f} to {interval.high:+.2f})"


def similarity_gain(features):
    """The pretrained token's CKA between source and targets, and what a random token adds, with a 95% interval.

    The interval adds the variance over tokens to that over images, which is bootstrapped.
    """
    generator = np.random.default_rng(0)
    count = len(features[SOURCE][0])

    def similarities(resample):
        samples = {name: each[:, generator.choice(each.shape[1], count, resample)] for name, each in features.items()}
        by_target = [list(map(channel_cka, samples[SOURCE], samples[target])) for target in TARGETS]
        return np.mean(by_target, axis=0)

    pretrained, *random = similarities(resample=False)
    draws = np.array([similarities(resample=True) for _ in range(BOOTSTRAP_DRAWS)])
    over_images = np.var(draws[:, 1:].mean(axis=1) - draws[:, 0], ddof=1)
    over_tokens = np.var(random, ddof=1) / RANDOM_TOKENS
    half_width = stats.t.ppf(0.975, RANDOM_TOKENS - 1) * math.sqrt(over_images + over_tokens)
    gain = np.mean(random) - pretrained
    return f"{pretrained:.3f}, {gain:+.3f} ({gain - half_width:+.3f} to {gain + half_width:+.3f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[224])
    parser.add_argument("--blocks", type=int, nargs="+", default=[1])
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    pools = {name: open_pool(arguments.samples, name) for name in [*TARGETS, SOURCE]}

    print(
        "| Size | Block | Pretrained, 1-shot | Gain, 1-shot | Gain, 5-shot |",
        *(f"{name} |" for name in TARGETS),
        "CKA |",
    )
    for size in arguments.sizes:
        for block in arguments.blocks:
            names = list(pools) if block == 1 else TARGETS  # the paper measures similarity at block 1 alone
            jobs = [delayed(embed)(pools[name], size, block, arguments.folder) for name in names]
            features = dict(zip(names, Parallel(n_jobs=-1)(jobs), strict=True))
            one_shot = [compare_tokens(pools[name], features[name], shot=1) for name in TARGETS]
            five_shot = [compare_tokens(pools[name], features[name], shot=5) for name in TARGETS]
            pretrained = 100 * np.mean([cell.reference for cell in one_shot])
            row = [size, block, f"{pretrained:.2f}", accuracy_gain(one_shot), accuracy_gain(five_shot)]
            row += [accuracy_gain([cell]) for cell in one_shot]
            row.append(similarity_gain(features) if block == 1 else "")
            print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main()
