"""`cdcls predict`"""

import logging
import os
from typing import Annotated

from typer import Argument, Context, Option

from cdcls.cli import options as o
from cdcls.errors import InputError, counted, some
from cdcls.markup import csv_table

log = logging.getLogger(__name__)


@o.reads_data
def predict(
    context: Context,
    model: o.Model,
    inputs: Annotated[list[str], Argument(metavar="IMAGE_OR_FOLDER...", help="The images to label.")],
    support: Annotated[str, Option(help="Labelled examples: a folder per class, or a label file.")],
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
    split: o.Split = None,
    layout: o.Layout = "auto",
    images: o.Images = None,
    path_column: o.PathColumn = None,
    label_column: o.LabelColumn = None,
    sheet: o.Sheet = None,
    encoding: o.Encoding = None,
    skip_unreadable: o.SkipUnreadable = False,
) -> None:
    """Label images from a few examples of each class. Prints CSV: path,label,score."""
    context.params["group_column"] = "none"
    examples = o.read_dataset(context, support)
    paths = _readable_images(inputs, skip_unreadable)

    from cdcls.fewshot.benchmark import fit_support

    _, encoder = o.load_encoder(context, model)
    scores = fit_support(encoder, examples).predict_proba(paths)
    rows = [(path, examples.classes[row.argmax()], f"{row.max():.4f}") for path, row in zip(paths, scores, strict=True)]
    print(csv_table(["path", "label", "score"], rows), end="")


def _readable_images(inputs: list[str], skip_unreadable: bool) -> list[str]:
    from cdcls.data.folders import walk_images
    from cdcls.data.scan import scan_files

    paths = [path for given in inputs for path in (walk_images(given) if os.path.isdir(given) else [given])]
    scans = scan_files([os.path.abspath(path) for path in paths], inputs[0])
    problems = [f"{path}: {scan.problem}" for path, scan in zip(paths, scans, strict=True) if scan.problem]
    listed = f"{counted(len(problems), 'image')} cannot be read:\n  " + some(problems, 10, "\n  ")
    if problems and not skip_unreadable:
        raise InputError(f"{listed}\nMend them, or leave them out with --skip-unreadable.")
    if problems:
        log.warning("%s", listed)
    if len(problems) == len(paths):
        raise InputError(f"There is no image in {some(inputs)}. Give image files, or folders that hold some.")
    return [path for path, scan in zip(paths, scans, strict=True) if not scan.problem]
