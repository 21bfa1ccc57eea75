"""What each trial is, and what became of it, in sentences."""

from cdcls.errors import counted, first_few
from search.record import Record, Trial, Verdict, ranking
from search.wording.names import CONTROLS


def histories(record: Record, verdict: Verdict | None) -> dict[int, list[str]]:
    """Each trial's sentences, by its number."""
    ranked = ranking.ranked(ranking.trials_of_kind(record, "search"))
    places = {trial.number: place for place, trial in enumerate(ranked, start=1)}
    confirmed = {trial.of for trial in record.trials}
    told = {}
    for trial in record.trials:
        sentences = [_role(trial), _ending(record, trial)]
        if trial.number in places:
            sentences.append(
                f"That is place {places[trial.number]} of the {len(ranked)} searched trials that finished."
            )
        if trial.number in confirmed:
            sentences.append(_confirmation(ranking.seeds_of(record, trial)))
        if "test" in trial.results:
            sentences.append(f"It has {trial.results['test'].score:.2f} on the test images.")
        if verdict and verdict.pairs and trial.name == verdict.winner:
            sentences.append("Its settings won.")
        if trial.proxy:
            sentences.append("It ran under the proxy, so its own score compares only with others that did.")
        told[trial.number] = [text for text in sentences if text]
    return told


def _role(trial: Trial) -> str:
    seed = trial.settings.train.seed
    if trial.kind == "control":
        return f"A control: {CONTROLS.get(trial.name, 'its classifier groups the source classes into domains')}."
    if trial.kind == "confirm":
        return f"It repeats the settings of trial {trial.of} with the fresh seed {seed}."
    return f"It has the seed {seed}." if trial.kind == "arm" else ""


def _ending(record: Record, trial: Trial) -> str:
    progress = f"{len(trial.curve)} of {counted(trial.settings.train.epochs, 'epoch')}"
    if trial.state == "pruned":
        return (
            f"It was pruned (stopped early) after {progress}. Its score then, {trial.score:.2f}, was not in the best "
            f"{1 / record.manifest.study.search.reduction:.0%} of the trials that had got as far."
        )
    if trial.state == "failed":
        return f"It failed after {progress}: {trial.error}"
    if trial.state == "dropped":
        return f"It was dropped {trial.error}."
    if trial.unfinished:
        return f"It has not finished, and has trained for {progress}."
    later_failure = f" Its test failed: {trial.error}" if trial.error else ""
    scored = "" if trial.score is None else f" with {trial.score:.2f} on the selection images"
    return f"It finished{scored}.{later_failure}"


def _confirmation(seeds: list[Trial]) -> str:
    trials = f"{'trials' if len(seeds) > 1 else 'trial'} {first_few(seed.number for seed in seeds)}"
    mean = ranking.mean_score(seeds)
    if mean is None:
        return f"It was chosen to be repeated with fresh seeds, as {trials}."
    return f"Repeated with fresh seeds, as {trials}, it scored {mean:.2f}."
