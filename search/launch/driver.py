"""One launch of a study, from the checks to the report."""

import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from pathlib import Path

from cdcls import hardware
from cdcls.data import evaluation_pixels, training_pixels
from cdcls.errors import InputError
from search.errors import StudyFailed
from search.exporting import write_best
from search.launch.cost import describe_plan
from search.launch.opening import check_out_folder, open_record, refuse_incomparable
from search.launch.plan import Plan, make_plan
from search.record import Record, driver_lock, is_study
from search.record.entries import StudyKind
from search.record.upkeep import sweep
from search.report.progress import Progress
from search.report.refresher import Refresher
from search.runner.cluster import Cluster, joined
from search.runner.gpus import gpu_problem
from search.runner.inline import run_inline
from search.runner.local import local_ray, local_size
from search.runner.resources import Size, choose_share, slots
from search.runner.stopping import Stop
from search.schedule.coordinator import Coordinator
from search.schedule.keeping import drop_unneeded_files
from search.study import Study
from search.tracking import Tracker

log = logging.getLogger(__name__)


def drive(
    study: Study,
    folder: Path,
    *,
    address: str | None = None,
    single: bool = False,
    accept_code: bool = False,
    reuse: Sequence[Path] = (),
    stop: Stop | None = None,
    ray: bool = True,
    views: bool = True,
) -> None:
    """Run, resume or extend a study. `single` runs only its fixed settings. `reuse` are studies to take trainings from.

    A single trial runs in this process, and so does every trial without `ray`. Without `views`, only the record is
    written: no progress, no report and nothing to MLflow.
    """
    stop = stop or Stop(study.search.time)
    check_out_folder(folder)
    lenders = [Record.open(path, lenient=True) for path in reuse]
    # Standard output is for the result. Ray would print its own news there.
    with stop.on_signals(at_once=True), redirect_stdout(sys.stderr), ExitStack() as stack:
        previous = None
        if is_study(folder):
            stack.enter_context(driver_lock(folder))
            previous = Record.open(folder, driving=True, lenient=True)
        plan, cluster, share = _prepare(stack, study, folder, previous, address, stop, single=single)
        if cluster and _precision_is_open(plan, previous):
            cluster.require_fitness()
        _resolve_precision(plan, previous, cluster, share)
        refuse_incomparable(plan, previous, accept_code=accept_code)
        if previous is None:  # only now, so that a refused study leaves no folder behind
            stack.enter_context(driver_lock(folder))
            if is_study(folder):
                raise InputError(f"{folder} was just taken by another driver. Choose another --out.")

        record = open_record(plan, folder, previous)
        with _shown(record, stop) if views else nullcontext(), _coordinated(record, lenders, stop) as coordinator:
            if record.head.study.trial.train.precision == "auto":  # the time was up before a node could settle it
                return
            if coordinator.advance() is None and coordinator.done:
                return
            if cluster is None:
                _cache_pixels(plan)
            del plan  # the backbones are in the record now
            if single or not ray:
                run_inline(coordinator, share, stop)
            else:
                _run_on_ray(coordinator, cluster, share, stop)


def dry_run(
    study: Study, folder: Path, *, address: str | None = None, single: bool = False, accept_code: bool = False
) -> dict[str, object]:
    """Make every check of `drive`, and describe the work and its cost. Nothing is left in `folder`."""
    check_out_folder(folder)
    previous = Record.open(folder, lenient=True) if is_study(folder) else None
    with ExitStack() as stack:
        plan, cluster, share = _prepare(stack, study, folder, previous, address, Stop(study.search.time), single=single)
        if cluster:
            cluster.examine()
        _resolve_precision(plan, previous, cluster, share)
        refuse_incomparable(plan, previous, accept_code=accept_code)
        sizes = [node.size for node in cluster.fit_nodes()] if cluster else [local_size()]
        limit = 1 if single else study.resources.max_concurrent or sys.maxsize
        at_a_time = min(limit, sum(slots(size, share) for size in sizes))
        return describe_plan(plan, previous, cluster, share, max(1, at_a_time))


def _prepare(
    stack: ExitStack,
    study: Study,
    folder: Path,
    previous: Record | None,
    address: str | None,
    stop: Stop,
    *,
    single: bool,
) -> tuple[Plan, Cluster | None, Size]:
    kind: StudyKind = "train" if single else "ablation" if study.arms else "search"
    if single:
        study = study.without_variation()
    address = None if single else address or os.environ.get("RAY_ADDRESS") or _callers_ray()
    if address and address != "local":
        plan = make_plan(study, kind, folder, previous)
        cluster = stack.enter_context(joined(address, plan.head, folder, stop))
        return plan, cluster, cluster.share
    share = choose_share(study.resources, [local_size()])
    if single and study.resources.cpus == "auto":
        share = Size(local_size().cpus, share.gpus)
    plan = make_plan(study, kind, folder, previous)
    if share.gpus and (problem := gpu_problem()):
        raise InputError(f"{problem} To train on the CPUs instead, set resources.gpus: 0.")
    return plan, None, share


def _callers_ray() -> str | None:
    ray = sys.modules.get("ray")
    return "auto" if ray and ray.is_initialized() else None


def _precision_is_open(plan: Plan, previous: Record | None) -> bool:
    return plan.head.study.trial.train.precision == "auto" and not (previous and previous.trials)


def _resolve_precision(plan: Plan, previous: Record | None, cluster: Cluster | None, share: Size) -> None:
    """`auto` is settled once, so that a study that moves to other hardware keeps its arithmetic."""
    study = plan.head.study
    if study.trial.train.precision != "auto":
        return
    if previous and previous.trials:
        precision = previous.head.study.trial.train.precision
    elif cluster:
        offered = {cluster.verdicts[node].precision for node in cluster.fit_nodes()}
        if not offered:
            return
        precision = "fp32" if "fp32" in offered else "bf16"
    else:
        precision = hardware.resolve_precision("auto", hardware.pick_device(None if share.gpus else "cpu"))
    plan.head.study = study.updated(trial=study.trial.replace({"train.precision": precision}))


@contextmanager
def _shown(record: Record, stop: Stop) -> Iterator[None]:
    """However the body ends, the report and MLflow are left telling the truth."""
    tracker, page = Tracker(record.folder, write_best), Refresher(record.folder)
    try:
        with Progress(record) as progress:
            record.listeners = [tracker.trial_changed, page.trial_changed, progress.trial_changed]
            tracker.start()
            page.start()
            yield
    finally:
        hurried = _hurried(stop)
        page.finish(record, hurried=hurried)
        tracker.finish(hurried=hurried)


def _hurried(stop: Stop) -> bool:
    return stop.signalled or isinstance(sys.exception(), OSError | KeyboardInterrupt)


@contextmanager
def _coordinated(record: Record, lenders: list[Record], stop: Stop) -> Iterator[Coordinator]:
    """However the body ends, the record is left telling the truth."""
    head, coordinator = record.head, Coordinator(record, lenders)
    try:
        drop_unneeded_files(record, done=False)
        yield coordinator
        if coordinator.done and not any(trial.state == "complete" for trial in record.trials):
            raise StudyFailed(f"No trial completed. Trial 0: {record.trials[0].error}")
    except StudyFailed as error:
        head.state, head.error = "failed", str(error)
        raise
    finally:
        if head.state != "failed":
            head.state = "finished" if coordinator.done else "interrupted"
        head.launches[-1].ended = time.time()
        hurried = _hurried(stop)
        try:
            sweep(record)
            coordinator.release_all()
            record.save_head()
        except OSError:  # on a full disk the record stays as it is, and resumes
            if not hurried:
                raise
    if stop.signalled and not coordinator.done:
        raise KeyboardInterrupt
    if not coordinator.done:
        log.warning("Stopped at search.time. The same command goes on.")


def _cache_pixels(plan: Plan) -> None:
    """Workers would do it, but one after the other and with nothing to show for the wait."""
    trial = plan.head.study.trial
    for target in plan.targets.values():
        evaluation_pixels(target.dataset, trial.backbone.image_size)
    if plan.source and trial.train.epochs and trial.train.augment == "batched":
        training_pixels(plan.source, trial.backbone.image_size)


def _run_on_ray(coordinator: Coordinator, cluster: Cluster | None, share: Size, stop: Stop) -> None:
    limit = coordinator.head.study.resources.max_concurrent or sys.maxsize
    with ExitStack() as stack:
        if cluster:
            cluster.require_fitness()
        else:
            stack.enter_context(local_ray(local_size()))
        here = slots(local_size(), share)
        from search.runner.tune import run_tune  # Ray is imported only once its environment is set

        stack.enter_context(stop.on_signals(at_once=False))
        briefing = cluster.briefing if cluster else None
        run_tune(coordinator, share, lambda: min(limit, cluster.capacity() if cluster else here), stop, briefing)
