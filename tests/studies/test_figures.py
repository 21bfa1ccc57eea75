"""The report's figures and tables, against data whose answer is known."""

import csv
from itertools import pairwise

import numpy as np
import pytest
import yaml
from matplotlib.backends.backend_agg import FigureCanvasAgg

from cdcls.plotting import figure_style
from search.kinds import kind_of
from search.record import ranking
from search.report import sheets
from search.report.drawing import label_ticks, panel
from search.report.effects import Scores, comparable_scores, fit_effects
from search.report.figures import all_plots
from search.report.sweeps import sweeps_of
from search.results import tables
from search.study import Range
from tests.simulated import simulated_search
from tests.toys import ROOT, run_here, write_study


def fitted(record):
    return fit_effects(record.manifest.study.space, comparable_scores(record))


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


def test_effects_are_found_at_the_first_rung_with_their_sizes(simulated):
    data, effects = comparable_scores(simulated), fitted(simulated)
    assert data.epoch == 1 and list(data.scores) == [trial.curve[0].score for trial in simulated.trials]
    assert effects.ranked[:2] == ["domains.count", "cls.block"]
    sizes = {name: effect.size()[0] for name, effect in effects.of_axes.items()}
    assert sizes == pytest.approx(
        {"domains.count": 8.2, "cls.block": 4.9, "domains.orth_weight": 0, "domains.lr_scale": 0}, abs=1.5
    )


@pytest.mark.parametrize("seed", range(3))
def test_axes_are_not_ranked_by_noise_or_by_a_few_trials(seed):
    assert not fitted(simulated_search(20, seed, sampler="random")).ranked
    few = simulated_search(8, seed, count=8.5, sampler="random")
    assert fitted(few).of_axes and not fitted(few).ranked


def test_with_many_trials_the_fit_is_that_of_least_squares_also_where_an_axis_is_missing():
    rng = np.random.default_rng(0)
    used, amount = rng.integers(2, size=400), rng.integers(1, 4, size=400)
    scores = 60 + 3 * used + used * np.array([0, -2, 0, 2])[amount] + rng.normal(0, 1, 400)
    values = {"used": used.tolist(), "amount": [int(x) if on else None for x, on in zip(amount, used, strict=True)]}
    effects = fit_effects({"used": [0, 1], "amount": Range(low=1, high=3)}, Scores(None, scores, values)).of_axes
    best, worst = (scores[(used == 1) & (amount == x)] for x in (3, 1))
    gain, error = best.mean() - worst.mean(), np.sqrt(best.var() / len(best) + worst.var() / len(worst))
    assert effects["amount"].size() == pytest.approx((gain, gain - 1.96 * error, gain + 1.96 * error), abs=0.15)
    assert effects["used"].size()[0] == pytest.approx(scores[used == 1].mean() - scores[used == 0].mean(), abs=0.15)


def test_pruned_trials_take_no_colour_and_missing_axes_do_no_harm(simulated):
    finals = [trial.score for trial in ranking.ranked(simulated.trials)]
    assert not all(min(finals) <= trial.score <= max(finals) for trial in simulated.trials)
    changed = simulated_search(14, 0, count=8.5, sampler="random")
    for trial in changed.trials[1::2]:
        del trial.params["domains.orth_weight"]
    with figure_style():
        colour_bar = all_plots(simulated)["parallel"].panels[0].axes[1]
        assert colour_bar.get_ylim() == (min(finals), max(finals))
        assert len(all_plots(changed)["effects"].panels[0].axes[0].collections[0].get_offsets()) == 7


@pytest.mark.parametrize(
    "texts",
    [["1", "2", "4", "8", "16", "32", "classes"], ["cls+mean+std", "cls+mean", "prototypes"], [*map(str, range(300))]],
)
def test_tick_labels_do_not_overlap(texts):
    with figure_style():
        figure, axes = panel()
        axes.set(xlim=(-0.5, len(texts) - 0.5), ylabel="score")
        label_ticks(axes, range(len(texts)), texts, 2.5)
        FigureCanvasAgg(figure).draw()
    labels = axes.get_xticklabels()
    if labels[0].get_rotation():  # slanted ones need a line's height between them
        places = axes.transData.transform([label.get_position() for label in labels])[:, 0]
        assert np.diff(places).min() * np.sin(np.radians(labels[0].get_rotation())) > 9 * figure.dpi / 72
    else:
        assert not any(a.get_window_extent().overlaps(b.get_window_extent()) for a, b in pairwise(labels))


def test_arms_that_differ_in_one_number_are_drawn_against_it(swept):
    with figure_style():
        plots = all_plots(swept)
    axes, arms = plots["sweep"].panels[0].axes[0], kind_of(swept).candidates()
    assert [label.get_text() for label in axes.get_xticklabels()] == ["0", "1", "6"]
    scores = [arms[name][0].results["test"].score for name in ("none", "1 domain", "one per class")]
    assert axes.lines[-1].get_ydata() == pytest.approx(scores)
    compared = next(
        each for each in swept.manifest.verdicts[0].comparisons if (each.name, each.target) == ("none", None)
    )
    assert axes.collections[0].get_segments()[0][:, 1] - scores[2] == pytest.approx([compared.low, compared.high])
    assert [text.get_text() for text in plots["curves"].panels[0].legends[0].texts] == [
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


def test_no_searched_trial_is_said_to_have_lost_before_one_has_a_result(searched, tmp_path):
    record = run_here(searched.manifest.study, tmp_path / "out", reports=5)
    assert "control" in kind_of(record).answer()[0] and "No searched trial beat" not in " ".join(
        kind_of(record).answer()
    )
