"""Carrying out one job. A worker keeps its data and backbones between jobs."""

import gc
import socket
import time
from collections.abc import Generator, Iterator
from pathlib import Path

import psutil
import torch

from cdcls import hardware
from cdcls.data import Dataset, DataSpec, evaluation_pixels, open_dataset
from cdcls.digests import digest
from cdcls.effective_settings import token_key_fields
from cdcls.errors import InputError
from cdcls.fewshot import Evaluator, Pool, split_target, uneven_evaluation
from cdcls.fewshot.tuning import scored_combinations
from cdcls.model import Backbone, ClsViT, Encoder, for_evaluation
from cdcls.plugins import changed_modules, code_digests, import_named, use_imports
from cdcls.settings import Part, TrialSettings
from cdcls.training import Source, Trainer, restore_model
from search.record import DatasetInfo, EvalResult, read_manifest
from search.record.arrays import outcome_key, write_arrays
from search.record.folder import backbone_path
from search.record.images import read_used_images
from search.runner.checkpoints import Checkpoints
from search.runner.failures import failure_report, gpu_fault
from search.schedule.jobs import AnyReport, EpochScored, Evaluated, Job


class Worker:
    """Trains and evaluates trials. Building one checks that this machine has the study's folder and data."""

    def __init__(self, folder: Path, launch: str) -> None:
        self.folder, self.launch, self.manifest = folder, launch, read_manifest(folder)
        manifest, study = self.manifest, self.manifest.study
        if manifest.launches[-1].id != launch:
            raise InputError(
                f"On this node, {folder} is only a copy of the study's folder. Put --out on storage that every node "
                "shares."
            )
        use_imports(study.imports)
        self.source = study.source and manifest.source and same_dataset(study.source, manifest.source, as_source=True)
        any_moved = any(info.split for info in manifest.targets.values())
        used = read_used_images(folder, manifest).inherited if any_moved else set()
        self.targets = {
            name: split_target(same_dataset(spec, manifest.targets[name]), spec.role, study.evaluation, used)
            for name, spec in study.targets.items()
        }
        per_class = max(study.search.rung_images, study.evaluation.images_per_class)
        thinned = not study.evaluation.disjoint_groups  # a subset might not have enough groups
        self.rung_pools = {
            name: pool.thinned(per_class, study.evaluation.seed) if thinned else pool
            for name, pool in self.pools("select").items()
        }
        self._backbone: tuple[str, Backbone] | None = None
        self._evaluator: tuple[str, Evaluator] | None = None
        self._checked_code: set[str] = set()
        self._own_modules = {reference.partition(":")[0] for reference in manifest.code}.union(*manifest.code.values())
        self._in_training = False

    def check_code(self, references: set[str]) -> None:
        """A module is imported once, so what is on disk at that moment is what all later trials run."""
        for reference in (references & self.manifest.code.keys()) - self._checked_code:
            check_code(reference, self.manifest.code[reference])
            self._checked_code.add(reference)

    def pools(self, part: Part) -> dict[str, Pool]:
        return {name: target.pools[part] for name, target in self.targets.items() if part in target.pools}

    def run(self, job: Job) -> Iterator[AnyReport]:
        """Carry out a job. It pauses at each report, so that the driver can record it and perhaps end the job. A fault
        of the trial becomes a report. A fault of the machine is raised, and the trial is retried.
        """
        self.check_code({*job.settings.own_code(), *job.tune.get("adapt.method", ())})
        if job.threads:
            torch.set_num_threads(job.threads)
        device = hardware.pick_device(None if job.gpu else "cpu")
        if job.halvings:
            self._evaluator = None
            gc.collect()  # the traceback of the last try holds its tensors
        if device.type == "cuda":
            _ready_gpu(device)
        elif device.type == "cpu":
            hardware.keep_freed_memory()
        reports = self._reports(job, device)
        while True:
            started = time.monotonic()
            try:
                report = next(reports)
            except StopIteration:
                return
            except (Exception, SystemExit) as error:
                report = failure_report(error, self._own_modules, in_training=self._in_training)
            report.seconds, report.node = time.monotonic() - started, socket.gethostname()
            report.hardware = hardware.describe(device)
            report.peak_memory = (
                torch.cuda.max_memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss
            )
            yield report

    def _reports(self, job: Job, device: torch.device) -> Iterator[AnyReport]:
        settings, training, epochs = job.settings, job.training, job.settings.train.epochs
        weights = self.folder / training.weights if training.weights else None
        if training.epoch < epochs:
            self._evaluator, self._in_training = None, True
            source = self._source(settings)
            trainer = Trainer(self.backbone(settings), settings, source, device, job.clusters, job.halvings)
            if weights and training.optimizer:
                trainer.resume(training.epoch, weights, self.folder / training.optimizer)
            weights = yield from self._train(trainer, job)
            del trainer  # and the optimiser's memory with it

        self._in_training = False
        pools = self.pools(job.part)
        # Trials that differ in features.* and adapt.* alone share what was embedded.
        key = digest([training.key, token_key_fields(settings), settings.train.precision, job.part])
        if self._evaluator is None or self._evaluator[0] != key:
            model, _ = restore_model(self.backbone(settings), settings, weights)
            model.halvings = job.halvings
            self._evaluator = key, _evaluator(model.to(device), settings)
        yield self._evaluate(self._evaluator[1], pools, job) if pools else Evaluated(result=None)

    def backbone(self, settings: TrialSettings) -> Backbone:
        name = self.manifest.backbone(settings)
        if self._backbone is None or self._backbone[0] != name:
            self._backbone = name, Backbone.open(backbone_path(self.folder, name))
        return self._backbone[1]

    def _source(self, settings: TrialSettings) -> Source:
        assert self.source
        pools, styles = self.pools("select"), settings.train.styles
        style_targets = [pools[name] for name in (sorted(pools) if styles == "targets" else styles)]
        size = settings.backbone.image_size
        return Source(self.source, [(evaluation_pixels(pool.dataset, size), pool.rows) for pool in style_targets])

    def _train(self, trainer: Trainer, job: Job) -> Generator[AnyReport, None, Path]:
        """Train the remaining epochs, with a report for each, and return the file of the last weights."""
        epochs, checkpoints = job.settings.train.epochs, Checkpoints(self.folder, job.attempt)
        try:
            while trainer.epoch < epochs:
                if job.is_scored_at(trainer.epoch) and self.rung_pools:
                    yield from checkpoints.finish()
                    self._in_training = False
                    yield self._score(trainer.plain_model(), job)
                    self._in_training = True
                yield from checkpoints.finished()
                for _ in trainer.epoch_steps():
                    yield from checkpoints.finished()
                yield from checkpoints.finish()
                weights = checkpoints.start(trainer, with_optimizer=trainer.epoch < epochs or job.extensible)
        except (Exception, SystemExit):
            yield from checkpoints.finish()  # the epoch before the fault is whole
            raise
        yield from checkpoints.finish()
        return weights

    def _score(self, model: ClsViT, job: Job) -> EpochScored:
        evaluator = _evaluator(model, job.settings)
        ranked = scored_combinations(evaluator, self.rung_pools, self.manifest.study.evaluation, job.settings, job.tune)
        return EpochScored(score=ranked[0].score, images=evaluator.images)

    def _evaluate(self, evaluator: Evaluator, pools: dict[str, Pool], job: Job) -> Evaluated:
        before, evaluation = evaluator.images, self.manifest.study.evaluation
        ranked = scored_combinations(evaluator, pools, evaluation, job.settings, job.tune)
        best = ranked[0]
        file = f"{job.attempt}/outcomes-{job.part}.npz"
        arrays = {
            outcome_key(self.targets, name, shot): outcomes
            for name, shots in best.outcomes.items()
            for shot, outcomes in shots.items()
        }
        write_arrays(self.folder / file, arrays)
        result = EvalResult(accuracies=best.accuracies, chosen=best.chosen, outcomes=file, time=time.time())
        result.last_cls = next((each.score for each in ranked if not each.settings.features.beyond_last_cls()), None)
        if twin := uneven_evaluation(evaluation, best.settings.adapt):
            result.uneven = scored_combinations(evaluator, pools, twin, best.settings, {})[0].accuracies
        return Evaluated(result=result, images=evaluator.images - before)


def same_dataset(spec: DataSpec, info: DatasetInfo, *, as_source: bool = False) -> Dataset:
    dataset = open_dataset(spec, as_source=as_source)
    if dataset.fingerprint != info.fingerprint:
        raise InputError(f"{spec.path} has other images than the study started with. Give every node the same data.")
    return dataset


def _evaluator(model: ClsViT, settings: TrialSettings) -> Evaluator:
    return Evaluator(Encoder(for_evaluation(model, settings), settings.train.precision))


def _ready_gpu(device: torch.device) -> None:
    """Raise if the GPU has failed in an earlier job. It stays broken for this process."""
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        raise gpu_fault(error) from None
    torch.cuda.reset_peak_memory_stats(device)


def check_code(reference: str, digests: dict[str, str]) -> None:
    import_named(reference, "on this machine")
    if changed_modules(digests, code_digests(reference)):
        raise InputError(
            f"The code of {reference} on this node differs from the code that this command started with. Undo the "
            "change, or give every node the same files."
        )
