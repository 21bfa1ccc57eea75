"""The report and MLflow's UI, in a real browser."""

import csv
import shutil
import signal
import socket
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

import search
from search.schedule import ranking
from tests.toys import COMMAND, cli, run_here, write_study

AWKWARD = ["<script>alert(1)</script>", "=1+1", "50% & a_b $x$ [c]|d"]


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=path, args=[loopback_only])


def open_report(browser, folder, width=1200):
    page, trouble = browser.new_page(viewport={"width": width, "height": 900}), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("dialog", trouble.append)
    page.on("request", lambda request: request.url.startswith(("data:", "file:")) or trouble.append(request.url))
    page.goto(f"file://{cli('report', folder).out.strip()}")
    assert not trouble
    assert all(page.evaluate("[...document.images].map(image => image.naturalWidth > 200)"))
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


@pytest.mark.parametrize("width", [1200, 380])
def test_the_report_gives_the_answer_and_draws_its_plots(browser, searched, tmp_path, width):
    shutil.copytree(searched.folder, tmp_path / "out")
    page = open_report(browser, tmp_path / "out", width)
    expect(page.locator("#answer")).to_contain_text("The winner is")
    expect(page.locator("tr.best td").first).to_have_text(str(ranking.best_trial(searched).of))
    assert {"Paired differences", "Parallel coordinates", "Learning curves", "Importances"} <= set(
        page.evaluate("[...document.images].map(image => image.alt)")
    )
    page.locator("#leaderboard").get_by_role("button", name="λ").click()
    shown = [float(text) for text in page.locator("#leaderboard td:nth-child(6)").all_inner_texts()]
    assert shown == sorted(shown, reverse=True) and len(shown) == 17


@pytest.mark.parametrize("reports", [0, 14])
def test_the_report_works_on_an_interrupted_study(browser, searched, tmp_path, reports):
    run_here(searched.head.study, tmp_path / "out", reports=reports)
    expect(open_report(browser, tmp_path / "out").locator("#answer")).to_contain_text(
        "Best so far" if reports else "No trial has"
    )


def test_names_stay_text_everywhere(browser, toys, tmp_path):
    arms = {name: {"cls.block": block} for block, name in enumerate(AWKWARD, start=1)}
    targets = {"a@b (c)": str(toys.near), "a%b [c]": str(toys.far)}
    run_here(write_study(tmp_path / "study.yaml", toys, arms=arms, targets=targets, seeds=1), out := tmp_path / "out")
    assert open_report(browser, out).locator("#arms td:first-child").all_inner_texts() == AWKWARD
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
    body = r"\input{arms}\par\input{comparisons}\par\input{leaderboard}\par\includegraphics{differences}"
    (out / "report/paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{body}\end{{document}}"
    )
    assert (
        subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=out / "report", capture_output=True).returncode == 0
    )


def test_the_ui_opens_on_the_trials_of_a_copied_study_even_if_its_port_is_busy(browser, searched, tmp_path):
    shutil.copytree(searched.folder, out := tmp_path / "out")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        with subprocess.Popen(
            [*COMMAND, "ui", out, "--port", str(port)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as server:
            try:
                page = browser.new_page(viewport={"width": 1700, "height": 1300})
                page.goto(server.stdout.readline())
                best = searched.trials[search.status(out)["best"]]
                expect(page.get_by_role("link", name=f"{best.number} {best.name} seed")).to_be_visible(timeout=90_000)
                expect(page.get_by_role("columnheader", name="cls.block").first).to_be_visible()
            finally:
                server.send_signal(signal.SIGINT)
            notices = server.communicate(timeout=60)[1]
    assert f"Port {port} is busy" in notices and "ssh -N -L" in notices and "Traceback" not in notices
