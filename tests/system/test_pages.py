"""The report and MLflow's UI, in a real browser."""

import csv
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

import search.report.page
from search.kinds import kind_of
from search.record import Record, driver_lock
from search.report.refresher import ReportRefresher
from tests.toys import COMMAND, cli, command, mlflow_runs, run_here, wait_for, write_study

# Root may write anywhere, unless it gives up the right to.
BOUND_BY_PERMISSIONS = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
AWKWARD = ["<script>alert(1)</script>", "=1+1", "50% & a_b $x$ [c]|d"]

expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=path, args=[loopback_only])


def open_report(browser, path, width=1200, now=None):
    page, trouble = browser.new_page(viewport={"width": width, "height": 900}), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("dialog", trouble.append)
    page.on("request", lambda request: request.url.startswith(("data:", "file:")) or trouble.append(request.url))
    if now is not None:
        page.add_init_script(f"Date.now = () => {1000 * now}")
    page.goto(f"file://{path}")
    assert not trouble
    assert all(page.evaluate("[...document.images].map(image => image.naturalWidth > 200)"))
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


def test_the_report_gives_the_answer_and_links_to_its_files(browser, searched, tmp_path):
    path = Path(cli("report", searched.folder, "--out", tmp_path).out.strip())
    open_report(browser, path, width=380).close()
    page = open_report(browser, path)
    expect(page.locator("#answer")).to_contain_text("The winner is")
    expect(page.locator("#leaderboard tr.best td").first).to_have_text(str(kind_of(searched).best_trial().of))
    assert {"Paired differences", "What each axis does", "Parallel coordinates", "Learning curves"} <= set(
        page.evaluate("[...document.images].map(image => image.alt)")
    )
    linked = page.evaluate("[...document.links].map(link => link.getAttribute('href'))")
    assert {tmp_path / link for link in linked} == {tmp_path / "report", *(tmp_path / "report").iterdir()}
    for table, title, column in (("leaderboard", "λ", 6), ("comparisons", "95% low", 5)):
        page.locator(f"#{table}").get_by_role("button", name=title).click()
        cells = page.locator(f"#{table} tbody td:nth-child({column})").all_inner_texts()
        shown = [float(text.replace("−", "-")) for text in cells if text]
        assert shown == sorted(shown, reverse=True) and len(shown) > 3 and "-" not in "".join(cells)


def drawing_for_ever_once_told(told):
    def draw(record):
        while told.is_set():
            yield "plot", time.sleep(0.01)

    return draw


def test_the_page_follows_a_running_study_and_does_not_outlive_it(browser, searched, tmp_path, monkeypatch):
    monkeypatch.setattr(search.report.page, "HEARTBEAT", 0.2)
    monkeypatch.setattr(search.report.page, "draw", drawing_for_ever_once_told(told := threading.Event()))
    record, path = run_here(searched.manifest.study, tmp_path / "out", reports=0), tmp_path / "out/report.html"
    (tmp_path / "out/report").mkdir()
    (tmp_path / "out/report/old.csv").touch()
    with driver_lock(record.folder):
        record.manifest.state = record.trials[0].state = "running"
        record.save_manifest()
        (refresher := ReportRefresher(record.folder)).start()
        wait_for(path.exists)
        page = open_report(browser, path, now=0)
        expect(page.locator("#state")).to_have_text("in progress")
        record.save_trial(record.trials[0])
        expect(page.locator("#leaderboard")).to_contain_text("unfinished")  # by reloading itself
        page.close()
        told.set()
        refresher.trial_changed(0)
        time.sleep(1)
        refresher.finish(Record.open(record.folder), hurried=True)  # what a kill leaves, too
    assert "report" not in [thread.name for thread in threading.enumerate()]
    expect(open_report(browser, path, now=time.time() + 10).locator("#state")).to_contain_text("silent since")
    assert not any("running" in file.read_text() for file in [path, *(tmp_path / "out/report").iterdir()])
    assert not (tmp_path / "out/report/old.csv").exists()


def test_names_stay_text_everywhere(browser, toys, tmp_path):
    arms = {name: {"cls.block": block} for block, name in enumerate(AWKWARD, start=1)}
    targets = {"a@b (c)": str(toys.near), "a%b [c]": str(toys.far)}
    run_here(write_study(tmp_path / "study.yaml", toys, arms=arms, targets=targets, seeds=1), out := tmp_path / "out")
    assert (
        open_report(browser, cli("report", out).out.strip()).locator("#arms tbody td:first-child").all_inner_texts()
        == AWKWARD
    )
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


def test_a_read_only_study_is_reported_elsewhere(won, tmp_path):
    theirs = read_only_copy(won, tmp_path / "theirs")
    ended = command("report", theirs, prefix=BOUND_BY_PERMISSIONS, TMPDIR=str(tmp_path))
    assert "--out" in ended.stderr and ended.stdout.strip() == str(next(tmp_path.glob("cdcls-report-*/report.html")))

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


@contextmanager
def mlflow_server(folder, port):
    arguments = [
        "--host=127.0.0.1",
        f"--port={port}",
        "--workers=1",
        f"--backend-store-uri=sqlite:///{folder}/mlflow.db",
    ]
    with subprocess.Popen(
        ["env", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false", sys.executable, "-m", "mlflow", "server", *arguments],
        cwd=folder,
    ) as server:
        try:
            wait_for(lambda: answers(port))
            yield psutil.Process(server.pid)
        finally:
            for process in [*psutil.Process(server.pid).children(recursive=True), server]:
                process.kill()


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def open_runs(browser, address, script=""):
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.set_default_timeout(90_000)
    page.add_init_script(script)
    page.goto(address)
    return page


def expect_winner(page, record, row=0):
    """Marked, with its scores and settings, and all on the first screen."""
    best = kind_of(record).best_trial()
    expect(page.locator(f'[row-index="{row}"]').get_by_role("link")).to_have_text(
        f"★ {best.number} {best.name} seed 1000"
    )
    cells = {
        "metrics.`score`": f"{round(best.score, 2):g}",
        "metrics.`test_score`": f"{round(best.results['test'].score, 2):g}",
        "params.`domains.orth_weight`": str(best.settings.domains.orth_weight),
    }
    for column, text in cells.items():
        cell = page.locator(f'[row-index="{row}"] [col-id="{column}"]')
        expect(cell).to_have_text(text)
        expect(cell).to_be_in_viewport(ratio=0.9)


def use_the_winner(page, record, toys, tmp_path):
    """Read the answer, download the model, and go back to the table."""
    page.get_by_role("link", name="★").click()
    expect(page.get_by_text(f"The winner is trial {kind_of(record).best_trial().of} (")).to_be_in_viewport()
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
        tested = cli("status", won.folder).out.partition(" on the test images.")[0].split()[-1]
        expect(page.locator('[row-index="1"]').get_by_role("link")).to_have_text(f"won: {tested} on test, 2 seeds")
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


def test_a_server_that_is_down_or_hangs_holds_nothing_up_and_then_shows_the_winner(
    browser, toys, won, tmp_path, monkeypatch
):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    uri, out = f"http://user:s3cret-word@127.0.0.1:{port}", tmp_path / "out"
    train = ["train", write_study(tmp_path / "study.yaml", toys, {"trial.domains.count": 2}, space=None), "--out", out]
    down = command(*train, MLFLOW_TRACKING_URI=uri)  # in a process of its own, to see all that libraries print
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert "MLflow is behind" in down.stderr and "finished" in down.stdout
    with mlflow_server(tmp_path, port) as server:
        frozen = server.children(recursive=True)
        for process in frozen:
            process.suspend()
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        hung = cli(*train)
        assert "MLflow is behind" in hung.err
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
        for process in frozen:
            process.resume()
        up = cli(*train)
        client, parent, runs = mlflow_runs(uri=uri)
        assert [run.info.status for run in [parent, *runs]] == ["FINISHED"] * 3
        assert len(client.get_metric_history(runs[1].info.run_id, "loss/total")) == 3
        assert "export/MLmodel" in {file.path for file in client.list_artifacts(parent.info.run_id, "export")}

        link = cli("ui", shutil.copytree(won.folder, tmp_path / "won"))
        as_if_remote = "localStorage['mlflow.assistant.fab.autoOpenedOnFirstLoad_v1'] = true"  # its panel stays shut
        page = open_runs(browser, link.out.strip(), as_if_remote)
        page.get_by_role("button", name=link.err.split('"')[1]).click()
        expect_winner(page, won)
        use_the_winner(page, won, toys, tmp_path)
        page.reload()
        expect_winner(page, won)
        page.close()
    assert "s3cret" not in str([down.stdout, down.stderr, hung, up, link])
    assert not any(b"s3cret" in path.read_bytes() for path in out.rglob("*") if path.is_file())
