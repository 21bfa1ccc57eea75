import re
import subprocess
import sys

import pytest

from tests.toys import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_settings_page_is_current():
    printed = subprocess.run(
        [sys.executable, ROOT / "docs/settings.py"], capture_output=True, encoding="utf-8", check=True
    )
    assert printed.stdout == (ROOT / "docs/settings.md").read_text("utf-8"), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
