"""Options that several commands share."""

import functools
import inspect
import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Context, Option

from cdcls.errors import InputError, first_few
from cdcls.plugins import use_imports
from cdcls.settings import HEADS, Precision

if TYPE_CHECKING:
    import numpy as np

    from cdcls.data import Dataset, DataSpec
    from cdcls.model import Classifier, Encoder, Export

log = logging.getLogger(__name__)

Json = Annotated[bool, Option("--json", help="Print one JSON object.")]

Model = Annotated[str, Argument(help="A classifier, an export, a checkpoint file, or a backbone's name.")]
BackboneName = Annotated[str | None, Option(help="The architecture of a checkpoint file, if its shapes do not tell.")]
ImageSize = Annotated[int | None, Option(min=1, max=2048, help="Input size in pixels. Default: the export's, or 224.")]
PrecisionChoice = Annotated[Precision | None, Option(help="Default: the export's if this device has it, or auto.")]
Device = Annotated[str | None, Option(help="cuda, cuda:N, mps or cpu. Default: the fastest.")]

Way = Annotated[int | None, Option(help="Classes per episode. Default: the export's, or 5.")]
Shot = Annotated[list[str] | None, Option(help="Repeat it for several. Default: the export's, or 1 and 5.")]
Queries = Annotated[int | None, Option(help="Per class. Default: the export's, or 15.")]
Balance = Annotated[Literal["balanced", "dirichlet"] | None, Option(help="dirichlet: uneven queries.")]
Episodes = Annotated[int | None, Option(help="Default: the export's, or 2000 (100 if a token is trained).")]
EpisodeSeed = Annotated[int | None, Option(min=0, help="The episodes' seed. Default: the export's, or 0.")]
DisjointGroups = Annotated[bool | None, Option(help="Keep a group out of both support and queries.")]

MethodChoice = Annotated[
    str | None, Option(help=f"{', '.join(HEADS)} or module:Class. Default: the export's, or prototypes.")
]
Normalize = Annotated[Literal["none", "center"] | None, Option(help="adapt.normalize")]
Penalty = Annotated[float | None, Option(help="The L2 penalty of ridge and logistic.")]
Standardize = Annotated[bool | None, Option(help="For ridge and logistic: scale each feature by its spread.")]
Cls = Annotated[Literal["train", "fix", "decouple"] | None, Option(help="What finetuning does to the CLS token.")]
Steps = Annotated[int | None, Option(help="Finetuning steps.")]
Lr = Annotated[float | None, Option(help="The classifier's learning rate.")]
ClsLr = Annotated[float | None, Option(help="The token's learning rate.")]

Blocks = Annotated[str | None, Option(help="To read: last, last4, spread, all, or as in 6,12. Default: the export's.")]
Parts = Annotated[str | None, Option(help="To read of each block, as in cls,mean,std. Default: the export's, or cls.")]
Views = Annotated[Literal["one", "flip", "dihedral"] | None, Option(help="To average over. Each costs a pass.")]
Crop = Annotated[Literal["center", "whole"] | None, Option(help="whole keeps an image's edges.")]
Unlabelled = Annotated[str | None, Option(help="A folder of unlabelled images, as a new pool for the neighbours.")]
NeighbourCount = Annotated[
    int | None,
    Option(min=0, help="Mix features with so many nearest unlabelled images'. Default: the export's, or 10."),
]

Split = Annotated[str | None, Option(help="Which split to read: train, val, test, …, or all of a table.")]
Layout = Annotated[Literal["auto", "folders"], Option(help="folders: take each subfolder for a class.")]
Images = Annotated[str | None, Option(help="The folder of a label file's images.")]
PathColumn = Annotated[str | None, Option(help="A table's column of image paths.")]
LabelColumn = Annotated[str | None, Option(help="A table's column of labels.")]
GroupColumn = Annotated[str | None, Option(help="A table's column of groups, or none.")]
Sheet = Annotated[str | None, Option(help="A workbook's sheet.")]
Encoding = Annotated[str | None, Option(help="A table's encoding. Default: detect it.")]
SkipUnreadable = Annotated[bool, Option("--skip-unreadable", help="Leave out missing and damaged images.")]
SkipSmall = Annotated[bool, Option("--skip-small-classes", help="Leave out classes that are too small.")]


def _data_options(
    split: Split = None,
    layout: Layout = "auto",
    include: Annotated[list[str] | None, Option(help="Read only such images, as '*.jpg'. Repeatable.")] = None,
    exclude: Annotated[list[str] | None, Option(help="Leave out such files and folders. Repeatable.")] = None,
    max_per_class: Annotated[int | None, Option(help="Read at most so many images of each class.")] = None,
    class_depth: Annotated[int | None, Option(help="The classes are the folders so many levels down.")] = None,
    label_pattern: Annotated[str | None, Option(help="Takes the label from a file's name, as '^([a-z]+)'.")] = None,
    group_pattern: Annotated[str | None, Option(help="Takes the group. With a slash, both see the path.")] = None,
    keep_masks: Annotated[bool, Option("--keep-masks", help="Read also what looks like masks.")] = False,
    grey_range: Annotated[tuple[float, float] | None, Option(help="Black and white in 16-bit or float pixels.")] = None,
    images: Images = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    group_column: GroupColumn = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    skip_unreadable: SkipUnreadable = False,
) -> None: ...


def reads_data(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options that `data_spec` reads. It declares only those that it uses itself."""
    own = inspect.signature(command).parameters

    @functools.wraps(command)
    def run(**options: Any) -> None:
        command(**{name: options[name] for name in own})

    added = [option for name, option in inspect.signature(_data_options).parameters.items() if name not in own]
    run.__signature__ = inspect.Signature([*own.values(), *added])  # type: ignore[attr-defined]
    return run


def given(context: Context, names: Any) -> dict[str, Any]:
    """Those of a command's options that have one of these names, and a value."""
    return {name: value for name, value in context.params.items() if name in names and value is not None}


def episode_changes(context: Context) -> dict[str, Any]:
    """What a command's options change of `evaluation.*`."""
    changes = given(context, ("way", "queries", "balance", "episodes", "seed", "disjoint_groups"))
    if shots := context.params["shot"]:
        changes["shots"] = [value for values in shots for value in values.split(",")]
    if "episodes" in changes:
        changes["finetune_episodes"] = changes["episodes"]
    return changes


def data_spec(context: Context, path: str) -> "DataSpec":
    from cdcls.data import DataSpec

    return DataSpec.parse(given(context, DataSpec.model_fields) | {"path": path})


def read_dataset(context: Context, path: str, *, as_source: bool = False) -> "Dataset":
    from cdcls.data import open_dataset

    dataset = open_dataset(data_spec(context, path), as_source=as_source)
    for note in dataset.remarks():
        log.warning("%s: %s", path, note)
    return dataset


def read_unlabelled(context: Context, like: "Dataset", tested: "list[tuple[Dataset, np.ndarray]]") -> "Dataset | None":
    """The pool that --unlabelled names, without the groups of the images that are scored."""
    from cdcls.data import open_dataset
    from cdcls.data.gate import unlabelled_pool
    from cdcls.data.spec import UnlabelledSpec

    if not (path := context.params["unlabelled"]):
        return None
    return unlabelled_pool(open_dataset(UnlabelledSpec.like(like.spec, path)), like, tested)


def for_model(target: "Dataset", encoder: "Encoder") -> "Dataset":
    """A target as this model reads it, with what to know about its score."""
    from cdcls.data.public_sets import seen_in_pretraining

    for note in target.enlargement(encoder.image_size) + seen_in_pretraining(target.classes):
        log.warning("%s: %s", target.spec.path, note)
    return target.for_model(encoder.scale)


def as_classifier(context: Context, encoder: "Encoder") -> "Classifier":
    """The model as a classifier, for a command without --support. Raises if it is none."""
    from cdcls.model import Classifier
    from cdcls.settings import AdaptSettings

    model = context.params["model"]
    if not isinstance(encoder, Classifier):
        raise InputError(
            f"{model} has no classes. Give examples with --support, or make a classifier with `cdcls fit`."
        )
    if unused := [
        f"--{name.replace('_', '-')}"
        for name in given(context, [*AdaptSettings.model_fields, "grey_range", "unlabelled"])
    ]:
        raise InputError(f"{model} is fitted already. Leave out {first_few(unused)}, or give examples with --support.")
    return encoder


def load_encoder(context: Context, model: str) -> tuple["Export", "Encoder"]:
    from cdcls.model import load_model

    options = context.params
    use_imports([os.getcwd()])  # for a head of the user's own
    export = load_model(model, architecture=options.get("backbone"), seed=options.get("seed") or 0)
    return export, encoder_of(context, export)


def encoder_of(context: Context, export: "Export") -> "Encoder":
    from cdcls import hardware
    from cdcls.model import Encoder
    from cdcls.settings import AdaptSettings, FeatureSettings

    options = context.params
    precision = options.get("precision") or export.settings.train.precision
    if not options.get("precision") and not hardware.has_bf16(hardware.pick_device(options.get("device"))):
        precision = "fp32"
    encoder = Encoder.of(export, options.get("image_size"), options.get("device"), precision)
    encoder.adapt = encoder.adapt.replace(given(context, AdaptSettings.model_fields))
    return encoder.reading(encoder.module.features.replace(given(context, FeatureSettings.model_fields)))
