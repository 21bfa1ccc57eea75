"""Which candidates get another seed. Only selection images are looked at here."""

from itertools import zip_longest

from cdcls.fewshot import paired_interval
from cdcls.fewshot.intervals import wants_seeds
from search.design.requests import TrialRequest, missing
from search.kinds import kind_of
from search.record import Record
from search.schedule.outcomes import OutcomeReader
from search.schedule.verdict import decide


def next_seeds(record: Record, workers: int = 1) -> list[TrialRequest]:
    """More seeds for each candidate whose variance keeps a comparison undecided. No seed may be unfinished.

    Each gets one, and then more in turn until every worker has one.
    """
    kind, planned, outcomes = kind_of(record), decide(record), OutcomeReader(record, "select")
    groups, main = kind.candidates(), kind.main_candidate()
    complete = {name: [trial for trial in seeds if trial.state == "complete"] for name, seeds in groups.items()}
    has_room = {name for name, seeds in groups.items() if len(seeds) < kind.most_seeds}
    pairs = [pair for pair in planned.pairs if all(complete.get(name) for name in pair)]

    chosen = set()
    for name, against in pairs:
        if main in (None, name, against) and has_room & {name, against}:
            cells = list(outcomes.paired(complete[name], complete[against]).values())
            wishes = wants_seeds(cells, kind.confidence_level(len(pairs)))
            chosen |= {side for side, wish in zip((against, name), wishes, strict=True) if wish}

    # A finalist that would not be tested keeps pace with the main candidate, until it is clearly behind.
    leader = complete[main] if main else []
    for name in groups.keys() - planned.groups.keys():
        if 1 < len(complete[name]) < len(leader):
            cells = list(outcomes.paired(complete[name], leader).values())
            if paired_interval(cells).verdict != "worse":
                chosen.add(name)

    offers = [
        missing(record.trials, kind.seeds_for(seeds[0], kind.most_seeds))
        for name, seeds in groups.items()
        if name in chosen & has_room
    ]
    in_turn = [request for turn in zip_longest(*offers) for request in turn if request]
    return in_turn[: max(workers, sum(map(bool, offers)))]
