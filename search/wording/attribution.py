"""What a comparison with the baseline is evidence for. It credits a method only if nothing else differs."""

from cdcls.errors import first_few
from cdcls.settings import TrialSettings
from search.record import Record, Trial
from search.wording.next_steps import folder_text

CD_CLS = "CD-CLS"
_RANDOM_TOKEN = "a random CLS token"
_METHOD_GROUPS = ("domains.", "attention.", "registers.", "methods.", "losses.")


def methods_in(settings: TrialSettings) -> list[str]:
    """The names of the methods that act in a training."""
    if not settings.train.epochs:
        return []
    acting = {
        CD_CLS: settings.domains.count,
        _RANDOM_TOKEN: settings.cls.init == "random" and not settings.domains.count,
        "attention temperature": settings.attention.drop,
        "random registers": settings.registers.count or settings.registers.replace_,
    }
    acting |= {f"methods.{name}": method.enabled for name, method in settings.methods.items()}
    acting |= {f"losses.{name}": term.weight != 0 for name, term in settings.losses.items()}
    return [name for name, acts in acting.items() if acts]


def credit_sentences(record: Record, trial: Trial, baseline: Trial, *, is_winner: bool) -> list[str]:
    who, folder = "The winner" if is_winner else f"Trial {trial.number}", folder_text(record)
    to_test_cd_cls = f"To test CD-CLS, run `cdcls ablate components --from {folder} --out NEW`."
    if not trial.settings.train.epochs:
        return [f"{who} was not trained, so it is no evidence for CD-CLS or any other training method.", to_test_cd_cls]

    differences, sentences = _differences(record, trial, baseline), []
    if len(differences) == 1:
        sentences.append(f"{who} differs from the baseline in {differences[0]} alone, so that comparison measures it.")
    elif differences:
        option = "" if is_winner else f" --trial {trial.number}"
        sentences.append(
            f"{who} differs from the baseline in several things ({first_few(differences)}), so that comparison credits "
            f"none of them. To tell them apart, run `cdcls ablate --from {folder}{option} --out NEW`."
        )
    if CD_CLS not in differences:
        sentences.append(f"{who} has no domain tokens, so it is no evidence for CD-CLS.")
        if not any(name.startswith(("methods.", "losses.")) for name in differences):
            sentences.append(to_test_cd_cls)
    return sentences


def _differences(record: Record, trial: Trial, baseline: Trial) -> list[str]:
    """The trial's methods, and its other settings that are not the baseline's. Both are tuned alike."""
    methods, theirs = methods_in(trial.settings), baseline.settings.dotted()
    covered = (*_METHOD_GROUPS, "cls.") if {CD_CLS, _RANDOM_TOKEN} & set(methods) else _METHOD_GROUPS
    without_effect = record.manifest.study.space.keys() - trial.params.keys()
    ignored = {"train.seed", *trial.tune, *without_effect}
    differing = [name for name, value in trial.settings.dotted().items() if value != theirs.get(name)]
    return methods + [name for name in differing if name not in ignored and not name.startswith(covered)]
