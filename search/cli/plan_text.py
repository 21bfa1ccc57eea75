"""The text of `--dry-run`."""

from typing import Any

from cdcls.cli.console import printable, text_table
from cdcls.errors import counted
from search.results.labels import duration_text, value_text


def plan_text(plan: dict[str, Any]) -> str:
    study, speed, disk = plan["study"], plan["speed"], plan["disk"]
    trial, evaluation, search = study["trial"], study["evaluation"], study["search"]
    named = [("source", "training", plan["source"])] if plan["source"] else []
    named += [(name, study["targets"][name]["role"], facts) for name, facts in plan["targets"].items()]
    data = [
        [
            name,
            role,
            len(facts["classes"]),
            facts["images"],
            *(facts["parts"].get(part, "") for part in ("select", "test")),
            facts["layout"],
        ]
        for name, role, facts in named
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
    if study["tune"]:
        lines.append("Tune:       every training, over these")
        lines += [f"  {name}: {_axis_text(choices)}" for name, choices in study["tune"].items()]
    if plan["kind"] == "search":
        stopping = f"stopped early at epochs {plan['rungs']}" if plan["rungs"] else "not stopped early"
        lines += [
            f"Controls:   {', '.join(plan['opening'])}",
            f"Search:     {search['trials']} trials by {search['sampler']}, {stopping}",
            *(
                f"  {name}: {_axis_text(axis)}{_when_text(study['when'].get(name))}"
                for name, axis in study["space"].items()
            ),
            f"Confirm:    {study['confirm']['finalists']} finalists, {_seeds_text(study['confirm'])}",
        ]
    elif plan["kind"] == "ablation":
        lines.append(f"Arms:       {', '.join(plan['opening'])}; {_seeds_text(study)} each")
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
    tuning = f", {speed['tuning']:.1f} s to tune a training" if study["tune"] else ""
    machine = f"the {speed['device']} of {speed['node']}" if speed["node"] else f"this machine's {speed['device']}"
    lines += [
        "",
        text_table(["stage", "trainings", "image passes", "time"], costs),
        "",
        f"Times come from a few steps on {machine}: {speed['trained']:,.0f} images/s "
        f"trained, {speed['embedded']:,.0f} embedded, {speed['checkpoint']:.1f} s a checkpoint{tuning}.",
        "Starting and ending add about a minute.",
        f"Disk: up to {disk['study'] / 1e9:.2f} GB in the study's folder, "
        f"and {disk['cache'] / 1e9:.2f} GB of pixel cache on each node.",
    ]
    if plan["ended"]:
        lines.append(
            f"These are the whole study's costs. The {plan['ended']} trials that have ended will not run again."
        )
    return printable("\n".join(lines))


def _nodes_lines(nodes: list[dict[str, Any]]) -> list[str]:
    words = {True: "fit", False: "unfit", None: "not checked"}
    rows = [
        [node["name"], f"{node['cpus']:g}", f"{node['gpus']:g}", node["device"], node["precision"], words[node["fit"]]]
        for node in nodes
    ]
    lines = [text_table(["node", "CPUs", "GPUs", "device", "precision", ""], rows)]
    if problems := [f"Node {node['name']}: {node['problem']}" for node in nodes if node["problem"]]:
        lines += [*problems, "The study will be refused until each such node is mended or removed."]
    return lines


def _axis_text(axis: Any) -> str:
    if isinstance(axis, list):
        return ", ".join(map(value_text, axis))
    span = f"{value_text(axis['low'])} to {value_text(axis['high'])}"
    if axis["step"]:
        return f"{span}, in steps of {value_text(axis['step'])}"
    return f"{span}, logarithmic" if axis["log"] else span


def _when_text(condition: dict[str, list[Any]] | None) -> str:
    return "".join(
        f"; when {name} is {' or '.join(map(value_text, among))}" for name, among in (condition or {}).items()
    )


def _seeds_text(settings: dict[str, Any]) -> str:
    least, most = settings["seeds"], settings["max_seeds"] or 0
    return f"{least} to {most} seeds" if most > least else counted(least, "seed")
