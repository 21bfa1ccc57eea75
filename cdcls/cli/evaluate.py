"""The commands that measure a model."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Context, Option

from cdcls.cli import options as o
from cdcls.cli.console import print_json, printable, text_table
from cdcls.data.episodes import accuracy_text
from cdcls.errors import InputError, suggest
from cdcls.storage import require_writable

if TYPE_CHECKING:
    from cdcls.data import DataSpec

log = logging.getLogger(__name__)


# `cdcls evaluate`: a model's accuracy on datasets, in few-shot episodes or as a fixed classifier.

PartChoice = Annotated[
    Literal["select", "test", "all"] | None,
    Option(help="test, the default: groups that the model has not met. select: those that it has. all: both."),
]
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
    part: PartChoice = None,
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
    unlabelled: o.Unlabelled = None,
    neighbours: o.NeighbourCount = None,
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

    from cdcls.fewshot import evaluate_model
    from cdcls.fewshot.classifier import evaluate_labels, fit_support

    export, encoder = o.load_encoder(context, model)
    if export.classes and needs_episodes:
        raise InputError(f"{model} is a classifier, and {_NO_EPISODES}")
    examples = o.read_dataset(context, support) if support else None
    if (support or export.classes) and not context.params["split"]:
        context.params["split"] = held_out_split(o.data_spec(context, data[0]))
    datasets = dict(zip(short_names(data), (o.read_dataset(context, path) for path in data), strict=True))
    evaluation = evaluate_model.evaluation_for(export, datasets.values(), changes)
    admitted = {name: evaluate_model.admit(each, export.splits, part, examples) for name, each in datasets.items()}
    for each in admitted.values():
        each.dataset = o.for_model(each.dataset, encoder)
    first = next(iter(admitted.values()))
    pool = o.read_unlabelled(context, first.dataset, [(each.dataset, each.rows) for each in admitted.values()])
    if examples:
        encoder = evaluate_model.encoder_for(encoder, export, examples, pool, neighbours)
        fitted = fit_support(encoder, examples, method)
        result = evaluate_labels(fitted, examples.classes, first)
        result |= {"ci95": None, "method": fitted.adapt_.method, "support_images": len(examples)}
    elif export.classes:
        result = evaluate_labels(o.as_classifier(context, encoder), export.classes, first)
    else:
        pools = {}
        for name, each in admitted.items():
            own = evaluate_model.encoder_for(encoder, export, datasets[name], pool, neighbours)
            pools[name] = own, each.pool(evaluation), each.part
        result = evaluate_model.evaluate_episodes(pools, evaluation)
        encoder = max((own for own, *_ in pools.values()), key=lambda own: own.unlabelled_images)
    result = {"method": encoder.adapt.method, "part": first.part} | result
    result |= {"precision": encoder.precision, "image_size": encoder.image_size}
    result["features"] = encoder.module.features.dotted()
    result["unlabelled"] = encoder.unlabelled_images
    result["left_out"] = sum(each.left_out for each in admitted.values())
    result["cautions"] = sorted({caution for each in admitted.values() for caution in each.cautions})
    for caution in result["cautions"]:
        log.warning("%s", caution)
    if as_json:
        print_json(result)
    else:
        print(printable(_fixed_text(result) if "confusion" in result else _episodes_text(result)))


def held_out_split(spec: "DataSpec") -> str | None:
    """The split of a dataset that a classifier is tested on, if it has one."""
    from cdcls.data.layouts import list_images

    for split in ("test", "val"):
        with suppress(InputError):
            if list_images(spec.replace({"split": split}), as_source=False).entries:
                log.info("%s: reading the split %s. Name another with --split.", spec.path, split)
                return split
    return None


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
    for (shot, cells), average in zip(by_shot.items(), result["averages"], strict=True):
        rows.append([f"{shot}-shot", *map(_accuracy_text, [*cells, average] if len(cells) > 1 else cells)])
    lines = [text_table(header, rows), ""]
    lines += [f"{c['data']}: {c['images']:,} images of {c['classes']} classes (--part {c['part']})." for c in columns]
    lines.append(
        f"Mean accuracy {_accuracy_text(result)}: {result['method']}, {result['episodes']:,} episodes, "
        f"{result['queries']} queries ({result['balance']}), {result['image_size']} px, {result['precision']}.\n"
        "In brackets, the 95% interval for other images of the same kind."
    )
    if result["unlabelled"]:
        lines.append("It uses unlabelled images, which the paper's protocol does not. --neighbours 0 leaves them out.")
    if "uneven" in result:
        lines.append(
            "This head scores higher when every class has equally many queries. With uneven numbers (--balance "
            f"dirichlet), its accuracy is {_accuracy_text(result['uneven'])}."
        )
    return "\n".join(lines)


def _accuracy_text(result: dict[str, Any]) -> str:
    return accuracy_text(result["accuracy"], result["low"], result["high"])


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


# `cdcls analyze`: the paper's figures of domain similarity, similarity maps and frequencies, for any models.


def analyze(
    context: Context,
    models: Annotated[list[str], Argument(metavar="MODEL...", help="Exports, checkpoint files or backbones' names.")],
    source: Annotated[str, Option(help="The source dataset.")],
    out: Annotated[Path, Option(help="The folder for the figures and their CSV files.")],
    data: Annotated[list[str] | None, Option(help="A target dataset. Repeat it for several.")] = None,
    only: Annotated[list[str] | None, Option(help="similarity, maps or frequency. Default: all three.")] = None,
    sample: Annotated[int, Option(min=2, help="Images per dataset.")] = 256,
    seed: Annotated[int, Option(min=0, help="Random seed of the samples and the random token.")] = 0,
    backbone: o.BackboneName = None,
    image_size: o.ImageSize = None,
    precision: o.PrecisionChoice = None,
    device: o.Device = None,
    skip_unreadable: o.SkipUnreadable = False,
) -> None:
    """Draw the paper's analyses for one or more models: domain similarity, similarity maps, frequency sweep."""
    require_writable(out)

    from cdcls.analysis import ANALYSES, Subject, run_analyses

    names = only or [name for name in ANALYSES if data or name != "similarity"]
    for name in set(names) - ANALYSES.keys():
        raise InputError(f"--only {name} is no analysis. {suggest(name, ANALYSES)}")
    if "similarity" in names and not data:
        raise InputError("Domain similarity compares the source with targets. Add one with --data.")
    paths = [source, *(data or [])]
    datasets = {
        name: o.read_dataset(context, path, as_source=path == source)
        for name, path in zip(short_names(paths), paths, strict=True)
    }
    subjects = [
        Subject(name, *o.load_encoder(context, model)) for name, model in zip(short_names(models), models, strict=True)
    ]
    print(*run_analyses(names, subjects, datasets, sample, seed, out), sep="\n")
