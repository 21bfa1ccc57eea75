"""MLflow's table of runs, in a real browser."""

from playwright.sync_api import expect

from search.kinds import kind_of

expect.set_options(timeout=90_000)


def open_runs(browser, address, script=""):
    page = browser.new_page(viewport={"width": 1536, "height": 800})
    page.set_default_timeout(90_000)
    page.add_init_script(script)
    page.goto(address)
    return page


def expect_winner(page, record, row=0):
    """Marked, with its scores and settings, and all on the first screen."""
    best = kind_of(record).best_trial()
    expect(page.locator(f'[row-index="{row}"]').get_by_role("link")).to_contain_text(f"★ {best.number} ")
    cells = {
        "metrics.`score`": f"{round(best.score, 2):g}",
        "metrics.`test_score`": f"{round(best.results['test'].score, 2):g}",
        "params.`domains.orth_weight`": str(best.settings.domains.orth_weight),
    }
    for column, text in cells.items():
        cell = page.locator(f'[row-index="{row}"] [col-id="{column}"]')
        expect(cell).to_have_text(text)
        expect(cell).to_be_in_viewport(ratio=0.9)
