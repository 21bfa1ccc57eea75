"""Writes the pages of reference/ from the code. `make docs` runs it, and a test checks that they are current."""

import inspect
import json
import re
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer

import cdcls
import search
from cdcls import settings
from search.cli import application
from search.study import schema, space

FOLDER = Path(__file__).parent / "reference"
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


def one_line(text):
    return " ".join(text.split()).replace("|", r"\|")


def settings_page():
    yield "# Settings\n\nEvery key of a [study file](../studies.md). Where there are choices, the default is in bold."
    yield "A dataset's keys are also options of the commands that read one: `label_column` is `--label-column`."
    for title, prefix, model in SECTIONS:
        yield f"\n## {title}\n\n| Key | Default | Meaning |\n|---|---|---|"
        for name, field in model.model_fields.items():
            if field.description:
                yield f"| `{prefix}{field.alias or name}` | {default_text(field)} | {one_line(field.description)} |"


def commands_page():
    yield "# Commands\n\nEvery command, as its `--help` describes it. [JSON](json.md) has what `--json` prints."
    yield "Results go to standard output. Progress, notes and errors go to standard error."
    yield "The exit status is 0 for success, 1 for a failure, 2 for bad input and 130 after an interrupt."
    yield from command_sections(typer.main.get_command(application()), "cdcls")


def command_sections(group, prefix):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from command_sections(command, f"{prefix} {name}")
            continue
        yield f"\n## `{prefix} {name}`\n\n{inspect.cleandoc(command.help)}"
        yield "\n| Argument | Default | Meaning |\n|---|---|---|"
        for parameter in command.params:
            if not parameter.hidden:
                yield parameter_row(parameter)


def parameter_row(parameter):
    is_option = parameter.param_type_name == "option"
    name = ", ".join(parameter.opts + parameter.secondary_opts) if is_option else parameter.name.upper()
    has_default = parameter.default is not None and parameter.default is not False
    default = f"`{parameter.default}`" if has_default else ""
    return f"| `{name}` | {'required' if parameter.required else default} | {one_line(parameter.help or '')} |"


def python_page():
    yield "# Python\n\nThe public interface. Names that are not listed here may change."
    for package in (search, cdcls):
        for name in package.__all__:
            if callable(thing := getattr(package, name)):
                yield from describe(thing, f"{package.__name__}.{name}", "##")


def describe(thing, name, heading):
    """A heading with the call, then the docstring. A class is followed by its documented public methods."""
    yield f"\n{heading} `{name}{call_text(thing)}`\n\n{inspect.getdoc(thing)}"
    if inspect.isclass(thing):
        for member_name, member in inspect.getmembers(thing, inspect.isfunction):
            owner = member.__qualname__.partition(".")[0]
            is_ours = member.__module__.startswith(("cdcls", "search"))
            is_listed_elsewhere = owner != thing.__name__ and owner in cdcls.__all__
            if is_ours and member.__doc__ and not member_name.startswith("_") and not is_listed_elsewhere:
                yield from describe(member, f"{thing.__name__}.{member_name}", "###")


def call_text(thing):
    """The parameters with their defaults. A class that users subclass or only catch has none."""
    if inspect.isclass(thing) and "__init__" not in vars(thing) and not hasattr(thing, "_fields"):
        return ""
    parameters = inspect.signature(thing).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return re.sub(r"=<[^>]*>", "=…", str(inspect.Signature(plain)))


def pages():
    written = {"settings.md": settings_page(), "commands.md": commands_page(), "python.md": python_page()}
    return {FOLDER / name: "\n".join(lines) + "\n" for name, lines in written.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
