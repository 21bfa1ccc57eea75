"""The commands that run a study (`search`, `ablate`, `train`), give up a trial, and list the shipped studies."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from cdcls.cli.console import FAILED, INTERRUPTED, fail, print_json, printable, text_table
from cdcls.cli.options import Json
from cdcls.errors import InputError, StudyFailed, suggest
from search.labels import duration_text

if TYPE_CHECKING:
    from search.study import Study

log = logging.getLogger(__name__)


_STUDY_HELP = "A study file, a shipped study's name, or a study's folder."
Out = Annotated[Path, Option(help="The study's folder, also s3:// or gs://. A study that is there goes on.")]
Overrides = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a key of the study.")]
Address = Annotated[str | None, Option(help="Join a running Ray cluster: auto or HOST:PORT. Default: $RAY_ADDRESS.")]
DryRun = Annotated[bool, Option("--dry-run", help="Check everything, and print the plan and its cost.")]
Reuse = Annotated[list[Path] | None, Option(metavar="DIR", help="Take finished trainings from this study too.")]
Budget = Annotated[str | None, Option(metavar="TIME", help="End with a verdict within so long: 8h, 90m or HH:MM:SS.")]
Gpus = Annotated[int | None, Option(min=1, help="With --dry-run: the cost on so many GPUs that are not here.")]
Card = Annotated[str | None, Option("--gpu", metavar="CARD", help="With --gpus: which, as A10G. Default: H200.")]
GpuSpeed = Annotated[
    float | None, Option(min=0.001, metavar="IMAGES_PER_S", help="With --gpus: how fast one trains, if you know.")
]
AcceptCode = Annotated[bool, Option("--accept-code", help="Resume although your own method, loss or head changed.")]
Notify = Annotated[
    str | None, Option(metavar="COMMAND", help="Run this when the study ends, with its status on standard input.")
]


def search(
    study: Annotated[str, Argument(help=_STUDY_HELP)],
    out: Out,
    overrides: Overrides = None,
    address: Address = None,
    dry_run: DryRun = False,
    accept_code: AcceptCode = False,
    reuse: Reuse = None,
    as_json: Json = False,
    budget: Budget = None,
    gpus: Gpus = None,
    card: Card = None,
    gpu_speed: GpuSpeed = None,
    notify: Notify = None,
) -> None:
    """Run, resume or extend a search."""
    from search.launch.requested_study import requested_study

    loaded = requested_study(study, out, _with_budget(overrides, budget))
    _require_command(loaded, study, "search")
    if gpus or card or gpu_speed:
        return _price(loaded, gpus, card, gpu_speed, dry_run=dry_run, as_json=as_json)
    _run(loaded, out, address, reuse or [], notify, dry_run=dry_run, accept_code=accept_code, as_json=as_json)


def ablate(
    out: Out,
    study: Annotated[
        str | None, Argument(help=f"{_STUDY_HELP} Without one, explain the best settings of --from.")
    ] = None,
    from_folder: Annotated[
        Path | None, Option("--from", help="Take the data, fixed settings and trainings of this search.")
    ] = None,
    overrides: Overrides = None,
    address: Address = None,
    dry_run: DryRun = False,
    accept_code: AcceptCode = False,
    reuse: Reuse = None,
    as_json: Json = False,
    trial: Annotated[int | None, Option(help="With --from alone: explain this trial's settings.")] = None,
    axes: Annotated[
        bool, Option("--axes", help="With --from alone: vary each searched axis alone, and rank the axes.")
    ] = False,
    budget: Budget = None,
    gpus: Gpus = None,
    card: Card = None,
    gpu_speed: GpuSpeed = None,
    notify: Notify = None,
) -> None:
    """Run every arm of an ablation with every seed, and compare them on the test images."""
    from search.launch.requested_study import is_from_earlier_release, requested_study
    from search.record import Record, read_manifest
    from search.study import override
    from search.winner_ablation import axes_study, explaining_study

    overrides = _with_budget(overrides, budget)
    if study and (axes or trial is not None):
        option = "--axes" if axes else "--trial"
        raise InputError(f"{option} builds its own arms, but {study} has arms too. Leave out {option} or {study}.")
    if study and from_folder:
        loaded = requested_study(study, out, overrides, read_manifest(from_folder).study).taken_from(from_folder)
    elif study:
        loaded = requested_study(study, out, overrides)
    elif from_folder and is_from_earlier_release(out):
        loaded = requested_study(str(out), out, overrides)
    elif from_folder:
        built = (axes_study if axes else explaining_study)(Record.open(from_folder), trial)
        loaded = override(built, overrides, str(from_folder))
    else:
        raise InputError("Name an ablation (`cdcls spaces` lists them), or a search to explain with --from.")
    _require_command(loaded, study or str(from_folder), "ablate")
    if gpus or card or gpu_speed:
        return _price(loaded, gpus, card, gpu_speed, dry_run=dry_run, as_json=as_json)
    reusable = [*(reuse or []), *([from_folder] if from_folder else [])]
    _run(loaded, out, address, reusable, notify, dry_run=dry_run, accept_code=accept_code, as_json=as_json)


def train(
    study: Annotated[str, Argument(help=_STUDY_HELP)],
    out: Out,
    trial: Annotated[int | None, Option(help="With a study's folder: train this trial of it again, or on.")] = None,
    test: Annotated[bool, Option("--test", help="Score it on the test images too.")] = False,
    overrides: Overrides = None,
    dry_run: DryRun = False,
    accept_code: AcceptCode = False,
    reuse: Reuse = None,
    as_json: Json = False,
    notify: Notify = None,
) -> None:
    """Run one trial with the study's fixed settings, in this process and without Ray."""
    from search.kinds import kind_in_file
    from search.launch.requested_study import requested_study
    from search.record import Record
    from search.study import override

    if trial is None:
        loaded = requested_study(study, out, overrides or ())
    else:
        from search.exporting import study_of_trial

        record = Record.open(Path(study))
        loaded = override(study_of_trial(record, record.trial(trial)), overrides or (), study)
    reusable = [*(reuse or []), *([] if trial is None else [Path(study)])]
    if kind_in_file(loaded).command != "train":
        loaded = loaded.updated(kind="train")
    if test:
        loaded = loaded.updated(test=True)
    _run(loaded, out, None, reusable, notify, dry_run=dry_run, accept_code=accept_code, as_json=as_json)


def drop(
    folder: Annotated[Path, Argument(metavar="DIR", help="A study's folder.")],
    trial: Annotated[int, Option(help="Its number, as `cdcls status` shows it.")],
) -> None:
    """Give up an unfinished trial, such as one that hangs. The study may be running."""
    from search.schedule.watchdog import drop_trial

    if drop_trial(folder, trial):
        log.info("Dropped trial %d. Run the study's command again to go on without it.", trial)
    else:
        log.info("The running study has been asked to drop trial %d.", trial)


def spaces(
    name: Annotated[str | None, Argument(help="Print this study, to start your own from.")] = None,
    as_json: Json = False,
) -> None:
    """List the shipped studies, or print one."""
    from search.kinds import kind_in_file
    from search.study import load_study, shipped_studies
    from search.study.yaml_reader import read_yaml

    shipped = shipped_studies()
    if name is not None and name not in shipped:
        raise InputError(f"No shipped study is called {name!r}. {suggest(name, shipped)}")
    if as_json:
        print_json({key: read_yaml(path) for key, path in shipped.items() if name in (None, key)})
    elif name:
        print(shipped[name].read_text("utf-8"), end="")
    else:
        studies = {key: load_study(str(path)) for key, path in shipped.items()}
        rows = [[key, kind_in_file(study).command, study.description] for key, study in studies.items()]
        print(text_table(["name", "command", ""], sorted(rows, key=lambda row: row[1] != "search")))


def _require_command(study: "Study", name: str, command: str) -> None:
    from search.kinds import kind_in_file

    kind = kind_in_file(study)
    if kind.command != command:
        raise InputError(f"{name} is a study of the kind {kind.name}. Run it with `cdcls {kind.command}`.")


def _with_budget(overrides: list[str] | None, budget: str | None) -> list[str]:
    return [*(overrides or []), *([f"search.budget={budget}"] if budget else [])]


def _price(
    study: "Study", gpus: int | None, card: str | None, speed: float | None, *, dry_run: bool, as_json: bool
) -> None:
    if not dry_run or not gpus:
        raise InputError(
            "--gpus, --gpu and --gpu-speed only estimate a study's time. Give --dry-run --gpus N, or leave them out. "
            "The GPUs that a trial uses are set by resources.gpus."
        )
    from search.kinds import kind_in_file
    from search.launch.cost import price

    plan = price(study, kind_in_file(study), gpus, speed, card)
    return print_json(plan) if as_json else print(plan_text(plan))


def _run(
    study: "Study",
    out: Path,
    address: str | None,
    reuse: list[Path],
    notify: str | None,
    *,
    dry_run: bool,
    accept_code: bool,
    as_json: bool,
) -> None:
    from search.cli.results import status
    from search.runner.stopping import Stop

    # Libraries swallow an exception that is raised while they are imported, so a signal is only noted here.
    with (stop := Stop(study.search.time)).on_signals(at_once=False):
        from search.launch import driver
    if stop.signalled:
        raise Exit(INTERRUPTED)

    if dry_run:
        plan = driver.dry_run(study, out, address=address, accept_code=accept_code)
        return print_json(plan) if as_json else print(plan_text(plan))
    if notify:
        study = study.updated(notify=notify)
    if study.description:
        log.info("%s", study.description)
    try:
        driver.drive(study, out, address=address, accept_code=accept_code, reuse=reuse, stop=stop)
    except KeyboardInterrupt:
        log.info("Interrupted. The same command goes on from the last checkpoints.")
        raise Exit(INTERRUPTED) from None
    except StudyFailed as error:
        if as_json:
            status(out, as_json=True)
        fail(f"{error}\nFix the cause and run the same command again, or choose a new --out.", FAILED)
    status(out, as_json=as_json)


# The text of `--dry-run`.


def plan_text(plan: dict[str, Any]) -> str:
    study, speed, disk = plan["study"], plan["speed"], plan["disk"]
    trial, evaluation = study["trial"], study["evaluation"]
    named = [("source", "training", plan["source"])] if plan["source"] else []
    named += [(name, study["targets"][name]["role"], info) for name, info in plan["targets"].items()]
    data = [
        [
            name,
            role,
            len(info["classes"]),
            info["images"],
            *(info["parts"].get(part, "") for part in ("select", "test")),
            info["layout"],
        ]
        for name, role, info in named
    ]
    lines = [
        text_table(["dataset", "role", "classes", "images", "select", "test", "layout"], data),
        "",
        f"Backbone:   {trial['backbone']['weights'] or trial['backbone']['name']} "
        f"at {trial['backbone']['image_size']} px, "
        f"{trial['train']['epochs']} epochs, {trial['train']['precision']}",
        f"Evaluation: {evaluation['way']}-way, shots {evaluation['shots']}, {evaluation['queries']} queries, "
        f"{evaluation['episodes']:,} episodes",
    ]
    lines += plan["design"]
    stages = plan["stages"] | {"total": plan["least"]}
    if plan["most"] != plan["least"]:
        stages["at most, with max_seeds"] = plan["most"]
    costs = [
        [name, stage["trainings"], f"{stage['image_passes']:,}", duration_text(stage["seconds"])]
        for name, stage in stages.items()
    ]
    lines.append(f"Resources:  {plan['share']} a trial, {plan['at_a_time']} at a time")
    if plan["nodes"]:
        lines += ["", *_nodes_lines(plan["nodes"])]
    lines += ["", text_table(["stage", "trainings", "image passes", "time"], costs), "", _speed_line(speed, study)]
    lines.append("The totals include about a minute for starting and ending.")
    if budget := study["search"]["budget"]:
        lines.append(f"The budget ends the study within {duration_text(budget)}, with fewer trials if need be.")
    if hours := plan.get("gpu_hours"):
        most = f", and at most {hours['most']:,.1f}" if hours["most"] > hours["least"] else ""
        lines.append(f"GPU-hours to rent, the idle ones included: {hours['least']:,.1f}{most}.")
    lines.append(
        f"Disk: up to {disk['study'] / 1e9:.2f} GB in the study's folder, "
        f"and {disk['cache'] / 1e9:.2f} GB of pixel cache on each node."
    )
    if plan["ended"]:
        lines.append(
            f"These are the whole study's costs. The {plan['ended']} trials that have ended will not run again."
        )
    return printable("\n".join(lines))


def _speed_line(speed: dict[str, Any], study: dict[str, Any]) -> str:
    rates = f"{speed['trained']:,.0f} images/s trained, {speed['embedded']:,.0f} embedded"
    if speed.get("assumed"):
        return (
            f"Times assume {speed['device']}: {rates}. Nothing was timed here, and the episodes are not counted. "
            "A method that is not replayable as a CUDA graph may train at half that rate: see --gpu-speed."
        )
    tuning = f", {speed['tuning']:.1f} s to tune a training" if study["tune"] else ""
    machine = f"the {speed['device']} of {speed['node']}" if speed["node"] else f"this machine's {speed['device']}"
    return f"Times come from a few steps on {machine}: {rates}, {speed['checkpoint']:.1f} s a checkpoint{tuning}."


def _nodes_lines(nodes: list[dict[str, Any]]) -> list[str]:
    words = {True: "fit", False: "unfit", None: "not checked"}
    rows = [
        [node["name"], f"{node['cpus']:g}", f"{node['gpus']:g}", node["device"], node["precision"], words[node["fit"]]]
        for node in nodes
    ]
    lines = [text_table(["node", "CPUs", "GPUs", "device", "precision", ""], rows)]
    if problems := [f"Node {node['name']}: {node['problem']}" for node in nodes if node["problem"]]:
        lines += [*problems, "The study will be refused until each such node is fixed or removed."]
    return lines
