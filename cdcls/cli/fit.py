"""`cdcls fit`: a classifier on a frozen backbone's features, chosen by cross-validation and exported."""

import json
import logging
import os
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from cdcls.cli import options as o
from cdcls.cli.console import print_json, printable, text_table
from cdcls.cli.evaluate import confusion_text
from cdcls.errors import InputError
from cdcls.settings import Precision
from cdcls.storage import atomic_write, require_empty_folder

log = logging.getLogger(__name__)

_MOST_IN_A_MATRIX = 40  # classes


@o.reads_data
def fit(
    context: Context,
    data: Annotated[str, Argument(help="Labelled images: a folder per class, or a label file.")],
    out: Annotated[Path, Option(help="A new folder for the classifier.")],
    model: Annotated[str, Option(help="An export, a checkpoint file, or a backbone's name.")] = "facebook/dinov2-small",
    image_size: o.ImageSize = None,
    crop: o.Crop = None,
    views: o.Views = None,
    blocks: Annotated[str | None, Option(help="Read these, as in last4 or 6,12. Default: choose.")] = None,
    parts: Annotated[str | None, Option(help="Read these of each block, as in cls,mean. Default: choose.")] = None,
    seed: Annotated[int, Option(min=0, help="Random seed of the folds.")] = 0,
    backbone: o.BackboneName = None,
    precision: Annotated[Precision, Option(help="The precision in which images are embedded.")] = "fp32",
    device: o.Device = None,
    skip_small_classes: o.SkipSmall = False,
    ignore_near_copies: Annotated[
        bool, Option("--ignore-near-copies", help="Let images that pass for near copies fall into different folds.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Replace the classifier in --out, once the new is whole.")] = False,
    as_json: o.Json = False,
) -> None:
    """Make a classifier from your images, and estimate its accuracy on new ones."""
    _check_out(out, force)
    dataset = o.read_dataset(context, data)

    from cdcls import hardware
    from cdcls.fitting import fit_classifier, named
    from cdcls.model import write_export

    hardware.keep_freed_memory()
    export, encoder = o.load_encoder(context, model)
    fixed = o.given(context, ("blocks", "parts"))
    classifier, result = fit_classifier(named(export, model), encoder, dataset, fixed, seed, not ignore_near_copies)
    with atomic_write(out.resolve(), replace_folder=force) as draft:
        write_export(classifier, draft)
    if as_json:
        for caution in result["cautions"]:
            log.warning("%s", caution)
        print_json({"path": str(out)} | result)
    else:
        print(printable(_text(result, out)))


def _check_out(out: Path, force: bool) -> None:
    """Fail now, and not after the work, if the classifier cannot be written to `out`."""
    if not _holds_classifier(out):
        require_empty_folder(out)
    elif not force:
        raise InputError(f"{out} holds a classifier already. Replace it with --force, or choose another --out.")
    nearest = next(folder for folder in out.resolve().parents if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"{out} cannot be written: {nearest} is not a writable folder. Choose another --out.")


def _holds_classifier(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / "cdcls.json").read_bytes())["classes"])
    except (OSError, ValueError, KeyError):
        return False


def _text(result: dict[str, Any], out: Path) -> str:
    """What `cdcls fit` prints. The answer comes last, so that it stays in view."""
    blocks = [confusion_text(result) if result["classes"] <= _MOST_IN_A_MATRIX else _weakest_classes(result)]
    if rows := [[row["least_score"], f"{row['kept']:.0f}%", f"{row['accuracy']:.1f}%"] for row in result["confidence"]]:
        blocks.append(text_table(["score at least", "share of images", "accuracy on those"], rows))
    if rows := [[row["label"], row["predicted"], f"{row['score']:.2f}", row["path"]] for row in result["mislabelled"]]:
        table = text_table(["label", "looks like", "score", "image"], rows[:10])
        blocks.append(f"Most likely to be mislabelled:\n{table}")
    blocks += [f"Caution: {caution}" for caution in result["cautions"]]
    settings = result["settings"]
    read = {name: settings[f"features.{name}"] for name in ("blocks", "parts")}
    shown = {name: ",".join(map(str, value)) if isinstance(value, list) else value for name, value in read.items()}
    blocks.append(
        f"From {result['images']:,} images of {result['classes']} classes, chose the head {settings['adapt.method']} "
        f"with penalty {settings['adapt.penalty']:g}, and the features --blocks {shown['blocks']} --parts "
        f"{shown['parts']}.\nBalanced accuracy on new images of the same kind: {result['balanced_accuracy']:.1f}% "
        f"(95% interval {result['low']:.1f} to {result['high']:.1f}). Plain accuracy: {result['accuracy']:.1f}%.\nUse "
        f"it with: cdcls predict {shlex.quote(str(out))} IMAGE_OR_FOLDER"
    )
    return "\n\n".join(blocks)


def _weakest_classes(result: dict[str, Any]) -> str:
    weakest = sorted(result["recall"].items(), key=lambda item: item[1])[:10]
    table = text_table(["class", "recall"], [[name, f"{recall:.1f}"] for name, recall in weakest])
    return f"The classes with the lowest recall (--json has all, and the confusion matrix):\n{table}"
