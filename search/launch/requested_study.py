"""Loading the study that a command names, with its `--set` overrides."""

from collections.abc import Iterable
from pathlib import Path

from search.record import is_study, read_manifest
from search.record.migrate import FORMAT
from search.study import Study, load_study, override, shipped_studies
from search.study.layers import Layer


def requested_study(name: str | Layer, out: Path, overrides: Iterable[str] = (), basis: Study | None = None) -> Study:
    """The study to run.

    `name` is a file, a shipped study, a study's folder, or a mapping. `basis` lends its data and fixed settings.
    """
    if (
        isinstance(name, str)
        and name in shipped_studies()
        and not Path(name).is_file()
        and is_from_earlier_release(out)
    ):
        name = str(out)
    if isinstance(name, str) and is_study(Path(name)):
        study = read_manifest(Path(name)).study
        if study.chosen_by and Path(name).resolve() != out.resolve():
            study = study.taken_from(Path(name))  # it has the list of images, also if its own origin is gone
        return override(study, overrides, name)
    return load_study(name, overrides, basis)


def is_from_earlier_release(out: Path) -> bool:
    """Such a study resumes from its own stored text, because what cdcls ships or builds may have changed."""
    return is_study(out) and read_manifest(out).first_format < FORMAT
