"""The report and MLflow's UI, in a real browser."""

import csv
import itertools
import os
import re
import shlex
import shutil
import signal
import socket
import statistics
import subprocess
import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
from playwright.sync_api import expect

import search.report.page
from cdcls.model import Export
from search.kinds import kind_of
from search.launch import driver
from search.launch.driver import drive
from search.record import Record, driver_lock, ranking
from search.report.page import ReportRefresher
from search.schedule.coordinator import Coordinator
from tests.system.mlflow_page import expect_winner, open_runs
from tests.toys import COMMAND, cli, run_here, wait_for, without_ray, write_study

# Root may write anywhere, unless it gives up the right to.
BOUND_BY_PERMISSIONS = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
AWKWARD = ["<script>alert(1)</script>", "=1+1", "50% & a_b $x$ [c]|d"]

expect.set_options(timeout=90_000)


def open_report(browser, path, width=1200):
    """The page, with every chart drawn. A missing file is no trouble: the page looks for news that may not be there."""
    page = browser.new_page(viewport={"width": width, "height": 900})
    page.trouble = []
    page.on("console", lambda message: "ERR_FILE_NOT_FOUND" in message.text or page.trouble.append(message.text))
    page.on("pageerror", lambda error: page.trouble.append(error))
    page.on("dialog", lambda dialog: page.trouble.append(dialog))
    page.on("request", lambda request: request.url.startswith(("data:", "file:")) or page.trouble.append(request.url))
    page.goto(f"file://{path}")
    for chart in page.locator("main .chart").all():
        chart.evaluate("box => box.scrollIntoView()")
        expect(chart.locator(".trace").first).to_be_attached()
    assert not page.trouble
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


@pytest.fixture(scope="module")
def report(searched, tmp_path_factory):
    return Path(cli("report", searched.folder, "--out", tmp_path_factory.mktemp("report")).out.strip())


def column(page, table, title):
    """The cells of a column, in the rows that are shown."""
    place = 1 + page.locator(f"#{table} th").all_inner_texts().index(title)
    return page.locator(f"#{table} tbody tr:not([hidden]) td:nth-child({place})").all_text_contents()


def point_at(page, chart, x, y):
    """Move the mouse to these values in a chart."""
    (box := page.locator(f"#{chart}")).scroll_into_view_if_needed()
    (left, right), (bottom, top) = box.evaluate("box => [box.layout.xaxis.range, box.layout.yaxis.range]")
    area = box.locator(".nsewdrag").bounding_box()
    across, down = (x - left) / (right - left), (top - y) / (top - bottom)
    page.mouse.move(area["x"] + across * area["width"], area["y"] + down * area["height"])


def test_the_report_opens_with_the_sentences_of_status_and_links_to_its_files(browser, searched, report):
    page, status = open_report(browser, report, width=380), search.status(searched.folder)
    expect(page.locator("#answer h2")).to_have_text(["Best model", "By target", "Best settings"])
    expect(page.locator("#answer p").first).to_contain_text(f"trial {status['best']}: ")
    expect(page.locator("#answer div").last.locator("p").first).to_contain_text(
        status["best_settings"].replace("-", " ")
    )
    printed = " ".join(cli("status", searched.folder, "--all").out.replace("`", "").split())
    sentences = page.locator("#answer p, #details li").all_text_contents()
    assert len(sentences) > 8 and all(text in printed for text in sentences)
    stated = status["best_model"]["targets"]["near"]["1"]
    expect(page.locator("#models tbody td").nth(3)).to_have_text(
        "{accuracy:.2f} ({low:.1f} to {high:.1f})".format_map(stated)
    )

    linked = page.evaluate("[...document.querySelectorAll('main a')].map(link => link.getAttribute('href'))")
    files = report.with_suffix("")
    assert {report.parent / link for link in linked} == {files, *files.iterdir()} - {files / "live"}
    page.close()


def test_a_trial_can_be_followed_from_its_curve_to_its_export(browser, searched, report, tmp_path, monkeypatch):
    page = open_report(browser, shutil.copy(report, tmp_path / "alone.html"))
    drawn = [each for each in searched.trials if each.kind != "confirm" and {1, 3} <= each.scores.keys()]
    halfway = {each.number: (each.scores[1] + each.scores[3]) / 2 for each in drawn}

    def room(trial):
        return min(abs(halfway[trial.number] - score) for number, score in halfway.items() if number != trial.number)

    trial = max(drawn, key=room)
    point_at(page, "curves-chart-0", 2, halfway[trial.number])  # no score was taken at this epoch
    expect(page.locator(".hovertext tspan tspan").first).to_have_text(re.compile(rf"^Trial {trial.number}\b"))
    page.mouse.down()
    page.mouse.up()
    panel = page.locator("#trial")
    expect(panel.locator(".fate")).to_contain_text(f"finished with {trial.score:.2f}")
    settings = dict(row.split("\t") for row in panel.locator("> table tr").all_inner_texts())
    assert {name: settings[name] for name in trial.params} == {name: str(value) for name, value in trial.params.items()}
    curve = panel.locator(".chart").first.evaluate("box => box.data[1].y")
    assert curve == pytest.approx(list(trial.scores.values()), abs=0.001)
    marked = "box => box.data.at(-1).marker.color === CHOSEN && box.data.at(-1).customdata"
    assert wait_for(lambda: page.locator("#curves-chart-0").evaluate(marked)) == [trial.number]
    expect(page.locator("tr.chosen td").first).to_have_text(str(trial.number))

    pruned = next(each for each in searched.trials if each.state == "pruned")
    monkeypatch.chdir(tmp_path)
    (tmp_path / searched.folder.name).symlink_to(searched.folder)
    for each, fate in ((kind_of(searched).best_trial(), "best model"), (pruned, "stopped early")):
        page.locator(f'tr[data-trial="{each.number}"]').click()
        expect(panel.locator(".fate")).to_contain_text(fate)
        with without_ray():
            for line in panel.locator(".command").inner_text().split(" && "):
                printed = cli(*shlex.split(line)[1:]).out
        without_paths = {"backbone": {"name"}}
        assert Export.open(Path(printed.strip())).settings.model_dump(
            exclude=without_paths
        ) == each.settings.model_dump(exclude=without_paths)
    page.reload()
    expect(panel.locator("h2")).to_have_text(f"Trial {pruned.number}")
    assert not page.trouble
    page.close()


def test_the_table_has_every_trial_and_sorts_and_filters(browser, searched, report):
    page = open_report(browser, report)
    assert sorted(map(int, column(page, "trials", "trial"))) == list(range(len(searched.trials)))
    assert page.locator("#trials-grid").evaluate("box => box.scrollHeight === box.clientHeight")
    for table, title in (("trials", "λ"), ("trials", "lr_scale"), ("comparisons", "low")):
        page.locator(f"#{table}").get_by_role("button", name=title, exact=True).click()
        shown = [float(text) for text in column(page, table, title) if text]
        assert shown == sorted(shown, reverse=True) and len(shown) > 3

    limit = round(statistics.median(trial.score for trial in ranking.ranked(searched.trials)), 2) - 0.005
    for query, holds in {
        "PRUNED": lambda trial: trial.state == "pruned",
        "kind = search cls.block=2": lambda trial: trial.kind == "search" and trial.params["cls.block"] == 2,
        f"score>{limit}": lambda trial: trial.state == "complete" and trial.score > limit,
        "kind!=search": lambda trial: trial.kind != "search",
        "": lambda trial: True,
    }.items():
        page.get_by_label("Filter the trials").fill(query)
        expected = [trial.number for trial in searched.trials if holds(trial)]
        assert sorted(map(int, column(page, "trials", "trial"))) == expected and expected
    page.get_by_label("Filter the trials").fill("scor>1")
    expect(page.locator("#filter-count")).to_contain_text("No column is called “scor”. Choose from: trial, name")
    page.close()


@pytest.fixture
def quick_heartbeat(monkeypatch):
    monkeypatch.setattr(search.report.page, "HEARTBEAT", 0.4)


def search_here(*arguments, after_reports=(), status=0):
    """`cdcls search` with its report, but without Ray or MLflow. It calls a function after so many reports."""
    handle_report, count, calls = Coordinator.handle_report, itertools.count(1), dict(after_reports)

    def handle(*report):
        result = handle_report(*report)
        calls.get(next(count), lambda: None)()
        return result

    without_ray_or_mlflow = patch.multiple(driver, drive=partial(drive, ray=False), Tracker=Mock())
    with patch.object(Coordinator, "handle_report", handle), without_ray_or_mlflow:
        cli("search", *arguments, status=status)


@pytest.mark.usefixtures("without_pdfs")
def test_an_open_page_follows_an_interrupt_and_an_extension(browser, toys, tmp_path, quick_heartbeat, monkeypatch):
    monkeypatch.setattr(search.report.page, "_REST", 1)
    changes = {"search.trials": 2, "search.early_stopping": "none", "trial.train.epochs": 2}
    study = write_study(tmp_path / "study.yaml", toys, changes, space={"train.lr": {"low": 0.01, "high": 0.1}})
    out, pages = tmp_path / "out", []
    monkeypatch.chdir(tmp_path)

    def read_and_interrupt():
        wait_for((out / "report.html").exists)
        pages.append(page := open_report(browser, out / "report.html"))
        expect(page.locator("#state")).to_have_text("in progress")
        expect(page.locator("#answer")).to_contain_text("Best so far")
        page.evaluate("window.neverReloaded = true")
        page.locator("#trials").get_by_role("button", name="trial", exact=True).click()
        page.locator('tr[data-trial="1"]').click()
        page.locator("#study summary").click()
        page.get_by_label("Filter the trials").fill("complete")
        page.evaluate("document.getElementById('reproduce').scrollIntoView()")
        signal.raise_signal(signal.SIGINT)

    def expect_the_record_and_the_readers_place(state):
        (page,), record = pages, Record.open(out)
        expect(page.locator("#state")).to_have_text(state)
        complete = [trial.number for trial in record.trials if trial.state == "complete"]
        assert [*map(int, column(page, "trials", "trial"))] == complete[::-1]
        assert page.evaluate("window.neverReloaded && document.activeElement.id") == "filter"
        assert page.locator("#reproduce").bounding_box()["y"] == pytest.approx(0, abs=2)
        expect(page.locator("#study pre")).to_be_visible()
        expect(page.locator("#trial h2")).to_have_text("Trial 1: paper")
        assert not page.trouble

    search_here(study, "--out", out, after_reports={5: read_and_interrupt}, status=130)
    expect_the_record_and_the_readers_place("interrupted")
    (page,) = pages
    in_progress = {1: lambda: expect(page.locator("#state")).to_have_text("in progress")}
    search_here(*shlex.split(page.locator("#next pre").inner_text())[2:], after_reports=in_progress)
    expect_the_record_and_the_readers_place("finished")
    result = page.locator("#answer div").first.inner_text()
    assert "on the test images" in result

    def expect_the_last_result():
        expect(page.locator("#answer")).to_contain_text("This is its last result")
        assert page.locator("#answer div").first.inner_text() == result

    search_on = page.locator("#next pre", has_text="search.trials").inner_text()
    search_here(*shlex.split(search_on)[2:], after_reports={1: expect_the_last_result})
    expect_the_record_and_the_readers_place("finished")
    page.locator("#curves").scroll_into_view_if_needed()
    searched = {trial.number for trial in ranking.trials_of_kind(Record.open(out), "search")}
    drawn = "box => box.data?.flatMap(trace => trace.customdata) ?? []"
    assert len(searched) == 4 and wait_for(lambda: searched <= set(page.locator("#curves-chart-0").evaluate(drawn)))
    page.close()


def test_a_page_keeps_the_time_of_its_content_and_does_not_outlive_its_study(
    browser, searched, tmp_path, quick_heartbeat
):
    record, path = run_here(searched.manifest.study, tmp_path / "out", reports=0), tmp_path / "out/report.html"
    (tmp_path / "out/report/live").mkdir(parents=True)
    (tmp_path / "out/report/old.csv").touch()
    (tmp_path / "out/report/live/files.txt").write_text("old.csv")
    with driver_lock(record.folder):
        record.manifest.state = record.trials[0].state = "running"
        record.save_manifest()
        record.save_trial(record.trials[0])
        (refresher := ReportRefresher(record.folder)).start()
        wait_for(path.exists)
        page = open_report(browser, path)
        written = page.locator("#read-at").inner_text()
        time.sleep(1.5)  # the page itself is now too old to count as a sign of life
        expect(page.locator("#state")).to_have_text("in progress")
        expect(page.locator("#read-at")).to_have_text(written)
        refresher.finish(Record.open(record.folder), hurried=True)  # what a kill leaves, too
    assert "report" not in [thread.name for thread in threading.enumerate()]
    expect(page.locator("#state")).to_contain_text("silent since")
    assert "running" not in page.locator("main").inner_text()
    assert not any("running" in file.read_text() for file in (tmp_path / "out/report").glob("*.*"))
    assert not (tmp_path / "out/report/old.csv").exists()
    page.close()


def test_names_stay_text_everywhere(browser, toys, tmp_path):
    arms = {name: {"cls.block": block} for block, name in enumerate(AWKWARD, start=1)}
    targets = {"a@b (c)": str(toys.near), "a%b [c]": str(toys.far)}
    study = write_study(tmp_path / "study.yaml", toys, {"trial.train.epochs": 1}, arms=arms, targets=targets, seeds=1)
    run_here(study, out := tmp_path / "out")
    page = open_report(browser, cli("report", out).out.strip())
    assert column(page, "arms", "arm") == column(page, "arm-settings", "arm") == AWKWARD
    assert page.locator("#curves .legendtext").all_text_contents() == AWKWARD
    page.locator('tr[data-trial="1"]').click()
    expect(page.locator("#trial h2")).to_contain_text(Record.open(out).trials[1].name)
    assert not page.trouble
    page.close()
    assert [row[0] for row in csv.reader((out / "report/arms.csv").read_text("utf-8-sig").splitlines())] == [
        "arm",
        AWKWARD[0],
        "'=1+1",
        AWKWARD[2],
    ]
    assert r"\<script\>" in (out / "report/arms.md").read_text()
    cli("export", out, "--out", tmp_path / "model", "--register", "it's mine")  # MLflow takes them too
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    body = "".join(rf"\input{{{path.stem}}}\par" for path in (out / "report").glob("*.tex"))
    for packages in ("booktabs", "booktabs,graphicx"):
        (out / "report/paper.tex").write_text(
            rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}{body}\end{{document}}"
        )
        compiled = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=out / "report", capture_output=True)
        assert compiled.returncode == 0
    assert b"Overfull" not in compiled.stdout


def read_only_copy(record, folder):
    shutil.copytree(record.folder, folder)
    subprocess.run(["chmod", "-R", "a-w", folder], check=True)
    assert subprocess.run([*BOUND_BY_PERMISSIONS, "touch", folder / "new"], capture_output=True).returncode
    return folder


def test_a_read_only_study_is_reported_elsewhere(won, tmp_path, monkeypatch, without_pdfs):
    theirs = read_only_copy(won, tmp_path / "theirs")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with patch("search.cli.results.is_writable", lambda *_: False):  # root may write there. The UI's test gives that up
        ended = cli("report", theirs)
    assert "--out" in ended.err and ended.out.strip() == str(next(tmp_path.glob("cdcls-report-*/report.html")))

    (tmp_path / "report").mkdir()
    (tmp_path / "report/thesis.tex").touch()
    assert "Choose another --out" in cli("report", theirs, "--out", tmp_path, status=2).err
    assert cli("report", theirs, "--out", tmp_path / "mine.html").out.strip() == str(tmp_path / "mine.html")
    assert (tmp_path / "mine/leaderboard.csv").exists() and (tmp_path / "report/thesis.tex").exists()


@contextmanager
def cdcls_ui(*folders):
    """Its address, on a port that was busy."""
    with socket.create_server(("127.0.0.1", 0)) as running:
        port = running.getsockname()[1]
        arguments = [*BOUND_BY_PERMISSIONS, *COMMAND, "ui", *folders, "--port", str(port)]
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
            try:
                yield server.stdout.readline() or pytest.fail(server.stderr.read())
            finally:
                server.send_signal(signal.SIGINT)
            notices = server.communicate(timeout=60)[1]
    assert f"Port {port} is busy" in notices and "ssh -N -L" in notices
    assert "Traceback" not in notices and "Warning" not in notices


def use_the_winner(page, record, toys, tmp_path):
    """Read the answer, download the model, and go back to the table."""
    page.get_by_role("link", name="★").click()
    expect(page.get_by_text(f"Best model: trial {kind_of(record).best_trial().number}: ")).to_be_in_viewport()
    expect(page.get_by_text(f"Best settings: trial {kind_of(record).best_seeds()[0].of} (")).to_be_attached()
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("model.zip").first.click()
    with page.expect_download() as started:
        page.locator('button[data-component-id*="artifactview"]').click()  # an icon without a name
    started.value.save_as(model := tmp_path / started.value.suggested_filename)
    evaluated = cli("evaluate", model, "--data", toys.near, "--data", toys.far, "--json").json()
    assert evaluated["accuracy"] == pytest.approx(kind_of(record).best_trial().results["test"].score, abs=0.2)
    assert "class0" in cli("predict", model, next(toys.near.glob("class0/*")), "--support", toys.near).out
    while "/runs/" in page.url:
        page.go_back()


def test_the_ui_opens_on_the_winner_and_keeps_its_columns(browser, toys, won, tmp_path):
    with cdcls_ui(shutil.copytree(won.folder, tmp_path / "out")) as address:
        page = open_runs(browser, address.partition("#")[0])
        expect_winner(page, won)
        assert page.url.startswith(address.strip())
        status = search.status(won.folder)
        study = page.locator('[row-index="1"]')
        expect(study.get_by_role("link")).to_have_text(f"won: {status['best_model']['accuracy']:.2f} on test")
        expect(study.locator('[col-id="tags.`result`"]')).to_contain_text(f"best settings: {status['best_settings']}")
        use_the_winner(page, won, toys, tmp_path)
        expect_winner(page, won)
        page.reload()
        expect_winner(page, won)
        page.close()


def test_the_ui_shows_several_studies_even_if_they_are_read_only(browser, won, tmp_path):
    with cdcls_ui(read_only_copy(won, tmp_path / "a"), read_only_copy(won, tmp_path / "b")) as address:
        page = open_runs(browser, address)
        for row in (0, 1):
            expect_winner(page, won, row)
        expect(page.get_by_text(f"{2 * len(won.trials) + 2} matching runs")).to_be_visible()
        assert sorted(
            page.locator('[row-index="0"], [row-index="1"]').locator('[col-id="tags.`study`"]').all_inner_texts()
        ) == ["a", "b"]
        page.close()
