"""What `status` and the report say first: what won, by how much, how sure that is, and what to run next."""

import shlex

import pytest

import search
from search.kinds import kind_of
from search.record import Record
from search.record.manifest import BudgetCuts
from search.results import tables
from search.results.answer import answer
from search.results.outcome import outcome_of
from tests.stand_in import scoring
from tests.toys import cli, run_here, without_ray, write_study

ARMS = {"plain": {}, "late": {"cls.block": 3}, "early": {"cls.block": 2, "train.lr": 0.5}}


def run_step(folder, word):
    """Run the suggested command whose purpose has this word, and return the study as it is then."""
    (command,) = [step["command"] for step in search.status(folder)["next"] if word in step["purpose"]]
    with without_ray():
        cli(*shlex.split(command)[1:])
    return Record.open(folder)


def sections(record):
    return dict(answer(outcome_of(record)))


def test_a_search_ends_with_both_answers_in_a_few_lines(toys, tmp_path):
    def score(job):
        if job.settings.cls.block == 2:
            return 90 if job.settings.train.seed == 0 else 50
        return 60 if job.settings.train.epochs and not job.settings.domains.count else 40

    study = write_study(tmp_path / "study.yaml", toys, {"confirm.finalists": 1}, space={"cls.block": [2]})
    with scoring(score), without_ray():
        printed = cli("search", study, "--out", tmp_path / "out").out
    said, status = sections(Record.open(tmp_path / "out")), search.status(tmp_path / "out")
    model = status["best_model"]
    untrained, baseline = (each for each in model["comparisons"] if each["target"] is None)
    difference = "{difference:+.2f} ({low:+.2f} to {high:+.2f})".format_map
    assert said["Best model"] == [
        "trial 3: block=2",
        "{accuracy:.2f}% ({low:.1f} to {high:.1f}) on the test images".format_map(model),
        f"{difference(untrained)} against the untrained backbone: better",
        f"{difference(baseline)} against the best baseline checkpoint: better",
    ]
    assert said["Best settings"][0] == "the baseline (ordinary finetuning)"
    assert said["Best settings"][1].endswith("on the test images, mean of 3 seeds")
    assert said["Best settings"][-1] == "This study does not show that any method beats ordinary finetuning."
    assert len(printed.splitlines()) <= 35 and all(line in printed for lines in said.values() for line in lines)
    assert "Confirmation" in cli("status", tmp_path / "out", "--all").out and "Confirmation" not in printed


@pytest.mark.parametrize(
    ("scores", "best"),
    [({1: 50, 2: 80, 3: 60}, "early (cls.block=2, train.lr=0.5): "), ({1: 80, 2: 30, 3: 50}, "plain: ")],
)
def test_an_ablation_leads_with_its_best_arm_and_shows_each_arms_values(toys, tmp_path, scores, best):
    with scoring(lambda job: scores[job.settings.cls.block]):
        record = run_here(write_study(tmp_path / "study.yaml", toys, arms=ARMS, seeds=1), tmp_path / "my out")
        headline, late, _ = sections(record)["Best settings"]
        assert headline.startswith(best) and late.endswith(
            "no verdict, because one seed cannot show how much trainings vary"
        )
        default = f"{record.manifest.study.trial.train.lr:g}"
        rows = [["plain", "", "1", default], ["late", "plain", "3", default], ["early", "plain", "2", "0.5"]]
        assert [list(map(str, row)) for row in tables.arm_settings(outcome_of(record)).cells] == rows
        with_seeds = run_step(record.folder, "seeds")
    assert {len(seeds) for seeds in kind_of(with_seeds).candidates().values()} == {3}
    assert sections(with_seeds)["Best settings"][1].endswith("better" if scores[3] > scores[1] else "worse")


@pytest.mark.parametrize(
    ("arms", "reason"), [({"late": ARMS["late"]}, "the study's only arm"), (ARMS, "an arm has no score")]
)
def test_a_finished_ablation_without_comparisons_gives_its_score_and_the_reason(toys, tmp_path, arms, reason):
    with scoring(lambda job: 70 if job.settings.cls.block == 3 else None):
        record = run_here(write_study(tmp_path / "study.yaml", toys, arms=arms, seeds=1), tmp_path / "out")
    headline, why = sections(record)["Best settings"]
    assert headline.startswith("late (cls.block=3): ") and headline.endswith("% on the test images")
    assert reason in why


def test_a_budgets_cut_is_told_with_the_command_that_goes_on(toys, tmp_path):
    changes = {"search.trials": 1, "search.budget": "1h"}
    with scoring(lambda job: 50):
        record = run_here(write_study(tmp_path / "study.yaml", toys, changes), tmp_path / "out")
        record.manifest.study = record.manifest.study.updated(
            search=record.manifest.study.search.replace({"trials": 3})
        )
        record.manifest.cuts = BudgetCuts(search_ended=True)
        record.save_manifest()
        assert "The budget of 60 min ended the search after 1 of 3 trials." in sections(record)["Note"]
        continued = run_step(record.folder, "budget")
    assert continued.manifest.study.search.budget == 7200 and len(continued.trials) == len(record.trials) + 2
    assert "budget" not in cli("status", record.folder).out.replace(tmp_path.name, "")


@pytest.mark.slow
def test_the_steps_of_a_single_training_run(toys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = write_study(tmp_path / "study.yaml", toys, space={})
    record = run_here(study, tmp_path / "out", kind="train", reports=1)
    assert run_step(record.folder, "interrupted").manifest.state == "finished"
    assert "on the test images" in sections(run_step(record.folder, "test images"))["Best model"][1]
    run_step(record.folder, "save")
    assert (tmp_path / "out-model/MLmodel").exists()


def test_twice_the_trials_counts_the_points_that_were_asked_for(toys, tmp_path):
    changes = {"trial.train.epochs": 0, "search.trials": 1, "search.first": [{"cls.init_std": 1}, {"cls.init_std": 2}]}
    study = write_study(tmp_path / "s.yaml", toys, changes, space={"cls.init_std": {"low": 0.5, "high": 3.0}})
    steps = search.status(run_here(study, tmp_path / "out").folder)["next"]
    assert any(step["command"].endswith("search.trials=4") for step in steps)
