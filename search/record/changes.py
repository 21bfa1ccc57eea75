"""Which changes to a study would make its old scores incomparable with new ones."""

from typing import Any

from cdcls.plugins import changed_modules
from cdcls.settings import TrialSettings
from search.record.entries import DataFacts, Head, backbone_key
from search.record.folder import Record


def incomparable(old: Record, new: Head) -> list[str]:
    """A line per difference. The budget, the space, the sampler, resources and paths are free to change."""
    before, after = _scored_under(old.head), _scored_under(new)
    for name in new.study.space:
        after.pop(f"trial.{name}", None)
        before.pop(f"trial.{name}", None)
    lines = _differences(before, after)
    lines += [
        f"the weights of {key}: {digest} → {new.backbones[key]}"
        for key, digest in old.head.backbones.items()
        if new.backbones.get(key, digest) != digest
    ]
    return lines or _changed_arms(old, new)


def _changed_arms(old: Record, new: Head) -> list[str]:
    """A name keeps the meaning that its trials gave it, also while its arm is out of the study."""
    firsts = {trial.name: trial for trial in reversed(old.trials) if trial.kind == "arm"}
    lines = []
    for name in (name for name in new.study.arms if name in firsts):
        trial = firsts[name]
        tuned = new.study.tune.keys() - new.study.arms[name].keys() if trial.tune else ()
        ran = _settings(old.head, trial.settings) | dict.fromkeys(trial.tune, "tuned")
        wanted = _settings(new, new.study.arm_settings(name)) | dict.fromkeys(tuned, "tuned")
        del ran["train.seed"], wanted["train.seed"]
        lines += [f"arms[{name}].{line}" for line in _differences(ran, wanted)]
    return lines


def _differences(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [
        f"{key}: {before.get(key, 'absent')} → {after.get(key, 'absent')}"
        for key in before | after
        if before.get(key) != after.get(key)
    ]


def _scored_under(head: Head) -> dict[str, Any]:
    study = head.study
    facts: dict[str, Any] = {"kind": head.kind, "source": _described(head.source)}
    for name, target in head.targets.items():
        facts |= {f"targets.{name}": _described(target), f"targets.{name}.role": study.targets[name].role}
        facts[f"targets.{name}: its split, given the images that chose the model"] = target.split or "by the seed"
    facts |= {f"evaluation.{name}": value for name, value in study.evaluation.dotted().items()}
    facts |= {f"tune.{name}": choices for name, choices in study.tune.items()}
    facts["search.rung_images"] = study.search.rung_images
    return facts | {f"trial.{name}": value for name, value in _settings(head, study.trial).items()}


def _settings(head: Head, settings: TrialSettings) -> dict[str, Any]:
    """A backbone is known by its weights, not by where they lie."""
    named = {
        name: value for name, value in settings.dotted().items() if name not in ("backbone.name", "backbone.weights")
    }
    return named | {"backbone (its weights)": head.backbones.get(backbone_key(settings.backbone))}


def _described(facts: DataFacts | None) -> str | None:
    if facts is None:
        return None
    return f"{facts.images:,} images of {len(facts.classes)} classes (content {facts.fingerprint[:8]})"


def changed_code(old: Record, new: Head) -> list[str]:
    """The user's modules that differ from those that trials have run. A study of the first format recorded none."""
    ran = set()
    for trial in old.trials:
        if trial.curve or trial.results:
            ran |= {*trial.settings.own_code(), *trial.tune.get("adapt.method", ())}
    changed = set()
    for reference in ran & old.head.code.keys() & new.code.keys():
        changed |= changed_modules(old.head.code[reference], new.code[reference])
    return sorted(changed)
