"""The commands that need no search: `python -m cdcls`. Each imports torch only when it runs."""

import typer

from cdcls.cli import classifiers, data, evaluate
from cdcls.cli.console import new_app, run


def add_commands(app: typer.Typer) -> None:
    app.command()(classifiers.fit)
    app.command()(evaluate.evaluate)
    app.command()(classifiers.predict)
    app.command()(evaluate.analyze)
    app.add_typer(data.app, name="data")


def main() -> None:
    app = new_app("Evaluate and use CD-CLS models.")
    add_commands(app)
    run(app)
