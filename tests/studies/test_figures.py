"""The report's figures and tables, against data whose answer is known."""

import csv
import re
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import yaml
from matplotlib.backends.backend_agg import FigureCanvasAgg

from cdcls.plotting import figure_style
from search.kinds import kind_of
from search.record import ranking
from search.report import figures, sheets
from search.report.charts import Chart, Scale, as_figure, labelled_scale
from search.report.figures import sweeps_of
from search.results import tables
from search.results.cautions import cautions
from search.results.outcome import outcome_of
from tests.simulated import simulated_search
from tests.stand_in import scoring
from tests.toys import ROOT, run_here, write_study

unpruned_search = partial(simulated_search, early_stopping="none")


def points(chart, mark):
    return [each for series in chart.series if series.mark == mark for each in series.points]


def all_plots(record):
    return figures.all_plots(outcome_of(record))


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
    return run_here(write_study(root / "study.yaml", toys, {"trial.train.epochs": 1}, arms=arms, seeds=3), root / "out")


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
    record = search_with_a_late_winner(toys, tmp_path, 12)
    block, _ = all_plots(record)["effects"].charts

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
    assert "No trial with 1 finished" in caption


def test_a_searchs_figures_say_that_they_show_one_seed_and_name_what_was_never_tried():
    record = unpruned_search(3, 0, sampler="random")
    for trial, (count, block) in zip(record.trials, [(1, 1), (2, 2), (8, 11)], strict=True):
        trial.params |= {"domains.count": count, "cls.block": block, "domains.orth_weight": 0.1 * count}
    plot = all_plots(record)["effects"]
    weight, count, _, block = (chart.caption for chart in plot.charts)
    assert "one seed" in plot.note and block.startswith("Never tried: 3, 4, 5")
    assert (weight, count) == ("Never tried: values above 0.8.", "Never tried: 4, classes.")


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
    rows = list(csv.DictReader(sheets.as_csv(tables.every_trial(outcome_of(record))).splitlines()))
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
    scores = [
        np.mean([seed.results["test"].score for seed in arms[name]]) for name in ("none", "1 domain", "one per class")
    ]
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
    shown = tables.all_tables(outcome_of(swept))
    rows = list(csv.DictReader(sheets.as_csv(shown["arms"]).removeprefix("\ufeff").splitlines()))
    for row in rows:
        seeds = [seed.results["test"].accuracies for seed in kind_of(swept).candidates()[row["arm"]]]
        assert float(row["far 2-shot"]) == pytest.approx(np.mean([each["far"][2] for each in seeds]), abs=0.006)
        average = np.mean([each[target][1] for each in seeds for target in ("near", "far")])
        assert float(row["average 1-shot"]) == pytest.approx(average, abs=0.006)
        assert float(row["far 2-shot low"]) < float(row["far 2-shot"]) < float(row["far 2-shot high"])
        assert f"({row['far 2-shot low']} to {row['far 2-shot high']})" in sheets.as_markdown(shown["arms"])
    best = max(row["near 1-shot"] for row in rows)
    assert f"**{best}**" in sheets.as_markdown(shown["arms"]) and rf"\boldmath {best}" in sheets.as_latex(shown["arms"])

    lows = [float(row["low"]) for row in csv.DictReader(sheets.as_csv(shown["comparisons"]).splitlines()) if row["low"]]
    assert lows == [round(each.low, 2) for each in swept.manifest.verdicts[0].comparisons if each.low] and min(lows) < 0
    assert f"−{-min(lows):.2f}" in sheets.as_markdown(shown["comparisons"])
    assert f"${min(lows):.2f}$" in sheets.as_latex(shown["comparisons"])
