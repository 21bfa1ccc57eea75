"""Episodes, training, embedding and batches against their plain twins. It needs no Ray, and uses a GPU if it can.

python -m benchmarks.speed SAMPLES [--rows episodes training embedding batches]
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
import torch
from joblib import cpu_count

from benchmarks import plain
from benchmarks.samples import thinned
from cdcls import hardware
from cdcls.data import DataSpec, evaluation_pixels, open_dataset
from cdcls.data.episodes import sample_episodes
from cdcls.fewshot.evaluation import accuracy, predictions
from cdcls.fewshot.pooled import Features
from cdcls.model import Encoder, build_model, load_model
from cdcls.settings import AdaptSettings, TrialSettings
from cdcls.training import Source, Trainer
from cdcls.training.batches import Batches

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("samples", type=Path)
parser.add_argument("--model", default="facebook/dinov2-small")
parser.add_argument("--image-size", type=int, default=112)
parser.add_argument("--per-class", type=int, default=4, help="images in a round of training and of embedding")
parser.add_argument("--copies", type=int, default=1, help="of each of those, for rounds that are long enough on a GPU")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--rows", nargs="+", default=["episodes", "training", "embedding", "batches"])
arguments = parser.parse_args()

device, size = hardware.pick_device(), arguments.image_size
precisions = ["fp32", "bf16"] if hardware.has_bf16(device) else ["fp32"]
workers = 0 if device.type == "cpu" else cpu_count()  # on a CPU they would take the model's cores
backbone = load_model(arguments.model).backbone
source = open_dataset(DataSpec(path=str(arguments.samples / "caltech/train")))
scratch = tempfile.TemporaryDirectory()
for copy in range(arguments.copies):
    thinned(Path(source.spec.path), arguments.per_class, Path(scratch.name), prefix=f"{copy}-")
some = open_dataset(DataSpec(path=scratch.name))
settings = TrialSettings().replace({"backbone.image_size": size})


def race(title, count, contenders, clock=time.perf_counter):
    """The contenders take turns. The first is the baseline, and the first round only warms up."""
    rates = {name: [] for name in contenders}
    for _ in range(1 + arguments.rounds):
        for name, work in contenders.items():
            started = clock()
            work()
            rates[name].append(count / (clock() - started))
    print(title)
    baseline = next(iter(rates.values()))[1:]
    for name, values in rates.items():
        ratios = np.divide(values[1:], baseline)
        spread = f"{median(ratios):.2f}× ({ratios.min():.2f} to {ratios.max():.2f})"
        print(f"  {name:12} {median(values[1:]):10,.1f}  {spread}", flush=True)


def plain_model():
    return plain.Model(backbone.build(size), settings, list(range(len(source.classes)))).to(device)


def episodes():
    """2,000 episodes for each of four seeds and two shots, on as many features as EuroSAT has images."""
    from easyfsl.datasets import FeaturesDataset
    from easyfsl.methods import PrototypicalNetworks
    from easyfsl.samplers import TaskSampler
    from easyfsl.utils import evaluate

    labels, rng = np.arange(27_000) % 10, torch.Generator().manual_seed(0)
    features = torch.randn(27_000, 384, generator=rng) + 0.15 * torch.randn(10, 384, generator=rng)[labels]
    runs, scores = [(shot, seed) for shot in (1, 5) for seed in range(4)], {}

    def theirs(shot, _):
        dataset = FeaturesDataset(labels.tolist(), features, list(map(str, range(10))))
        with patch.object(torch.utils.data.Sampler, "__init__", lambda *_, **__: None):  # it passes `data_source`
            sampler = TaskSampler(dataset, 5, shot, 15, 2000)
        loader = torch.utils.data.DataLoader(dataset, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn)
        return 100 * evaluate(PrototypicalNetworks(), loader, str(device), use_tqdm=False)

    def ours(shot, seed):
        drawn = sample_episodes(labels, 5, shot, 15, 2000, seed)
        return accuracy(predictions(Features([features.to(device)]), drawn, AdaptSettings()) == drawn.answers(labels))

    def scored(name, method):
        return name, lambda: scores.update({name: round(float(np.mean([method(*run) for run in runs])), 2)})

    race("Episodes/s", 16_000, dict([scored("easyfsl", theirs), scored("cdcls", ours)]))
    print(f"  accuracy, each on episodes of its own: {scores}")


def training():
    model = plain_model()
    optimizer = plain.optimizer_for(model, settings)
    loader = plain.training_loader(some.paths, some.labels, size, settings.train.batch_size, workers)
    contenders = {
        f"plain {each}": partial(plain.train_epoch, model, optimizer, loader, device, each) for each in precisions
    }
    for precision in precisions:
        trainer = Trainer(backbone, settings.replace({"train.precision": precision}), Source(some), device)
        contenders[f"cdcls {precision}"] = trainer.run_epoch
    race("Trained images/s", len(some), contenders)


def embedding():
    model, loader = plain_model(), plain.evaluation_loader(some.paths, some.labels, size, workers)
    contenders = {f"plain {each}": partial(plain.embed, model, loader, device, each) for each in precisions}
    pixels = evaluation_pixels(some, size)
    for precision in precisions:
        encoder = Encoder(build_model(backbone, settings).to(device), precision)
        contenders[f"cdcls {precision}"] = lambda encoder=encoder: encoder.features(pixels).cpu()
    race("Embedded images/s", len(some), contenders)


def batches():
    """What the host does to feed a GPU. Without one, that leaves out the copy to it and the kernel launches."""
    loader = plain.training_loader(source.paths, source.labels, 224, 128, workers=0)  # in this process, to be counted
    ours = Batches(Source(source), settings.train, 224, device)

    def plain_epoch():
        for images, _ in loader:
            images.to(device, non_blocking=True)

    def our_epoch():
        rng = np.random.default_rng(0)
        for rows in rng.permutation(len(source)).reshape(-1, 128):
            host = ours.gather(rows, rng)
            if device.type != "cpu":
                ours.finish(host)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a DataLoader's workers
    contenders = {"plain": plain_epoch, "cdcls": our_epoch}
    race("224 px images per second of CPU time", len(source), contenders, time.process_time)
    torch.set_num_threads(threads)


print(f"{hardware.describe(device)}, {torch.get_num_threads()} threads, {arguments.model} at {size} px")
for row in (episodes, training, embedding, batches):
    if row.__name__ in arguments.rows:
        row()
