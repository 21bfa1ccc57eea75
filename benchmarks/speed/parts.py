"""The parts of a trial against their plain twins. It needs no Ray, and uses a GPU if it can.

python -m benchmarks.speed.parts SAMPLES [--rows episodes training checkpoints embedding batches]
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from joblib import cpu_count

from benchmarks.samples import thinned
from benchmarks.speed import plain
from benchmarks.speed.peak import image_operations, matrix_peak
from cdcls import hardware
from cdcls.data import DataSpec, evaluation_pixels, open_dataset
from cdcls.data.episodes import sample_episodes
from cdcls.fewshot.evaluation import PoolFeatures, accuracy, predictions
from cdcls.model import Encoder, build_model, load_model
from cdcls.settings import AdaptSettings, TrialSettings
from cdcls.training import Source, Trainer
from cdcls.training.batches import Batches
from search.runner.worker import Checkpoints

ROWS = ["episodes", "training", "checkpoints", "embedding", "batches"]


class Rate(NamedTuple):
    per_second: float
    of_peak: float | None


class Bench:
    def __init__(self, samples, scratch, model, image_size, per_class, copies, rounds, precisions=None):
        self.device, self.size, self.rounds, self.scratch = hardware.pick_device(), image_size, rounds, scratch
        self.precisions = precisions or (["fp32", "bf16"] if hardware.has_bf16(self.device) else ["fp32"])
        self.workers = 0 if self.device.type == "cpu" else cpu_count()  # on a CPU they would take the model's cores
        self.backbone = load_model(model).backbone
        self.settings = TrialSettings().replace({"backbone.image_size": image_size})
        self.source = open_dataset(DataSpec(path=str(samples / "caltech/train")))
        for copy in range(copies):
            thinned(Path(self.source.spec.path), per_class, scratch / "some", prefix=f"{copy}-")
        self.some = open_dataset(DataSpec(path=str(scratch / "some")))
        self.operations = image_operations(self.backbone.architecture, image_size)
        self.peaks = {precision: matrix_peak(self.device, precision) for precision in self.precisions}
        if self.device.type == "cpu":
            hardware.keep_freed_memory()  # as in a worker
        print(f"{hardware.describe(self.device)}, {torch.get_num_threads()} threads, {model} at {image_size} px")
        print("Matrix peak:", ", ".join(f"{peak / 1e9:,.0f} GFLOP/s in {name}" for name, peak in self.peaks.items()))

    def race(self, title, count, contenders, operations=None, clock=time.perf_counter):
        """The contenders take turns. The first is the baseline, and the first round only warms up.

        With the `operations` of one item, each contender's name ends in its precision.
        """
        rates, medians = {name: [] for name in contenders}, {}
        for _ in range(1 + self.rounds):
            for name, work in contenders.items():
                started = clock()
                work()
                rates[name].append(count / (clock() - started))
        print(title)
        baseline = next(iter(rates.values()))[1:]
        for name, values in rates.items():
            rate, ratios = median(values[1:]), np.divide(values[1:], baseline)
            medians[name] = Rate(rate, operations and rate * operations / self.peaks[name.split()[-1]])
            spread = f"{median(ratios):.2f}× ({ratios.min():.2f} to {ratios.max():.2f})"
            share = f"  {medians[name].of_peak:.0%} of the peak" if operations else ""
            print(f"  {name:12} {rate:10,.1f}  {spread}{share}", flush=True)
        return medians

    def plain_model(self):
        classes = list(range(len(self.source.classes)))
        return plain.Model(self.backbone.build(self.size), self.settings, classes).to(self.device)

    def trainer(self, precision):
        settings = self.settings.replace({"train.precision": precision})
        return Trainer(self.backbone, settings, Source(self.some), self.device)

    def episodes(self):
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
            return 100 * evaluate(PrototypicalNetworks(), loader, str(self.device), use_tqdm=False)

        def ours(shot, seed):
            drawn = sample_episodes(labels, 5, shot, 15, 2000, seed)
            predicted = predictions(PoolFeatures([features.to(self.device)]), drawn, AdaptSettings())
            return accuracy(predicted == drawn.answers(labels))

        def scored(name, method):
            return name, lambda: scores.update({name: round(float(np.mean([method(*run) for run in runs])), 2)})

        rates = self.race("Episodes/s", 16_000, dict([scored("easyfsl", theirs), scored("cdcls", ours)]))
        print(f"  accuracy, each on episodes of its own: {scores}")
        return rates

    def training(self):
        model, some = self.plain_model(), self.some
        optimizer = plain.optimizer_for(model, self.settings)
        loader = plain.training_loader(some.paths, some.labels, self.size, self.settings.train.batch_size, self.workers)
        epoch = partial(plain.train_epoch, model, optimizer, loader, self.device)
        contenders = {f"plain {each}": partial(epoch, each) for each in self.precisions}
        contenders |= {f"cdcls {each}": self.trainer(each).run_epoch for each in self.precisions}
        return self.race("Trained images/s", len(some), contenders, 3 * self.operations)

    def checkpoints(self):
        """Epochs without a checkpoint, after one that is waited for, and beside one that is being written."""
        trainer, checkpoints = self.trainer(self.precisions[-1]), Checkpoints(self.scratch, "attempt")

        def waiting():
            trainer.save_weights(self.scratch / "weights")
            trainer.save_optimizer(self.scratch / "optimizer")
            trainer.run_epoch()

        def meanwhile():
            checkpoints.start(trainer, with_optimizer=True)
            trainer.run_epoch()
            list(checkpoints.finish())

        contenders = {"none": trainer.run_epoch, "waiting": waiting, "meanwhile": meanwhile}
        rates = self.race("Epochs/s with checkpoints", 1, contenders)
        waits = {name: 1 / rate.per_second - 1 / rates["none"].per_second for name, rate in rates.items()}
        print(f"  a checkpoint costs {waits['meanwhile']:.2f} s, or {waits['waiting']:.2f} s if it is waited for")
        return waits

    def embedding(self):
        some, pixels = self.some, evaluation_pixels(self.some, self.size)
        loader = plain.evaluation_loader(some.paths, some.labels, self.size, self.workers)
        embed = partial(plain.embed, self.plain_model(), loader, self.device)
        contenders = {f"plain {each}": partial(embed, each) for each in self.precisions}
        for precision in self.precisions:
            encoder = Encoder(build_model(self.backbone, self.settings).to(self.device), precision)
            contenders[f"cdcls {precision}"] = lambda encoder=encoder: encoder.features(pixels).cpu()
        return self.race("Embedded images/s", len(some), contenders, self.operations)

    def batches(self):
        """What the host does to feed a GPU. Without one, that leaves out the copy to it and the kernel launches."""
        source, device = self.source, self.device
        loader = plain.training_loader(source.paths, source.labels, 224, 128, workers=0)  # here, to be counted
        ours = Batches(Source(source), self.settings.train, 224, device)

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
        rates = self.race("224 px images per second of CPU time", len(source), contenders, clock=time.process_time)
        torch.set_num_threads(threads)
        return rates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path)
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--per-class", type=int, default=4, help="images in a round of training and of embedding")
    parser.add_argument("--copies", type=int, default=1, help="of each of those, for rounds that fill a GPU")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    arguments = vars(parser.parse_args())
    rows = arguments.pop("rows")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(scratch=Path(scratch), **arguments)
        for row in rows:
            getattr(bench, row)()
