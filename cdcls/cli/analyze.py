"""`cdcls analyze`: the paper's figures of domain similarity, similarity maps and frequencies, for any models."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from cdcls.cli import options as o
from cdcls.cli.evaluate import short_names
from cdcls.errors import InputError, suggest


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
