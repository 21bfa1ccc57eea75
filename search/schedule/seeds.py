"""Who gets another seed. Only selection images are looked at here."""

from cdcls.fewshot import paired_interval
from cdcls.fewshot.intervals import wants_seeds
from search.record import Record, Trial
from search.schedule import design, ranking, verdict
from search.schedule.design import Wanted
from search.schedule.pairing import Pairing


def next_seeds(record: Record) -> list[Wanted]:
    """One more for each contestant whose luck keeps a comparison open. All their seeds have to have ended."""
    groups, planned, pairing = ranking.contestants(record), verdict.decide(record), Pairing(record, "select")
    complete = {name: [trial for trial in seeds if trial.state == "complete"] for name, seeds in groups.items()}
    has_room = {name for name, seeds in groups.items() if len(seeds) < record.head.study.most_seeds}
    pairs = [pair for pair in planned.pairs if all(complete.get(name) for name in pair)]

    # A search asks how its best searched finalist stands. Two controls get no seeds to settle their own order.
    searched = ranking.best_searched(record, groups) if record.head.kind == "search" else None
    in_question = [pair for pair in pairs if searched is None or searched in pair]

    chosen = set()
    for name, against in (pair for pair in in_question if has_room & set(pair)):
        cells = list(pairing.cells(complete[name], complete[against]).values())
        wishes = wants_seeds(cells, verdict.level(record, len(pairs)))
        chosen |= {side for side, wish in zip((against, name), wishes, strict=True) if wish}

    # The race: another finalist keeps pace with the best searched one until it is clearly behind.
    leader = complete.get(searched or "", [])
    for name in groups.keys() - planned.groups.keys():
        if 1 < len(complete[name]) < len(leader):
            cells = list(pairing.cells(complete[name], leader).values())
            if paired_interval(cells).verdict != "worse":
                chosen.add(name)

    wanted = [each for name in groups if name in chosen & has_room for each in _with_one_more(record, groups[name])]
    return design.missing(record.trials, wanted)


def _with_one_more(record: Record, seeds: list[Trial]) -> list[Wanted]:
    if seeds[0].kind == "arm":
        return design.arm_seeds(record.head, seeds[0].name, len(seeds) + 1)
    return design.confirmations(record.head, ranking.original(record, seeds[0]), len(seeds) + 1)
