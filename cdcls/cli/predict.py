"""`cdcls predict`: labelling new images with a fitted classifier, or from a few labelled examples."""

import logging
import os
from typing import Annotated, Any

from typer import Argument, Context, Option

from cdcls.cli import options as o
from cdcls.cli.console import print_json, printable
from cdcls.errors import InputError, counted, first_few
from cdcls.markup import csv_table

log = logging.getLogger(__name__)


@o.reads_data
def predict(
    context: Context,
    model: o.Model,
    inputs: Annotated[list[str], Argument(metavar="IMAGE_OR_FOLDER...", help="The images to label.")],
    support: Annotated[str | None, Option(help="Labelled examples. A classifier needs none.")] = None,
    unknown: Annotated[
        str | None, Option(metavar="LABEL", help="The label for images that are unlike all training images.")
    ] = None,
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
    skip_unreadable: o.SkipUnreadable = False,
    as_json: o.Json = False,
) -> None:
    """Label images with a classifier, or from a few examples of each class. Prints CSV: path,label,score."""
    if unknown is not None and support is not None:
        raise InputError("--unknown needs a classifier. Make one with `cdcls fit`, and leave out --support.")
    context.params["group_column"] = "none"
    examples = None if support is None else o.read_dataset(context, support)
    paths = _readable_images(inputs, skip_unreadable)

    from cdcls.fewshot.labelling import fit_support

    export, encoder = o.load_encoder(context, model)
    if examples is None:
        classifier, classes = o.as_classifier(context, encoder), export.classes
        if unknown is not None and classifier.familiarity is None:
            raise InputError(f"{model} is from an earlier cdcls, and cannot tell what is unfamiliar. Fit it again.")
        probabilities, familiar = classifier.classify(paths)
    else:
        classes, familiar = examples.classes, None
        probabilities = fit_support(encoder, examples, method).predict_proba(paths)
    found = [
        {
            "path": path,
            "label": classes[row.argmax()],
            "score": float(row.max()),
            "familiar": None if familiar is None else bool(familiar[number]),
            "probabilities": dict(zip(classes, row.tolist(), strict=True)),
        }
        for number, (path, row) in enumerate(zip(paths, probabilities, strict=True))
    ]
    _mark_unfamiliar(found, unknown)
    if as_json:
        print_json({"labels": classes, "calibrated": examples is None, "predictions": found})
    else:
        rows = [(each["path"], each["label"], f"{each['score']:.4f}") for each in found]
        _print_csv(csv_table(["path", "label", "score"], rows))


def _mark_unfamiliar(found: list[dict[str, Any]], unknown: str | None) -> None:
    """Give the unfamiliar images the label `unknown`. Without one, say how many there are."""
    unfamiliar = [each for each in found if each["familiar"] is False]
    if unknown is not None:
        for each in unfamiliar:
            each["label"] = unknown
    elif unfamiliar:
        log.warning(
            "%s of %s look unlike all training images (%s). Their labels may be wrong even if the score is high. "
            "About 5%% of ordinary images count as unfamiliar too. Mark them with --unknown LABEL.",
            f"{len(unfamiliar):,}",
            counted(len(found), "image"),
            first_few((each["path"] for each in unfamiliar), 3),
        )


def _print_csv(table: str) -> None:
    # A carriage return stays: it is quoted, and spreadsheets have such labels.
    shown = "\r".join(printable(part) for part in table.split("\r"))
    if shown != table:
        log.warning("Control characters in names are printed as ?. With --json the names are exact.")
    print(shown, end="")


def _readable_images(inputs: list[str], skip_unreadable: bool) -> list[str]:
    from cdcls.data.folders import walk_images
    from cdcls.data.scan import scan_files

    paths = [path for given in inputs for path in (walk_images(given) if os.path.isdir(given) else [given])]
    scans = scan_files([os.path.abspath(path) for path in paths], inputs[0])
    problems = [f"{path}: {scan.problem}" for path, scan in zip(paths, scans, strict=True) if scan.problem]
    listed = f"{counted(len(problems), 'image')} cannot be read:\n  " + first_few(problems, 10, "\n  ")
    if problems and not skip_unreadable:
        raise InputError(f"{listed}\nFix them, or leave them out with --skip-unreadable.")
    if problems:
        log.warning("%s", listed)
    if len(problems) == len(paths):
        raise InputError(f"There is no image in {first_few(inputs)}. Give image files, or folders that hold some.")
    return [path for path, scan in zip(paths, scans, strict=True) if not scan.problem]
