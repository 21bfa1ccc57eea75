"""A search whose trials stand still after their first epoch until a gate opens, so that a test can act mid-way."""

from search.record import Record, is_study
from tests.toys import faulty, write_study


def write_held_study(path, toys, gate, changes=None):
    held = faulty("hold", gate) | {"search.trials": 2, "search.early_stopping": "none", "search.sampler": "random"}
    return write_study(path, toys, held | (changes or {}), space={"domains.orth_weight": {"low": 1, "high": 10}})


def held_trials(out):
    trials = Record.open(out).trials if is_study(out) else []
    return [trial for trial in trials if (trial.kind, trial.state, len(trial.curve)) == ("search", "running", 1)]


def hosts_of(trials):
    return sorted(trial.nodes[-1].split()[0] for trial in trials)
