"""The report's filter, its panel and its news, in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect

from search.report.page import write_report
from tests.stand_in import scoring
from tests.toys import run_here, write_study

expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def studies(toys, tmp_path_factory):
    """A search with tuning and a pruned trial, and an ablation."""
    root = tmp_path_factory.mktemp("scripts")
    changes, arms = {"search.sampler": "grid", "search.first_rung": 1}, {"λ = 0": {}, "λ = 1": {"cls.block": 2}}
    search = write_study(root / "a.yaml", toys, changes, space={"cls.block": [2, 3]}, tune={"features.blocks": ["all"]})
    with scoring(lambda job: 89.84 - job.settings.cls.block):
        ablation = run_here(write_study(root / "b.yaml", toys, arms=arms, seeds=1), root / "ablation")
        return run_here(search, root / "search"), ablation


def opened(browser, path, **options):
    page = browser.new_page(**options)
    page.goto(f"file://{path}")
    return page


def names(page):
    return page.locator("#trials tbody tr:not([hidden]) td:nth-child(2)").all_text_contents()


def test_the_filter_understands_what_people_type_or_says_why_not(browser, studies, tmp_path):
    page = opened(browser, write_report(studies[1], tmp_path / "report.html", pdfs=False))
    for query in (
        "score==88.84",
        'name="λ = 0"',
        "name == 'λ = 0'",
        "“λ = 0”",
        "score ≥ 88 and kind<>search",
        "test=88.84",
    ):
        page.get_by_label("Filter the trials").fill(query)
        assert names(page) == ["λ = 0"], query
    for query, reason in {
        "score>88,5": "“88,5” is no number",
        "score>>88": "“>>” is no test",
        "complete or pruned": "“or” cannot be used",
        "complete score=88.8": "0 of 2 shown: no trial has score=88.8",
    }.items():
        page.get_by_label("Filter the trials").fill(query)
        expect(page.locator("#filter-count")).to_contain_text(reason)
    page.close()


def test_on_a_phone_the_panel_leaves_the_chart_in_view_and_closes(browser, studies, tmp_path):
    path = write_report(studies[0], tmp_path / "report.html", pdfs=False)
    page = opened(browser, path, viewport={"width": 375, "height": 667})
    chart, panel = page.locator("#curves-chart-0"), page.locator("#trial")
    chart.evaluate("box => box.scrollIntoView(false)")
    expect(chart.locator(".trace").first).to_be_attached()
    (pruned,) = [trial for trial in studies[0].trials if trial.state == "pruned"]
    lowest = max((dot.bounding_box() for dot in chart.locator(".trace .point").all()), key=lambda dot: dot["y"])
    page.mouse.move(lowest["x"] + lowest["width"] / 2, lowest["y"] + lowest["height"] / 2)
    expect(page.locator(".hovertext")).to_be_visible()
    page.mouse.down()
    page.mouse.up()
    expect(panel.locator("h2")).to_have_text(f"Trial {pruned.number}")
    box = chart.bounding_box()
    assert box["y"] >= 0 and box["y"] + box["height"] <= panel.bounding_box()["y"] + 1

    assert "features.blocks\ttuned" in panel.locator("> table").inner_text()
    fixed = panel.locator("details").text_content()
    assert "train.lr" in fixed and "features.blocks" not in fixed and "cls.block" not in fixed
    panel.evaluate("panel => panel.scrollTop = panel.scrollHeight")
    expect(panel.get_by_role("button", name="Close")).to_be_in_viewport(ratio=1)
    panel.get_by_role("button", name="Close").click()
    expect(panel).to_be_hidden()
    page.close()


def test_an_open_page_shows_the_study_that_replaced_its_own(browser, studies, tmp_path, monkeypatch):
    monkeypatch.setattr("search.report.page.HEARTBEAT", 1.5)
    path = write_report(studies[0], tmp_path / "a report.html", pdfs=False)
    page, kept = opened(browser, f"{path}#trial-3"), opened(browser, shutil.copy(path, tmp_path / "kept.html"))
    write_report(studies[1], path, pdfs=False)
    expect(page).to_have_title("ablation · cdcls")
    assert names(page) == ["λ = 0", "λ = 1"] and page.locator("#trial").is_hidden()
    assert kept.locator("h1").inner_text() == "search"
    page.close()
    kept.close()
