"""Prints settings.md from the docstrings of the settings. `make docs` runs it, and a test checks the result."""

import json
from typing import Literal, get_args, get_origin

from cdcls import settings
from search.study import schema, space

SECTIONS = [
    ("Top level", "", schema.Study),
    ("A dataset: `source`, or one of `targets`", "", schema.TargetSpec),
    *((f"`trial.{name}`", f"{name}.", type(group)) for name, group in settings.TrialSettings() if group != {}),
    ("`trial.methods`", "methods.NAME.", settings.UserMethodSettings),
    ("`trial.losses`", "losses.NAME.", settings.LossSettings),
    ("`evaluation`", "", settings.EvaluationSettings),
    ("A range in `space`", "", space.Range),
    ("`search`", "", schema.SearchSettings),
    ("`confirm`", "", schema.ConfirmSettings),
    ("`resources`", "", schema.Resources),
]


def default_text(field):
    if field.is_required():
        return "required"
    if get_origin(field.annotation) is Literal:
        return ", ".join(
            f"**`{choice}`**" if choice == field.default else f"`{choice}`" for choice in get_args(field.annotation)
        )
    if field.default in (None, "", (), {}) or isinstance(field.default, settings.Settings):
        return ""
    return f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"


print("# Settings\n\nEvery key of a [study file](studies.md). Where there are choices, the default is in bold.")
print(
    "A dataset's keys are also options of `evaluate`, `predict` and `data check`: `label_column` is `--label-column`."
)
for title, prefix, model in SECTIONS:
    print(f"\n## {title}\n\n| Key | Default | Meaning |\n|---|---|---|")
    for name, field in model.model_fields.items():
        if field.description:
            print(
                f"| `{prefix}{field.alias or name}` | {default_text(field)} | {' '.join(field.description.split())} |"
            )
