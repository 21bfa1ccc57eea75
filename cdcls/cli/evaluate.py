"""`cdcls evaluate`: a model's accuracy on datasets, in few-shot episodes or as a fixed classifier."""

from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal

from typer import Context, Option

from cdcls.cli import options as o
from cdcls.cli.console import print_json, printable, text_table
from cdcls.errors import InputError

_NO_EPISODES = (
    "uses no episodes. Give only one --data, and leave out --way, --shot, --queries, --balance, --episodes and "
    "--[no-]disjoint-groups."
)


@o.reads_data
def evaluate(
    context: Context,
    model: o.Model,
    data: Annotated[list[str], Option(help="A labelled dataset. Repeat it for several.")],
    support: Annotated[str | None, Option(help="Fit on these images and test on --data, without episodes.")] = None,
    part: Annotated[
        Literal["select", "test", "all"] | None,
        Option(help="Which images of an export's own target. Default: test there, and all elsewhere."),
    ] = None,
    way: o.Way = None,
    shot: o.Shot = None,
    queries: o.Queries = None,
    balance: o.Balance = None,
    episodes: o.Episodes = None,
    seed: o.EpisodeSeed = None,
    disjoint_groups: o.DisjointGroups = None,
    method: o.MethodChoice = None,
    normalize: o.Normalize = None,
    penalty: o.Penalty = None,
    standardize: o.Standardize = None,
    cls: o.Cls = None,
    steps: o.Steps = None,
    lr: o.Lr = None,
    cls_lr: o.ClsLr = None,
    blocks: o.Blocks = None,
    parts: o.Parts = None,
    views: o.Views = None,
    crop: o.Crop = None,
    backbone: o.BackboneName = None,
    image_size: o.ImageSize = None,
    precision: o.PrecisionChoice = None,
    device: o.Device = None,
    skip_small_classes: o.SkipSmall = False,
    as_json: o.Json = False,
) -> None:
    """Measure a model's few-shot accuracy, or a classifier's accuracy."""
    changes = o.episode_changes(context)
    needs_episodes = len(data) > 1 or changes.keys() - {"seed"}
    if support and needs_episodes:
        raise InputError(f"--support {_NO_EPISODES}")
    datasets = dict(zip(short_names(data), (o.read_dataset(context, path) for path in data), strict=True))

    from cdcls.fewshot import evaluate_model, labelling

    export, encoder = o.load_encoder(context, model)
    datasets = {name: o.for_model(dataset, encoder) for name, dataset in datasets.items()}
    if export.classes and needs_episodes:
        raise InputError(f"{model} is a classifier, and {_NO_EPISODES}")
    evaluation = export.evaluation.replace(changes)
    chosen = {name: evaluate_model.choose_rows(dataset, export.splits, part) for name, dataset in datasets.items()}
    name, (rows, used) = next(iter(chosen.items()))
    if support:
        examples = o.read_dataset(context, support)
        fitted = labelling.fit_support(encoder, examples, method)
        seen = set(examples.digests), labelling.group_digests(examples, range(len(examples)))
        result = labelling.evaluate_labels(fitted, examples.classes, datasets[name], rows, *seen)
        result |= {"ci95": None, "method": fitted.adapt_.method, "support_images": len(examples)}
    elif export.classes:
        groups = {group for split in export.splits.values() for group in split.get("groups", ())}
        seen = evaluate_model.used_digests(export.splits), groups
        classifier = o.as_classifier(context, encoder)
        result = labelling.evaluate_labels(classifier, export.classes, datasets[name], rows, *seen)
    else:
        pools = {
            name: (evaluate_model.episode_pool(datasets[name], rows, evaluation), used)
            for name, (rows, used) in chosen.items()
        }
        result = evaluate_model.evaluate_episodes(encoder, pools, evaluation)
    result = {"method": encoder.adapt.method, "part": used} | result
    result |= {"precision": encoder.precision, "image_size": encoder.image_size}
    result["features"] = encoder.module.features.dotted()
    result["cautions"] = [
        caution
        for name in chosen
        for caution in evaluate_model.used_row_cautions(datasets[name], export.splits, *chosen[name])
    ]
    if as_json:
        print_json(result)
    else:
        print(printable(_fixed_text(result) if "confusion" in result else _episodes_text(result)))


def short_names(paths: list[str]) -> list[str]:
    """The last component of each path, unless two would be the same."""
    names = [Path(path).name or path for path in paths]
    if len(set(names)) == len(names):
        return names
    return [path if paths.count(path) == 1 else f"{path} ({number})" for number, path in enumerate(paths, start=1)]


def _episodes_text(result: dict[str, Any]) -> str:
    by_shot: dict[int, list[dict[str, Any]]] = {}
    for cell in result["results"]:
        by_shot.setdefault(cell["shot"], []).append(cell)
    columns = next(iter(by_shot.values()))
    header, rows = [f"{result['way']}-way", *(cell["data"] for cell in columns)], []
    if len(columns) > 1:
        header.append("Average")
    for shot, cells in by_shot.items():
        rows.append([f"{shot}-shot", *(f"{cell['accuracy']:.2f} ± {cell['ci95']:.2f}" for cell in cells)])
        if len(cells) > 1:
            rows[-1].append(f"{fmean(cell['accuracy'] for cell in cells):.2f}")
    lines = [text_table(header, rows), ""]
    lines += [f"{c['data']}: {c['images']:,} images of {c['classes']} classes (--part {c['part']})." for c in columns]
    lines.append(
        f"Mean accuracy {result['accuracy']:.2f}%: {result['method']}, {result['episodes']:,} episodes, "
        f"{result['queries']} queries ({result['balance']}), {result['image_size']} px, {result['precision']}.\n"
        "± is the 95% interval over episodes. Other images of the same kind can move a score by much more."
    )
    if "uneven" in result:
        lines.append(
            "This head scores higher when every class has equally many queries. With uneven numbers (--balance "
            f"dirichlet), its accuracy is {result['uneven']['accuracy']:.2f}%."
        )
    return "\n".join(lines)


def _fixed_text(result: dict[str, Any]) -> str:
    support = f"{result['support_images']:,} support images, " if "support_images" in result else ""
    return (
        f"Accuracy {result['accuracy']:.2f}%, balanced accuracy {result['balanced_accuracy']:.2f}% (95% interval "
        f"{result['low']:.1f} to {result['high']:.1f}): {result['method']}, {support}{result['images']:,} test images "
        f"(--part {result['part']}).\n\n{confusion_text(result)}"
    )


def confusion_text(result: dict[str, Any]) -> str:
    rows = [
        [f"({number}) {label}", f"{result['recall'][label]:.1f}" if label in result["recall"] else "", *counts]
        for number, (label, counts) in enumerate(zip(result["labels"], result["confusion"], strict=True), start=1)
    ]
    header = ["true \\ predicted", "recall", *(f"({number + 1})" for number in range(len(rows)))]
    return text_table(header, rows)
