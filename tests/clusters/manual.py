"""The commands of docs/clusters.md, so that the tests run what users are told to."""

import re

from tests.toys import ROOT


def documented(fragment, replacements=None, section=""):
    """The first command that has this fragment, from the section's heading on."""
    page = (ROOT / "docs/clusters.md").read_text("utf-8")
    blocks = re.findall(r"```sh\n(.*?)```", page[page.index(f"# {section}") :], re.DOTALL)
    commands = "".join(blocks).replace("\\\n", "").splitlines()
    command = next(command for command in commands if fragment in command and not command.startswith("#"))
    return filled(command.partition("  #")[0], replacements or {})


def filled(text, replacements):
    for old, new in replacements.items():
        text = text.replace(old, str(new))
    return text
