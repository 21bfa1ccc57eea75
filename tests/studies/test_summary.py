"""What `status` and the report say first: what won, by how much, how sure that is, and what to run next."""

import shlex

import pytest

import search
from search.kinds import kind_of
from search.record import Record
from search.record.entries import BudgetCuts
from search.results import tables
from search.results.summary import summary_of
from search.wording.names import CONTROLS
from tests.stand_in import scoring
from tests.toys import cli, run_here, without_ray, write_study

ARMS = {"plain": {}, "late": {"cls.block": 3}, "early": {"cls.block": 2, "train.lr": 0.5}}


def run_step(folder, word):
    """Run the suggested command whose purpose has this word, and return the study as it is then."""
    (command,) = [step["command"] for step in search.status(folder)["next"] if word in step["purpose"]]
    with without_ray():
        cli(*shlex.split(command)[1:])
    return Record.open(folder)


@pytest.mark.parametrize(("lead", "certainty"), [(30, "unlikely to be chance"), (0.05, "could be the better one")])
def test_a_search_leads_with_the_closest_control_and_explains_each_once(toys, tmp_path, lead, certainty):
    def score(job):
        if job.settings.cls.block == 2:
            return 60 + lead
        return 60 if job.settings.domains.count else 40

    with scoring(score):
        record = run_here(write_study(tmp_path / "study.yaml", toys, space={"cls.block": [2]}), tmp_path / "out")
    (headline, margin), details, _ = summary_of(record)
    paper = next(each for each in kind_of(record).current_verdict().overall if each.against == "paper")
    assert headline == "The winner is trial 3 (cls.block=2)."
    assert f"is {60 + lead:.2f}%" in margin and "the best control, “paper” (CD-CLS with" in margin
    assert f"{paper.low:+.2f} to {paper.high:+.2f}" in margin and certainty in margin
    text = " ".join([headline, margin, *details])
    for name in ("baseline", "paper", "untrained"):
        assert text.partition(name)[2].startswith(f"” ({CONTROLS[name]})") and text.count(CONTROLS[name]) == 1


@pytest.mark.parametrize(
    ("scores", "best", "rival"),
    [
        ({1: 50, 2: 80, 3: 60}, "“early” (cls.block=2, train.lr=0.5)", "“plain” (the study's fixed settings)"),
        ({1: 80, 2: 30, 3: 50}, "“plain” (the study's fixed settings)", "“late” (cls.block=3), the best of the arms"),
    ],
)
def test_an_ablation_leads_with_its_best_arm_and_shows_each_arms_values(toys, tmp_path, scores, best, rival):
    with scoring(lambda job: scores[job.settings.cls.block]):
        record = run_here(write_study(tmp_path / "study.yaml", toys, arms=ARMS, seeds=1), tmp_path / "my out")
        headline, margin = summary_of(record).lead
        assert headline == f"The best arm on the selection images is {best}."
        assert f"points above {rival}" in margin and margin.endswith("lies above zero.")
        assert float(margin.split(" points above")[0].split()[-1]) == pytest.approx(30, abs=2)
        default = f"{record.manifest.study.trial.train.lr:g}"
        rows = [["plain", "", "1", default], ["late", "plain", "3", default], ["early", "plain", "2", "0.5"]]
        assert tables.arm_settings(record).rows == rows and "Each arm's settings" in cli("status", record.folder).out
        assert {len(seeds) for seeds in kind_of(run_step(record.folder, "seeds")).candidates().values()} == {3}


@pytest.mark.parametrize(
    ("arms", "reason"), [({"late": ARMS["late"]}, "the study's only arm"), (ARMS, "an arm has no score")]
)
def test_a_finished_ablation_without_comparisons_gives_its_score_and_the_reason(toys, tmp_path, arms, reason):
    with scoring(lambda job: 70 if job.settings.cls.block == 3 else None):
        record = run_here(write_study(tmp_path / "study.yaml", toys, arms=arms, seeds=1), tmp_path / "out")
    headline, why = summary_of(record).lead
    assert headline == "The arm “late” (cls.block=3) has an accuracy of 70.00% on the test images."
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
        assert "The budget of 60 min ended the search after 1 of 3 trials." in summary_of(record).details
        continued = run_step(record.folder, "budget")
    assert continued.manifest.study.search.budget == 7200 and len(continued.trials) == len(record.trials) + 2
    assert "budget" not in cli("status", record.folder).out.replace(tmp_path.name, "")


@pytest.mark.slow
def test_the_steps_of_a_single_training_run(toys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = write_study(tmp_path / "study.yaml", toys, space={})
    record = run_here(study, tmp_path / "out", kind="train", reports=1)
    assert run_step(record.folder, "interrupted").manifest.state == "finished"
    assert "on the test images" in summary_of(run_step(record.folder, "test images")).lead[0]
    run_step(record.folder, "save")
    assert (tmp_path / "out-model/MLmodel").exists()


def test_twice_the_trials_counts_the_points_that_were_asked_for(toys, tmp_path):
    changes = {"trial.train.epochs": 0, "search.trials": 1, "search.first": [{"cls.init_std": 1}, {"cls.init_std": 2}]}
    study = write_study(tmp_path / "s.yaml", toys, changes, space={"cls.init_std": {"low": 0.5, "high": 3.0}})
    assert kind_of(run_here(study, tmp_path / "out")).next_steps()[-1].command.endswith("search.trials=4")
