"""The text of `--dry-run`."""

from typing import Any

from cdcls.cli.console import printable, text_table
from search.wording.labels import duration_text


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
    if disk:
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
