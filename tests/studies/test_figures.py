"""The report's figures and tables, against data whose answer is known."""

import csv
import re
import shutil
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import yaml
from matplotlib.backends.backend_agg import FigureCanvasAgg
from scipy import stats

from cdcls.plotting import figure_style
from search.kinds import kind_of
from search.record import Record, ranking
from search.report import sheets
from search.report.charts import Chart, Scale, labelled_scale
from search.report.drawing import as_figure
from search.report.effects import Scores, final_scores, fit_effects
from search.report.figures import all_plots
from search.report.margins import half_width, with_margins
from search.report.sweeps import sweeps_of
from search.results import tables
from search.results.cautions import cautions
from search.study import Range
from tests.simulated import simulated_search
from tests.stand_in import scoring
from tests.toys import ROOT, run_here, write_study

unpruned_search = partial(simulated_search, early_stopping="none")


def points(chart, mark):
    return [each for series in chart.series if series.mark == mark for each in series.points]


def fitted(record):
    return fit_effects(record.manifest.study.space, final_scores(record))


@pytest.fixture(scope="module")
def simulated():
    return simulated_search(40, 0, count=8.5, block=4, sampler="random")


@pytest.fixture(scope="module")
def swept(toys, tmp_path_factory):
    root = tmp_path_factory.mktemp("swept")
    arms = {
        "one per class": {"domains.count": "classes"},
        "1 domain": {"domains.count": 1},
        "none": {"domains.count": 0},
    }
    return run_here(write_study(root / "study.yaml", toys, {"trial.train.epochs": 2}, arms=arms, seeds=1), root / "out")


def test_effects_are_found_in_final_scores_with_their_sizes():
    record = unpruned_search(40, 0, count=8.5, block=4, sampler="random")
    effects = fitted(record)
    assert sorted(final_scores(record).scores) == sorted(trial.results["select"].score for trial in record.trials)
    assert effects.ranked[:2] == ["domains.count", "cls.block"]
    sizes = {name: effect.size()[0] for name, effect in effects.of_axes.items()}
    assert sizes == pytest.approx(
        {"domains.count": 8.2, "cls.block": 4.9, "domains.orth_weight": 0, "domains.lr_scale": 0}, abs=1.5
    )


@pytest.mark.parametrize("seed", range(3))
def test_axes_are_not_ranked_by_noise_or_by_a_few_trials(seed):
    assert not fitted(unpruned_search(20, seed, sampler="random")).ranked
    few = unpruned_search(8, seed, count=8.5, sampler="random")
    assert fitted(few).of_axes and not fitted(few).ranked


def test_with_many_trials_the_fit_is_that_of_least_squares_also_where_an_axis_is_missing():
    rng = np.random.default_rng(0)
    used, amount = rng.integers(2, size=400), rng.integers(1, 4, size=400)
    scores = 60 + 3 * used + used * np.array([0, -2, 0, 2])[amount] + rng.normal(0, 1, 400)
    values = {"used": used.tolist(), "amount": [int(x) if on else None for x, on in zip(amount, used, strict=True)]}
    effects = fit_effects({"used": [0, 1], "amount": Range(low=1, high=3)}, Scores(scores, values)).of_axes
    best, worst = (scores[(used == 1) & (amount == x)] for x in (3, 1))
    gain, error = best.mean() - worst.mean(), np.sqrt(best.var() / len(best) + worst.var() / len(worst))
    size, low, high = effects["amount"].size()
    assert size == pytest.approx(gain, abs=0.15) and (high - low) / 2 == pytest.approx(2.58 * error, rel=0.15)
    assert effects["used"].size()[0] == pytest.approx(scores[used == 1].mean() - scores[used == 0].mean(), abs=0.15)


def search_with_a_late_winner(toys, folder, trials):
    """Block 2 leads by 6.6 points at the rung, and finishes 3.5 behind. At the rung, λ lets both blocks survive."""

    def final(job):
        noise = np.random.default_rng(int(1e6 * job.settings.domains.orth_weight)).normal(0, 0.3)
        return 60 - 3.5 * (job.settings.cls.block == 2) + noise

    def early(job):
        return 40 + 6.6 * (job.settings.cls.block == 2) + 0.3 * job.settings.domains.orth_weight

    space = {"cls.block": [1, 2], "domains.orth_weight": {"low": 1, "high": 100}}
    changes = {"search.sampler": "random", "search.trials": trials, "search.reduction": 2, "trial.train.epochs": 2}
    with scoring(final, at_rungs=early):
        return run_here(write_study(folder / "study.yaml", toys, changes, space=space), folder / "out")


@pytest.mark.slow
def test_an_axis_with_a_late_winner_follows_the_final_scores(toys, tmp_path):
    record = search_with_a_late_winner(toys, tmp_path, 36)
    block, weight = all_plots(record)["effects"].charts
    gain = re.match(r"cls.block=1 finishes (\S+) points above cls.block=2", block.caption)
    assert float(gain[1]) == pytest.approx(3.5, abs=0.4) and weight.caption.startswith("Cannot tell")

    searched = ranking.trials_of_kind(record, "search")
    dots = {dot.trial: dot.y[0] for dot in points(block, "dots") if dot.trial is not None}
    assert dots == {trial.number: trial.score for trial in searched if trial.state == "complete"}
    crosses = points(block, "crosses")
    assert {cross.trial for cross in crosses} == {trial.number for trial in searched if trial.state == "pruned"}
    assert max(cross.y[0] for cross in crosses) < min(dots.values())

    for trial in searched:  # as if early stopping had let no trial of the late winner finish
        if trial.params["cls.block"] == 1:
            trial.state = "pruned"
    caption = all_plots(record)["effects"].charts[0].caption
    assert caption.startswith("Cannot tell") and "No trial with 1 finished" in caption


def test_few_finished_trials_cannot_tell_however_many_were_pruned(simulated):
    plots = all_plots(simulated)
    assert "ranking" not in plots and "search.early_stopping: none" in plots["effects"].note
    for chart in plots["effects"].charts:
        assert chart.caption.startswith(f"Cannot tell: only {len(ranking.ranked(simulated.trials))} trials finished")
        assert not points(chart, "band") and not points(chart, "line")


def test_pruned_trials_take_no_colour_and_missing_axes_do_no_harm(simulated):
    pruned, *coloured = [series for series in all_plots(simulated)["parallel"].charts[0].series if series.label]
    assert {simulated.trials[line.trial].state for line in pruned.points} == {"pruned"}
    by_colour = [simulated.trials[line.trial].score for series in coloured for line in series.points[::-1]]
    assert by_colour == [trial.score for trial in ranking.ranked(simulated.trials)][::-1]
    changed = unpruned_search(14, 0, count=8.5, sampler="random")
    for trial in changed.trials[1::2]:
        del trial.params["domains.orth_weight"]
    dots = points(all_plots(changed)["effects"].charts[0], "dots")
    assert sorted(dot.trial for dot in dots) == list(range(0, 14, 2))


def test_the_rungs_figure_has_the_pairs_of_its_caution(toys, tmp_path):
    def final(job):
        return 50 + job.settings.domains.orth_weight / 50

    space = {"domains.orth_weight": [500, 400, 300, 600, 700, 200]}
    study = write_study(tmp_path / "study.yaml", toys, {"search.sampler": "grid"}, space=space)
    with scoring(final, at_rungs=lambda job: 120 - final(job)):
        record = run_here(study, tmp_path / "out")
    (chart,) = all_plots(record)["rungs"].charts
    assert all(dot.x[0] + dot.y[0] == 120 for dot in points(chart, "dots"))
    assert {"baseline", "paper"} < {record.trials[dot.trial].name for dot in points(chart, "dots")}
    wrong = re.search(r"Scores at epoch 1 put (\d+) of", " ".join(cautions(record)))[1]
    assert chart.caption == f"0 of {wrong} pairs of trials were in their final order, and {wrong} not."


def test_proxy_scores_are_drawn_against_full_ones_and_never_share_a_column(toys, tmp_path):
    def score(job):
        block, is_small = job.settings.cls.block, job.settings.backbone.image_size == 8
        return 90 + block if is_small else 70 - 5 * block

    changes = {"search.proxy": {"backbone.image_size": 8}, "search.sampler": "grid", "search.early_stopping": "none"}
    changes |= {"confirm.finalists": 2, "confirm.seeds": 1}
    with scoring(score):
        record = run_here(write_study(tmp_path / "a.yaml", toys, changes, space={"cls.block": [2, 3]}), tmp_path / "a")
    plots = all_plots(record)
    pairs = {record.trials[dot.trial].name: (*dot.x, *dot.y) for dot in points(plots["proxy"].charts[0], "dots")}
    of_controls = dict.fromkeys(["baseline", "paper", "untrained"], (91, 65))
    assert pairs == of_controls | {"trial-3": (92, 60), "trial-4": (93, 55)}
    assert plots["effects"].charts[0].caption.startswith("Cannot tell: the proxy put most")
    rows = list(csv.DictReader(sheets.as_csv(tables.every_trial(record)).splitlines()))
    assert [(row["score"][:1], row["proxy"][:1]) for row in rows] == [("6", "")] * 4 + [("5", "")] + [("", "9")] * 5


@pytest.mark.parametrize(
    "texts",
    [["1", "2", "4", "8", "16", "32", "classes"], ["cls+mean+std", "cls+mean", "prototypes"], [*map(str, range(300))]],
)
def test_tick_labels_do_not_overlap(texts):
    with figure_style():
        across = labelled_scale("", range(len(texts)), texts, 2.5)
        across.limits = -0.5, len(texts) - 0.5
        figure = as_figure(Chart(across, Scale("score"), width=3.2, height=2.7))
        FigureCanvasAgg(figure).draw()
    (axes,) = figure.axes
    labels = axes.get_xticklabels()
    if labels[0].get_rotation():  # slanted ones need a line's height between them
        places = axes.transData.transform([label.get_position() for label in labels])[:, 0]
        assert np.diff(places).min() * np.sin(np.radians(labels[0].get_rotation())) > 9 * figure.dpi / 72
    else:
        assert not any(a.get_window_extent().overlaps(b.get_window_extent()) for a, b in pairwise(labels))


def test_arms_that_differ_in_one_number_are_drawn_against_it(swept):
    with figure_style():
        plots = {name: as_figure(plot.charts[0]) for name, plot in all_plots(swept).items()}
    axes, arms = plots["sweep"].axes[0], kind_of(swept).candidates()
    assert [label.get_text() for label in axes.get_xticklabels()] == ["0", "1", "6"]
    scores = [arms[name][0].results["test"].score for name in ("none", "1 domain", "one per class")]
    assert axes.collections[1].get_segments()[0][:, 1] == pytest.approx(scores)
    compared = next(
        each for each in swept.manifest.verdicts[0].comparisons if (each.name, each.target) == ("none", None)
    )
    assert axes.collections[0].get_segments()[0][:, 1] - scores[2] == pytest.approx([compared.low, compared.high])
    assert [text.get_text() for text in plots["curves"].legends[0].texts] == [
        "none",
        "1 domain",
        "one per class",
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("block-position", {"cls.block": {"kept": 12, "random": 12, "CD-CLS": 12}}),
        ("cluster-count", {"domains.count": {"1 domain, …": 7}}),
        ("successors", {}),
    ],
)
def test_the_papers_figures_5b_and_5c_are_recognised(name, expected):
    record = simulated_search(0, 0)
    arms = yaml.safe_load((ROOT / f"spaces/{name}.yaml").read_text())["arms"]
    record.manifest.study = record.manifest.study.updated(space={}, arms=arms)
    found = {sweep.setting: {label: len(arms) for label, arms in sweep.series.items()} for sweep in sweeps_of(record)}
    assert found == expected


def test_a_table_has_a_number_in_each_cell_and_marks_the_best(swept):
    shown = tables.all_tables(swept)
    rows = list(csv.DictReader(sheets.as_csv(shown["arms"]).removeprefix("\ufeff").splitlines()))
    for row in rows:
        accuracies = kind_of(swept).candidates()[row["arm"]][0].results["test"].accuracies
        assert float(row["far 2-shot"]) == round(accuracies["far"][2], 2)
        assert float(row["average 1-shot"]) == pytest.approx(
            (accuracies["near"][1] + accuracies["far"][1]) / 2, abs=0.006
        )
    best = max(row["near 1-shot"] for row in rows)
    assert f"**{best}**" in sheets.as_markdown(shown["arms"]) and rf"\boldmath {best}" in sheets.as_latex(shown["arms"])

    lows = [float(row["low"]) for row in csv.DictReader(sheets.as_csv(shown["comparisons"]).splitlines())]
    assert lows == [round(each.low, 2) for each in swept.manifest.verdicts[0].comparisons] and min(lows) < 0
    assert f"−{-min(lows):.2f}" in sheets.as_markdown(shown["comparisons"])
    assert f"${min(lows):.2f}$" in sheets.as_latex(shown["comparisons"])


def test_a_cells_interval_is_students_t_over_episodes_or_over_seeds():
    def by_scipy(values):
        return stats.ttest_1samp(values, 0).confidence_interval().high - np.mean(values)

    episodes, seeds = np.random.default_rng(0).normal(70, 9, 50), np.array([68.0, 70, 73])
    assert half_width([episodes[None]]) == pytest.approx(by_scipy(episodes))
    assert half_width([np.tile(seeds[:, None], 50)]) == pytest.approx(by_scipy(seeds))
    assert half_width([episodes[None], episodes[None]]) == pytest.approx(by_scipy(episodes) / 2**0.5, rel=0.02)


def test_intervals_over_episodes_and_seeds_cover_the_true_accuracy():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        accuracies = 70 + rng.normal(0, 0.5, (5, 1)) + rng.normal(0, 9, 600) + rng.normal(0, 3, (5, 600))
        covered += abs(accuracies.mean() - 70) < half_width([accuracies])
    assert 370 <= covered <= 392


def test_a_papers_table_has_a_mean_and_an_interval_for_each_target_and_shot(searched, tmp_path):
    plain = tables.all_tables(searched)["accuracy"]
    with_seeds, customary = with_margins(searched, plain)
    assert len(with_seeds.margins) == len(customary.margins) == 6 * len(plain.rows)
    row = next(row for row in csv.DictReader(sheets.as_csv(customary)[1:].splitlines()) if row["name"] == "paper")
    seeds = kind_of(searched).tested_groups()["paper"]
    far = [np.load(searched.file(seed.results["test"].outcomes))["target0_shot2"] for seed in seeds]
    interval = stats.ttest_1samp(100 * np.mean(far, axis=(0, 2, 3)), 0).confidence_interval()
    mean, margin = float(row["far 2-shot"]), float(row["far 2-shot ±"])
    assert (mean - margin, mean + margin) == pytest.approx(tuple(interval), abs=0.011)
    assert re.search(rf"{mean:.2f}\** ± {margin:.2f}", sheets.as_markdown(customary))
    assert sheets.as_latex(with_seeds).count(r"\,$\pm$\,") == len(with_seeds.margins)

    damaged = Record.open(shutil.copytree(searched.folder, tmp_path / "out"))
    damaged.file(seeds[0].results["test"].outcomes).unlink()
    without_one = with_margins(damaged, plain)[0]
    assert len(without_one.margins) == 6 * (len(plain.rows) - 1) and "missing" in without_one.note


def test_no_searched_trial_is_said_to_have_lost_before_one_has_a_result(searched, tmp_path):
    record = run_here(searched.manifest.study, tmp_path / "out", reports=5)
    assert "control" in kind_of(record).answer()[0] and "No searched trial beat" not in " ".join(
        kind_of(record).answer()
    )
