"""The report's figures and tables, against data whose answer is known."""

import csv
from itertools import pairwise

import numpy as np
import pytest
import yaml
from matplotlib.backends.backend_agg import FigureCanvasAgg

from cdcls.markup import as_csv, as_latex, markdown_table
from cdcls.plotting import figure_style
from search.kinds import kind_of
from search.report import figures
from search.report.charts import Chart, Scale, as_figure, labelled_scale
from search.report.figures import sweeps_of
from search.results import tables
from search.results.outcome import outcome_of
from tests.simulated import simulated_search
from tests.stand_in import scoring
from tests.toys import ROOT, run_here, write_study


def points(chart, mark):
    return [each for series in chart.series if series.mark == mark for each in series.points]


def all_plots(record):
    return figures.all_plots(outcome_of(record))


@pytest.fixture(scope="module")
def swept(toys, tmp_path_factory):
    root = tmp_path_factory.mktemp("swept")
    arms = {
        "one per class": {"domains.count": "classes"},
        "1 domain": {"domains.count": 1},
        "none": {"domains.count": 0},
    }
    return run_here(write_study(root / "study.yaml", toys, {"trial.train.epochs": 1}, arms=arms, seeds=3), root / "out")


def test_an_axis_shows_final_scores_alone_and_the_pruned_trials_below_them():
    record = simulated_search(20, 0, count=8.5, block=4, sampler="random")
    for trial in record.trials[1::2]:  # as if it had no effect in these
        del trial.params["domains.orth_weight"]
    weight, *_, block = all_plots(record)["effects"].charts
    dots, crosses = ({each.trial: each.y[0] for each in points(block, mark)} for mark in ("dots", "crosses"))
    assert dots == {trial.number: trial.score for trial in record.trials if trial.state == "complete"}
    assert crosses.keys() == {trial.number for trial in record.trials if trial.state == "pruned"}
    assert block.y.limits[0] < max(crosses.values()) < min(dots.values())
    assert sorted(each.trial for each in points(weight, "dots") + points(weight, "crosses")) == list(range(0, 20, 2))


def test_a_searchs_figures_say_that_they_show_one_seed_and_name_what_was_never_tried():
    record = simulated_search(3, 0, sampler="random", early_stopping="none")
    for trial, (count, block) in zip(record.trials, [(1, 1), (2, 2), (8, 11)], strict=True):
        trial.params |= {"domains.count": count, "cls.block": block, "domains.orth_weight": 0.1 * count}
    plot = all_plots(record)["effects"]
    weight, count, _, block = (chart.caption for chart in plot.charts)
    assert "one seed" in plot.note and block.startswith("Never tried: 3, 4, 5")
    assert (weight, count) == ("Never tried: values above 0.8.", "Never tried: 4, classes.")


def test_proxy_scores_and_full_ones_never_share_a_column(toys, tmp_path):
    def score(job):
        block, is_small = job.settings.cls.block, job.settings.backbone.image_size == 8
        return 90 + block if is_small else 70 - 5 * block

    changes = {"search.proxy": {"backbone.image_size": 8}, "search.sampler": "grid", "search.early_stopping": "none"}
    changes |= {"confirm.finalists": 2, "confirm.seeds": 1}
    with scoring(score):
        record = run_here(write_study(tmp_path / "a.yaml", toys, changes, space={"cls.block": [2, 3]}), tmp_path / "a")
    rows = list(csv.DictReader(as_csv(tables.every_trial(outcome_of(record))).splitlines()))
    assert [(row["score"][:1], row["proxy"][:1]) for row in rows] == [("6", "")] * 4 + [("5", "")] + [("", "9")] * 5


@pytest.mark.parametrize(
    "texts",
    [["1", "2", "4", "8", "16", "32", "classes"], ["cls+mean+std", "cls+mean", "prototypes"], [*map(str, range(300))]],
)
def test_tick_labels_do_not_overlap(texts):
    with figure_style():
        figure = as_figure(Chart(labelled_scale("", texts), Scale("score")))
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
    line, _, seeds = axes.collections
    assert line.get_segments()[0][:, 1] == pytest.approx(scores)
    assert sorted(seeds.get_offsets()[:, 1]) == sorted(trial.results["test"].score for trial in swept.trials)
    assert [text.get_text() for text in plots["curves"].legends[0].texts] == list(arms)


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
    found = {key: {label: len(arms) for label, arms in sweep.items()} for key, sweep in sweeps_of(record).items()}
    assert found == expected


def test_a_table_has_a_number_in_each_cell_and_marks_the_best(swept):
    shown = tables.all_tables(outcome_of(swept))
    markdown = markdown_table(shown["arms"].header, shown["arms"].cells)
    rows = list(csv.DictReader(as_csv(shown["arms"]).removeprefix("\ufeff").splitlines()))
    for row in rows:
        seeds = [seed.results["test"].accuracies for seed in kind_of(swept).candidates()[row["arm"]]]
        assert float(row["far 2-shot"]) == pytest.approx(np.mean([each["far"][2] for each in seeds]), abs=0.006)
        average = np.mean([each[target][1] for each in seeds for target in ("near", "far")])
        assert float(row["average 1-shot"]) == pytest.approx(average, abs=0.006)
        assert float(row["far 2-shot low"]) < float(row["far 2-shot"]) < float(row["far 2-shot high"])
        assert f"({row['far 2-shot low']} to {row['far 2-shot high']})" in markdown
    best = max(row["near 1-shot"] for row in rows)
    assert f"**{best}**" in markdown and rf"\boldmath {best}" in as_latex(shown["arms"])

    lows = [float(row["low"]) for row in csv.DictReader(as_csv(shown["contrasts"]).splitlines()) if row["low"]]
    assert lows == [round(each.low, 2) for each in swept.manifest.verdicts[0].comparisons if each.low] and min(lows) < 0
    assert f"${min(lows):.2f}$" in as_latex(shown["contrasts"])
