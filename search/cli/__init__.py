"""The `cdcls` command. Each subcommand imports torch, Ray and MLflow only if it runs and needs them."""

from typer import Typer

from cdcls.cli import add_commands
from cdcls.cli.console import new_app, run
from search.cli import results, studies


def application() -> Typer:
    app = new_app("Hyperparameter and ablation search for CD-CLS. Start with: cdcls search demo --out runs/demo")
    for command in (studies.search, studies.ablate, studies.train, studies.drop, studies.spaces):
        app.command()(command)
    for view in (results.status, results.ui, results.report, results.export, results.compare):
        app.command()(view)
    add_commands(app)
    return app


def main() -> None:
    run(application())
