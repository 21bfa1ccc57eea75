"""One launch of a study, from the checks to the report."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout, suppress
from functools import partial
from pathlib import Path

from cdcls import hardware
from cdcls.bucket import address_of
from cdcls.data import evaluation_pixels, training_pixels
from cdcls.errors import InputError, StudyFailed
from search.exporting import write_best
from search.kinds import StudyKind, kind_in_file
from search.launch.checks import check_axes
from search.launch.cost import describe_plan, refuse_short_budget
from search.launch.notify import notifying
from search.launch.opening import checked_out_folder, open_record, refuse_incomparable
from search.launch.plan import Plan, make_plan
from search.record import Record, driver_lock, is_study
from search.record.copies import publish
from search.record.lock import confirm_lease
from search.record.repair import delete_stale_files
from search.report.page import ReportRefresher
from search.report.progress import Progress
from search.runner.cluster import Cluster, joined
from search.runner.inline import run_inline
from search.runner.local import local_ray, local_resources, local_threads
from search.runner.node_check import gpu_problem
from search.runner.resources import ResourceBundle, choose_share, slots
from search.runner.stopping import Stop
from search.schedule.checkpoints import delete_unneeded_checkpoints
from search.schedule.coordinator import Coordinator
from search.study import Study
from search.tracking import Tracker, check_tracking

log = logging.getLogger(__name__)


def drive(
    study: Study,
    folder: Path,
    *,
    address: str | None = None,
    accept_code: bool = False,
    reuse: Sequence[Path] = (),
    stop: Stop | None = None,
    ray: bool = True,
    views: bool = True,
) -> None:
    """Run, resume or extend a study. `reuse` names other studies to take finished trainings from.

    Tests switch off `ray`, so that the trials run one after the other in this process, and `views`, so that only the
    record is written: no progress, no report and nothing to MLflow.
    """
    stop = stop or Stop(study.search.time)
    kind = kind_in_file(study)
    folder = checked_out_folder(folder)
    if views:
        check_tracking()
    reusable = [Record.open(path, lenient=True) for path in reuse]
    # Standard output is for the result. Ray would print its own news there.
    with ExitStack() as afterwards, stop.on_signals(at_once=True), redirect_stdout(sys.stderr), ExitStack() as stack:
        previous = None
        if is_study(folder):
            stack.enter_context(driver_lock(folder))
            previous = Record.open(folder, driving=True, lenient=True)
        plan, cluster, share = _prepare(stack, study, folder, previous, address, stop, kind)
        if cluster and _precision_is_open(plan, previous):
            cluster.require_usable_nodes()
        _resolve_precision(plan, previous, cluster, share)
        refuse_incomparable(plan, previous, accept_code=accept_code)
        if cluster and study.search.budget:
            cluster.require_usable_nodes()
        at_a_time = _at_a_time(plan, kind, cluster, share) if ray else 1
        refuse_short_budget(plan, previous, cluster, share, at_a_time)
        if previous is None:  # only now, so that a refused study leaves no folder behind
            stack.enter_context(driver_lock(folder))
            if is_study(folder):
                raise InputError(
                    f"Another command has just started a study in {address_of(folder)}. Choose another --out."
                )

        record = open_record(plan, folder, previous, stop.launched)
        if study.notify:
            afterwards.enter_context(notifying(study.notify, record))
        coordinator = Coordinator(record, reusable)
        coordinator.workers = at_a_time
        with _shown(coordinator, stop) if views else nullcontext(), _coordinated(coordinator, stop):
            if record.manifest.study.trial.train.precision == "auto":  # the time was up before a node could settle it
                return
            if coordinator.advance() is None and coordinator.done:
                return
            if cluster is None:
                _cache_pixels(plan)
            del plan  # the backbones are in the record now
            if ray and kind.needs_ray:
                _run_on_ray(coordinator, cluster, share, stop)
            else:
                run_inline(coordinator, share, stop)


def dry_run(
    study: Study,
    folder: Path,
    *,
    address: str | None = None,
    accept_code: bool = False,
) -> dict[str, object]:
    """Make every check of `drive`, and describe the work and its cost. Nothing is left in `folder`."""
    kind = kind_in_file(study)
    folder = checked_out_folder(folder)
    check_tracking()
    previous = Record.open(folder, lenient=True) if is_study(folder) else None
    with ExitStack() as stack:
        plan, cluster, share = _prepare(stack, study, folder, previous, address, Stop(study.search.time), kind)
        if cluster:
            cluster.check_nodes()
        _resolve_precision(plan, previous, cluster, share)
        refuse_incomparable(plan, previous, accept_code=accept_code)
        at_a_time = _at_a_time(plan, kind, cluster, share)
        refuse_short_budget(plan, previous, cluster, share, at_a_time)
        return describe_plan(plan, previous, cluster, share, at_a_time)


def _at_a_time(plan: Plan, kind: type[StudyKind], cluster: Cluster | None, share: ResourceBundle) -> int:
    """How many trials the nodes that are there now can run at once."""
    sizes = [node.size for node in cluster.usable_nodes()] if cluster else [local_resources()]
    limit = (plan.manifest.study.resources.max_concurrent or sys.maxsize) if kind.needs_ray else 1
    return max(1, min(limit, sum(slots(size, share) for size in sizes)))


def _prepare(
    stack: ExitStack,
    study: Study,
    folder: Path,
    previous: Record | None,
    address: str | None,
    stop: Stop,
    kind: type[StudyKind],
) -> tuple[Plan, Cluster | None, ResourceBundle]:
    """The plan, the cluster that was joined if any, and each trial's share of the CPUs and GPUs."""
    address = address or os.environ.get("RAY_ADDRESS") or _callers_ray()
    plan = make_plan(study, kind, folder, previous)
    if not previous or previous.manifest.study.space != plan.manifest.study.space:
        check_axes(plan.manifest.study)
    if kind.needs_ray and address and address != "local":
        cluster = stack.enter_context(joined(address, plan.manifest, folder, stop))
        return plan, cluster, cluster.share
    share = choose_share(study.resources, [local_resources()])
    if not kind.needs_ray and study.resources.cpus == "auto":
        share = ResourceBundle(local_threads(), share.gpus)
    if share.gpus and (problem := gpu_problem()):
        raise InputError(f"{problem} To train on the CPUs instead, set resources.gpus: 0.")
    return plan, None, share


def _callers_ray() -> str | None:
    ray = sys.modules.get("ray")
    return "auto" if ray and ray.is_initialized() else None


def _precision_is_open(plan: Plan, previous: Record | None) -> bool:
    return plan.manifest.study.trial.train.precision == "auto" and not (previous and previous.trials)


def _resolve_precision(plan: Plan, previous: Record | None, cluster: Cluster | None, share: ResourceBundle) -> None:
    """Replace `train.precision: auto`. It is done once, so that a study keeps its arithmetic on other hardware."""
    study = plan.manifest.study
    if study.trial.train.precision != "auto":
        return
    if previous and previous.trials:
        precision = previous.manifest.study.trial.train.precision
    elif cluster:
        offered = {cluster.checks[node].precision for node in cluster.usable_nodes()}
        if not offered:
            return
        precision = "fp32" if "fp32" in offered else "bf16"
    else:
        precision = hardware.resolve_precision("auto", hardware.pick_device(None if share.gpus else "cpu"))
    plan.manifest.study = study.updated(trial=study.trial.replace({"train.precision": precision}))


@contextmanager
def _shown(coordinator: Coordinator, stop: Stop) -> Iterator[None]:
    """Keep the progress display, the report and MLflow up to date, and finish them however the body ends."""
    record = coordinator.record
    tracker, page = Tracker(record.folder, write_best), ReportRefresher(record.folder)
    try:
        with Progress(coordinator) as progress:
            record.listeners = [tracker.trial_changed, page.trial_changed, progress.trial_changed]
            tracker.start()
            page.start()
            yield
    finally:
        hurried = _hurried(stop)
        page.finish(record, hurried=hurried)
        with suppress(OSError) if hurried else nullcontext():
            for path in filter(Path.is_file, [record.folder / "report.html", *record.folder.glob("report/*")]):
                publish(path, partial(confirm_lease, record.folder))
        tracker.finish(hurried=hurried)


def _hurried(stop: Stop) -> bool:
    return stop.signalled or isinstance(sys.exception(), OSError | KeyboardInterrupt)


@contextmanager
def _coordinated(coordinator: Coordinator, stop: Stop) -> Iterator[None]:
    """Store the study's state however the body ends."""
    record, manifest = coordinator.record, coordinator.manifest
    try:
        delete_unneeded_checkpoints(record, done=False)
        yield
        if coordinator.done and not any(trial.state == "complete" for trial in record.trials):
            raise StudyFailed(f"No trial completed. Trial 0: {record.trials[0].error}")
    except StudyFailed as error:
        manifest.state, manifest.error = "failed", str(error)
        raise
    finally:
        if manifest.state != "failed":
            manifest.state = "finished" if coordinator.done else "interrupted"
        manifest.launches[-1].ended = manifest.launches[-1].started + coordinator.clock.in_this_launch()
        hurried = _hurried(stop)
        try:
            delete_stale_files(record)
            coordinator.release_all()
            record.save_manifest()
        except OSError:  # on a full disk the record stays as it is, and resumes
            if not hurried:
                raise
    if stop.signalled and not coordinator.done:
        raise KeyboardInterrupt
    if not coordinator.done:
        log.warning("The study paused, because it has run for search.time. Run the same command again to go on.")


def _cache_pixels(plan: Plan) -> None:
    """Decode the images into the cache now, with a progress bar. Workers would wait for each other in silence."""
    trial = plan.manifest.study.searched_trial
    for target in plan.data.targets.values():
        evaluation_pixels(target.dataset, trial.backbone.image_size)
    if plan.data.source and trial.train.epochs and trial.train.augment == "batched":
        training_pixels(plan.data.source, trial.backbone.image_size)


def _run_on_ray(coordinator: Coordinator, cluster: Cluster | None, share: ResourceBundle, stop: Stop) -> None:
    limit = coordinator.manifest.study.resources.max_concurrent or sys.maxsize
    with ExitStack() as stack:
        if cluster:
            cluster.require_usable_nodes()
        else:
            stack.enter_context(local_ray(local_resources()))
        here = slots(local_resources(), share)
        from search.runner.ray_tune import run_tune  # Ray is imported only once its environment is set

        stack.enter_context(stop.on_signals(at_once=False))
        driver_env = cluster.driver_env if cluster else None

        def capacity() -> int:
            """How many jobs to have in flight. A cluster that can grow gets more than it has room for."""
            coordinator.workers = max(1, min(limit, cluster.room() if cluster else here))
            return min(limit, cluster.capacity() if cluster else here)

        run_tune(coordinator, share, capacity, stop, driver_env)
