"""The formats of a study's folder, and what a study that an earlier release started goes on doing.

`first_format` is the format that a study was started in. Its scores stay comparable only if it keeps that release's
reading of the data, its split and its controls.
"""

from typing import Any

from search.study import Study

FORMAT = 3


def with_original_reader(study: Study, first_format: int) -> Study:
    """The study, with its data read as the release that started it read them."""
    source = study.source and study.source.model_copy(update={"rules": min(study.source.rules, first_format)})
    targets = {
        name: spec.model_copy(update={"rules": min(spec.rules, first_format)}) for name, spec in study.targets.items()
    }
    return study.model_copy(update={"source": source, "targets": targets})


def tracks_used_images(format_number: int) -> bool:
    """Whether a study lists the images that trained or chose its model, and keeps them out of its test."""
    return format_number >= 3


def has_export_control(first_format: int) -> bool:
    """Whether a study with `model: EXPORT` takes over the export's features and head, and has it as a control."""
    return first_format >= 3


def drops_arms_without_effect(first_format: int) -> bool:
    """Whether `ablate --from` leaves out the arms that change nothing, and adds one without CD-CLS."""
    return first_format >= 3


def with_cause(stored: Any) -> Any:
    """A stored trial or training, with the `cause` that formats 1 and 2 kept only in the words of its error."""
    if not isinstance(stored, dict) or "cause" in stored or not stored.get("error"):
        return stored
    exact = {"as the study no longer asks for it": "left the study", "by `cdcls drop`": "dropped by hand"}
    cause = "diverged" if "NaN" in stored["error"] else exact.get(stored["error"], "error")
    return stored | {"cause": cause}
