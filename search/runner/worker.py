"""Carrying out one job. A worker keeps its data and backbones between jobs."""

import gc
import re
import socket
import time
import traceback
from collections.abc import Generator, Iterator, Set
from pathlib import Path

import numpy as np
import psutil
import torch

from cdcls import hardware
from cdcls.bucket import address_of
from cdcls.data import evaluation_pixels
from cdcls.errors import InputError, WrongReturnError, is_full_disk
from cdcls.fewshot import Evaluator, Pool, uneven_evaluation
from cdcls.fewshot.evaluation import combinations, scored_combinations
from cdcls.keys import token_key_fields
from cdcls.model import Backbone, ClsViT, Encoder, for_evaluation
from cdcls.plugins import changed_modules, code_digests, import_named, use_imports
from cdcls.settings import Part, TrialSettings
from cdcls.storage import digest
from cdcls.training import Source, Trainer, restore_model
from cdcls.training.cuda_graph import CudaGraphStep
from search.record import EvalResult, read_manifest
from search.record.copies import evict, fetched, private_copy
from search.record.datasets import stored_data
from search.record.entries import TargetChoice
from search.record.folder import backbone_path, outcome_key, pool_key, write_arrays
from search.runner.checkpoints import Checkpoints
from search.schedule.jobs import AnyReport, EpochScored, Evaluated, Failed, Job
from search.schedule.verdict import target_choice_key


class Worker:
    """Trains and evaluates trials. Building one checks that this machine has the study's folder and data."""

    def __init__(self, folder: Path, launch: str) -> None:
        self.folder = folder = fetched(private_copy(folder) / "study.json").parent
        self.manifest = read_manifest(folder)
        manifest, study = self.manifest, self.manifest.study
        if manifest.launches[-1].id != launch:
            raise InputError(
                f"On this node, {address_of(folder)} is only a copy of the study's folder. Put --out in a bucket, or "
                "on storage that every node shares."
            )
        use_imports(study.imports)
        self.source, self.targets = stored_data(folder, manifest)
        self.rung_pools = {
            name: pool.for_rungs(study.search.rung_images, study.evaluation)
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
            _ready_gpu(device, job.gpu)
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
                torch.cuda.max_memory_reserved(device) if device.type == "cuda" else psutil.Process().memory_info().rss
            )
            yield report

    def _reports(self, job: Job, device: torch.device) -> Iterator[AnyReport]:
        settings, training, epochs = job.settings, job.training, job.settings.train.epochs
        evict(self.folder / "attempts")
        weights = self.folder / training.weights if training.weights else None
        if training.epoch < epochs:
            self._evaluator, self._in_training = None, True
            source = self._source(settings)
            trainer = Trainer(self.backbone(settings), settings, source, device, job.clusters, job.halvings)
            if weights and training.optimizer:
                trainer.resume(training.epoch, fetched(weights), fetched(self.folder / training.optimizer))
            weights = yield from self._train(trainer, job)
            del trainer  # and the optimiser's memory with it
            if device.type == "cuda":
                hardware.take_share_of_gpu(job.gpu)

        self._in_training = False
        pools = self.pools(job.part)
        # Trials that differ in features.* and adapt.* alone share what was embedded.
        key = digest([training.key, token_key_fields(settings), settings.train.precision, job.part])
        if self._evaluator is None or self._evaluator[0] != key:
            model, _ = restore_model(self.backbone(settings), settings, weights and fetched(weights))
            model.halvings = job.halvings
            self._evaluator = key, _evaluator(model.to(device), settings)
        yield self._evaluate(self._evaluator[1], pools, job) if pools else Evaluated(result=None)

    def backbone(self, settings: TrialSettings) -> Backbone:
        name = self.manifest.backbone(settings)
        if self._backbone is None or self._backbone[0] != name:
            self._backbone = name, Backbone.open(fetched(backbone_path(self.folder, name)))
        return self._backbone[1]

    def _source(self, settings: TrialSettings) -> Source:
        pools, styles = self.pools("select"), settings.train.styles
        style_targets = [pools[name] for name in (sorted(pools) if styles == "targets" else styles)]
        size = settings.backbone.image_size
        lenders = [(evaluation_pixels(pool.dataset, size), pool.rows) for pool in style_targets]
        unlabelled = [target.unlabelled for _, target in sorted(self.targets.items()) if settings.trains_on_unlabelled]
        return Source(self.source, lenders, [pool.dataset.subset(pool.rows) for pool in unlabelled if pool])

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
                if trainer.epoch < epochs:
                    checkpoints.after_epoch(trainer)
        except (Exception, SystemExit):
            yield from checkpoints.finish()  # a checkpoint from before the fault is whole
            raise
        yield from checkpoints.finish()
        weights = checkpoints.start(trainer, with_optimizer=job.extensible)
        yield from checkpoints.finish()
        return weights

    def _score(self, model: ClsViT, job: Job) -> EpochScored:
        evaluator = _evaluator(model, job.settings)
        ranked = scored_combinations(evaluator, self.rung_pools, self.manifest.study.evaluation, job.settings, job.tune)
        return EpochScored(score=ranked[0].score, images=evaluator.images)

    def _evaluate(self, evaluator: Evaluator, pools: dict[str, Pool], job: Job) -> Evaluated:
        before, evaluation = evaluator.images, self.manifest.study.evaluation
        if not job.settings.train.epochs:
            self._embed_for_tuning(evaluator, pools, job.settings)
        ranked = scored_combinations(evaluator, pools, evaluation, job.settings, job.tune)
        best, file = ranked[0], f"{job.attempt}/outcomes-{job.part}.npz"
        result = EvalResult(accuracies=best.accuracies, chosen=best.chosen, outcomes=file, time=time.time())
        arrays: dict[str, np.ndarray] = {}
        for name, pool in pools.items():
            if name in job.by_target:
                grid = {setting: [value] for setting, value in job.by_target[name].items()}
                (own,) = scored_combinations(evaluator, {name: pool}, evaluation, job.settings, grid)
            else:
                own = max(ranked, key=lambda each: each.score_on(name))
            keys = {shot: outcome_key(self.manifest.targets, name, shot) for shot in evaluation.shots}
            arrays |= {key: best.outcomes[name][shot] for shot, key in keys.items()}
            if job.part == "select":
                arrays |= self._pool_arrays(evaluator, name, best.settings, own=False)
                arrays |= self._pool_arrays(evaluator, name, own.settings, own=True) if own is not best else {}
            if own is not best:
                result.by_target[name] = TargetChoice(chosen=own.chosen, accuracies=own.accuracies[name])
                arrays |= {target_choice_key(key): own.outcomes[name][shot] for shot, key in keys.items()}
        write_arrays(self.folder / file, arrays)
        result.last_cls = next((each.score for each in ranked if not each.settings.features.beyond_last_cls()), None)
        if twin := uneven_evaluation(evaluation, best.settings.adapt):
            result.uneven = scored_combinations(evaluator, pools, twin, best.settings, {})[0].accuracies
        return Evaluated(result=result, images=evaluator.images - before)

    def _embed_for_tuning(self, evaluator: Evaluator, pools: dict[str, Pool], settings: TrialSettings) -> None:
        """The untrained controls share a backbone, so one pass reads the blocks and parts that any may choose."""
        tune = self.manifest.study.tune
        grid = {name: choices for name, choices in tune.items() if name in ("features.blocks", "features.parts")}
        if grid and not {"features.crop", "features.views"} & tune.keys():
            choices = combinations(settings, grid, evaluator.encoder.module.architecture.depth)
            for pool in pools.values():
                evaluator.embed(pool, [settings.features, *(choice.settings.features for choice in choices)])

    def _pool_arrays(
        self, evaluator: Evaluator, target: str, settings: TrialSettings, *, own: bool
    ) -> dict[str, np.ndarray]:
        """What an export needs of a target's unlabelled images. It can then be written without them."""
        unlabelled = self.targets[target].unlabelled
        if not settings.features.neighbours or not unlabelled:
            return {}
        tensors = evaluator.neighbours(unlabelled, settings.features).tensors()
        return {pool_key(self.manifest.targets, target, name, own=own): each.numpy() for name, each in tensors.items()}


def _evaluator(model: ClsViT, settings: TrialSettings) -> Evaluator:
    return Evaluator(Encoder(for_evaluation(model, settings), settings.train.precision))


def _ready_gpu(device: torch.device, share: float) -> None:
    """Raise if the GPU has failed in an earlier job. It stays broken for this process."""
    if CudaGraphStep.has_broken_a_recording:
        raise OSError("An earlier trial failed to record a CUDA graph in this worker, which therefore has to end")
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        raise gpu_fault(error) from None
    hardware.take_share_of_gpu(share)
    torch.cuda.reset_peak_memory_stats(device)


def check_code(reference: str, digests: dict[str, str]) -> None:
    import_named(reference, "on this machine")
    if changed_modules(digests, code_digests(reference)):
        raise InputError(
            f"The code of {reference} on this node differs from the code that this command started with. Undo the "
            "change, or give every node the same files."
        )


# Telling a trial's errors, which fail that trial, from a machine's, after which it is retried elsewhere.

_OF_THE_GPU = re.compile(r"CUDA (driver )?error|\bECC\b|CUBLAS_STATUS|CUDNN_STATUS|HIP error")


def failure_report(error: BaseException, own_modules: Set[str], *, in_training: bool) -> Failed:
    """The trial's report. For a fault of the machine, this raises an `OSError` or an `InputError` instead."""
    if isinstance(error, FloatingPointError):
        return Failed(reason=str(error), cause="diverged", in_training=in_training)
    if isinstance(error, WrongReturnError):
        return Failed(reason=str(error), in_training=in_training)
    last = traceback.extract_tb(error.__traceback__)[-1]
    reason = f"{type(error).__name__}: {str(error)[:500]} ({Path(last.filename).name}, line {last.lineno})"
    if hardware.is_out_of_memory(error):
        return Failed(reason=reason, in_training=in_training, out_of_memory=True)

    # A device-side assertion is a bug in the trial, such as an index out of range.
    if _OF_THE_GPU.search(str(error)) and "device-side assert" not in str(error):
        raise gpu_fault(error)
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
    if is_full_disk(error) or (isinstance(error, OSError | InputError) and not modules & own_modules):
        raise error
    return Failed(reason=reason, in_training=in_training)


def gpu_fault(error: BaseException) -> OSError:
    first_line = str(error).partition("\n")[0]
    return OSError(
        f"The GPU failed ({first_line}). Nothing finished is lost. If it fails again, check it with nvidia-smi"
    )
