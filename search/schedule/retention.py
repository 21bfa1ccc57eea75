"""Which checkpoints are kept."""

from search.kinds import kind_of
from search.record import Record, Trial, ranking

LEADERS = 3  # searched trials whose weights stay, at the least


def delete_unneeded_checkpoints(record: Record, *, done: bool) -> None:
    """Delete what `keep` does not ask for.

    A training that no trial names is left alone: its trial's file may be restored.
    """
    keepers = _keepers(record, done=done)
    winner = kind_of(record).best_trial() if done else None
    with_weights = {trial.training for trial in keepers}
    with_optimizer = {trial.training for trial in _extensible(record, keepers, winner, done=done)}
    with_optimizer |= {
        trial.training for trial in keepers if record.training_of(trial).epoch < trial.settings.train.epochs
    }
    if winner and record.manifest.study.keep == "best":
        with_weights, with_optimizer = {winner.training}, set()
    for training in map(record.training_of, record.trials):
        if training.weights and training.key not in with_weights:
            record.save_training(training.model_copy(update={"epoch": 0, "weights": None, "optimizer": None}))
        elif training.optimizer and training.key not in with_optimizer:
            record.save_training(training.model_copy(update={"optimizer": None}))


def _keepers(record: Record, *, done: bool) -> list[Trial]:
    def keeps(trial: Trial) -> bool:
        if trial.state in ("failed", "dropped"):  # it may yet go on
            return not done and trial.cause != "diverged"
        return trial.unfinished or (trial.state == "complete" and trial.kind != "search")

    searched = ranking.ranked(ranking.trials_of_kind(record, "search"))
    leaders = searched[: max(record.manifest.study.confirm.finalists, LEADERS)]
    return leaders + [trial for trial in record.trials if keeps(trial)]


def _extensible(record: Record, keepers: list[Trial], winner: Trial | None, *, done: bool) -> list[Trial]:
    """The trainings that keep their optimiser: the winner's and, until the end, those of trials that may win."""
    if done:
        return [winner, ranking.original(record, winner)] if winner else []
    return [trial for trial in keepers if trial.of is None or trial is _first_seed(record, trial)]


def _first_seed(record: Record, seed: Trial) -> Trial | None:
    seeds = ranking.seeds_of(record, ranking.original(record, seed))
    return next((each for each in seeds if each.unfinished or each.state == "complete"), None)
