"""Choosing among the folders, files or arrays that are a dataset's splits."""

from pathlib import Path

from cdcls.data.name_heuristics import is_split, split_called, split_in, words
from cdcls.data.spec import DataSpec
from cdcls.data.tree import Tree
from cdcls.errors import InputError, first_few


def split_folders(folders: list[Path], spec: DataSpec, tree: Tree) -> list[Path]:
    """The folders that are splits. One that is called `train`, among few or no other splits, may be full of trains."""
    exact = [folder for folder in folders if is_split(folder.name)]
    nested = not all(map(tree.has_own_images, exact))
    if len(exact) == len(folders) > 1 or (nested and 2 * len(exact) >= len(folders)):
        return exact
    named = [folder for folder in folders if split_in(folder.name) and "base" not in words(folder.name)]
    several = len({split_in(folder.name) for folder in named}) > 1 and 2 * len(named) >= len(folders)
    return named if spec.uses_heuristics and (several or exact == folders) else []


def choose_split(
    place: Path, paths: list[Path], spec: DataSpec, default: str = "train"
) -> tuple[list[Path], DataSpec, list[str]]:
    """The paths of the wanted split, the spec with that wish fulfilled, and a note if the choice was ours."""
    by_split: dict[str | None, list[Path]] = {}
    for path in paths:
        by_split.setdefault(split_in(path.name), []).append(path)
    if list(by_split) == [None] or (len(by_split) == 1 and not spec.split):
        return paths, spec, []
    wanted = split_called(spec.split) if spec.split else default
    chosen = by_split.get(wanted) or [path for path in paths if path.name.partition(".")[0] == wanted]
    if not chosen:
        raise InputError(
            f"{place} has no {wanted!r} split. It has {first_few(path.name for path in paths)}. Name one with --split "
            "(in a study, `split:`), or give its path."
        )
    others = first_few(path.name for path in paths if path not in chosen)
    note = f"Reading {chosen[0].name}, not {others}. Name another split with --split or `split:`."
    return chosen, spec.model_copy(update={"split": None}), [] if spec.split else [note]


def only(folder: Path, paths: list[Path]) -> Path:
    if len(paths) > 1:
        raise InputError(
            f"{folder}: {first_few(path.name for path in paths)} could each be the dataset. Give the path of one."
        )
    return paths[0]
