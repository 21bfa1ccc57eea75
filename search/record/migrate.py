"""Reading the studies of earlier formats."""

import math
from typing import Any

from search.study import Study

FORMAT = 4


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """The content of a `study.json` of any format, with today's keys."""
    stored["study"].pop("notify", None)  # cdcls stores none, and the folder may be someone else's
    for spec in filter(None, [stored["study"].get("source"), *stored["study"]["targets"].values()]):
        spec.pop("rules", None)
    in_source, inherited = stored.get("source_in_targets", {}).get("test", 0), stored.get("inherited_in_test", 0)
    by_choice = any(target.get("role") == "both" for target in stored["study"]["targets"].values())
    selecting = 0 if by_choice else stored.get("shared_images", 0)
    return {"first_format": 1, "met_in_test": max(in_source + inherited, selecting)} | stored


def as_started(study: Study, first_format: int) -> Study:
    """The study, with the defaults of the release that started it written in."""
    if first_format == FORMAT:
        return study
    asked = "disjoint_groups" in study.evaluation.model_fields_set and study.evaluation.disjoint_groups
    evaluation = study.evaluation.model_copy(update={"disjoint_groups": "format 3" if asked else False})
    search = study.search
    if search.first_rung == "auto":
        rung = max(math.ceil(study.searched_trial.train.epochs / 27), study.longest_warmup() + 1)
        search = search.model_copy(update={"first_rung": rung})
    return study.model_copy(update={"evaluation": evaluation, "search": search})


def with_cause(stored: Any) -> Any:
    """A stored trial or training, with the `cause` that formats 1 and 2 kept only in the words of its error."""
    if not isinstance(stored, dict) or "cause" in stored or not stored.get("error"):
        return stored
    exact = {"as the study no longer asks for it": "left the study", "by `cdcls drop`": "dropped by hand"}
    cause = "diverged" if "NaN" in stored["error"] else exact.get(stored["error"], "error")
    return stored | {"cause": cause}
