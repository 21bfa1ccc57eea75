"""The commands that need no search: `python -m cdcls`. Each imports torch only when it runs."""

import typer

from cdcls.cli import analyze, data, evaluate, fit, predict
from cdcls.cli.console import new_app, run


def add_commands(app: typer.Typer) -> None:
    app.command()(fit.fit)
    app.command()(evaluate.evaluate)
    app.command()(predict.predict)
    app.command()(analyze.analyze)
    app.add_typer(data.app, name="data")


def main() -> None:
    app = new_app("Evaluate and use CD-CLS models.")
    add_commands(app)
    run(app)
