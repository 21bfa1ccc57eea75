"""The report's figures, and the one of them that shows the verdict."""

from cdcls.plotting import GREEN, GREY, RED
from search.kinds import kind_of
from search.record import Record, ranking
from search.report.axis_figures import axis_plots
from search.report.charts import Plot, interval_chart
from search.report.curves import arm_curves, trial_curves
from search.report.search_figures import compute_plot, parallel_plot, proxy_plot, rungs_plot
from search.report.sweeps import sweep_plot
from search.results.tables import distinct_comparisons
from search.wording.sentences import coverage_text, level_text


def all_plots(record: Record) -> dict[str, Plot]:
    """The study's plots that have a chart, the most telling first."""
    plots = {"differences": _differences(record)}
    if ranking.trials_of_kind(record, "arm"):
        plots |= {"sweep": sweep_plot(record), "curves": arm_curves(record)}
    else:
        plots |= axis_plots(record)
        plots |= {
            "curves": trial_curves(record),
            "rungs": rungs_plot(record),
            "proxy": proxy_plot(record),
            "parallel": parallel_plot(record),
            "compute": compute_plot(record),
        }
    return {name: plot for name, plot in plots.items() if plot.charts}


def _differences(record: Record) -> Plot:
    title = "How large each lead is"
    shown = [each for each in distinct_comparisons(record) if each.target is None]
    if not shown:
        return Plot(title, "", [])
    colours = {"better": GREEN, "worse": RED}
    rows = [
        (f"{each.name} − {each.against}", each.difference, each.low, each.high, colours.get(each.verdict, GREY))
        for each in shown
    ]
    covered = coverage_text(kind_of(record).current_verdict())
    note = (
        f"A bar is a {level_text(shown[0])} interval, which covers {covered}. "
        "A grey one includes zero, so either side could be the better."
    )
    return Plot(title, note, [interval_chart("difference in test accuracy (points)", rows, 6.4)])
