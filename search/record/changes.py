"""Which changes to a study would make its old scores incomparable with new ones."""

from typing import Any

from cdcls.plugins import changed_modules
from cdcls.settings import TrialSettings
from search.record.entries import DatasetInfo, Manifest, backbone_key
from search.record.folder import Record


def incomparable(old: Record, new: Manifest) -> list[str]:
    """A line per difference. The budget, the space, the sampler, resources and paths are free to change."""
    before, after = _scored_under(old.manifest), _scored_under(new)
    for name in new.study.space:
        after.pop(f"trial.{name}", None)
        before.pop(f"trial.{name}", None)
    lines = _differences(before, after)
    lines += [
        f"the weights of {key}: {digest} → {new.backbones[key]}"
        for key, digest in old.manifest.backbones.items()
        if new.backbones.get(key, digest) != digest
    ]
    return lines or _changed_arms(old, new)


def _changed_arms(old: Record, new: Manifest) -> list[str]:
    """A line for each arm whose settings differ from those that its trials ran with."""
    firsts = {trial.name: trial for trial in reversed(old.trials) if trial.kind == "arm"}
    lines = []
    for name in (name for name in new.study.arms if name in firsts):
        trial = firsts[name]
        tuned = new.study.tune.keys() - new.study.arms[name].keys() if trial.tune else ()
        ran = _settings(old.manifest, trial.settings) | dict.fromkeys(trial.tune, "tuned")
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


def _scored_under(manifest: Manifest) -> dict[str, Any]:
    study = manifest.study
    info: dict[str, Any] = {"kind": manifest.kind, "source": _described(manifest.source)}
    for name, target in manifest.targets.items():
        info |= {f"targets.{name}": _described(target), f"targets.{name}.role": study.targets[name].role}
        split = "which images select and which test (this depends on `chosen_by` and the starting model)"
        info[f"targets.{name}: {split}"] = target.split or "by the seed"
    info |= {f"evaluation.{name}": value for name, value in study.evaluation.dotted().items()}
    info |= {f"tune.{name}": choices for name, choices in study.tune.items()}
    info |= {f"search.proxy.{name}": value for name, value in study.search.proxy.items()}
    info["search.rung_images"] = study.search.rung_images
    return info | {f"trial.{name}": value for name, value in _settings(manifest, study.trial).items()}


def _settings(manifest: Manifest, settings: TrialSettings) -> dict[str, Any]:
    """The settings to compare. A backbone is known by its weights, not by where they lie."""
    named = {
        name: value for name, value in settings.dotted().items() if name not in ("backbone.name", "backbone.weights")
    }
    return named | {"backbone (its weights)": manifest.backbones.get(backbone_key(settings.backbone))}


def _described(info: DatasetInfo | None) -> str | None:
    if info is None:
        return None
    return f"{info.images:,} images of {len(info.classes)} classes (content {info.fingerprint[:8]})"


def changed_code(old: Record, new: Manifest) -> list[str]:
    """The user's modules that differ from those that trials have run. A study of the first format recorded none."""
    ran = set()
    for trial in old.trials:
        if trial.curve or trial.results:
            ran |= {*trial.settings.own_code(), *trial.tune.get("adapt.method", ())}
    changed = set()
    for reference in ran & old.manifest.code.keys() & new.code.keys():
        changed |= changed_modules(old.manifest.code[reference], new.code[reference])
    return sorted(changed)
