"""The commands that read a study."""

import logging
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

from cdcls.cli import options as o
from cdcls.cli.console import print_json, printable, text_table
from cdcls.cli.evaluate import PartChoice, short_names
from cdcls.cli.options import Json
from cdcls.errors import InputError
from cdcls.plugins import use_imports
from search.labels import difference_text
from search.record import Comparison, Record, is_study, is_writable

log = logging.getLogger(__name__)

Folder = Annotated[Path, Argument(metavar="DIR", help="A study's folder, also s3:// or gs://.")]


def status(
    folder: Folder,
    everything: Annotated[bool, Option("--all", help="Show every table, and the details of the result.")] = False,
    as_json: Json = False,
) -> None:
    """Show the leading trials and the result, also while the study runs."""
    from search.results.status import status_of, status_text

    record = Record.open(folder)
    if as_json:
        print_json(status_of(record))
    else:
        print(status_text(record, everything=everything))


def ui(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="The folders of one or more studies.")],
    port: Annotated[int | None, Option(min=1, max=65535, help="Default: 5000. If busy, the next free one.")] = None,
    browser: Annotated[bool, Option(help="Open a browser, when run from a terminal on a desktop.")] = True,
) -> None:
    """Open the trials of one study, or of several together, in MLflow's UI."""
    from search.runner.stopping import Stop
    from search.tracking.ui import serve, viewing

    with Stop(None).on_signals(at_once=True), viewing(folders, _write_best) as view:
        if view.store.is_server:
            print(view.on_server())
        else:
            serve(view, port, browser=browser)


def _write_best(*arguments: Any) -> None:
    from search.exporting import write_best  # PyTorch takes seconds to import, and mostly the model is there already

    write_best(*arguments)


def report(
    folder: Folder,
    out: Annotated[Path | None, Option(help="Write into this folder instead, or to this .html file.")] = None,
) -> None:
    """Write DIR/report.html, and in DIR/report/ its tables (CSV, Markdown, LaTeX) and figures (PDF)."""
    from search.report.page import page_path, write_report

    record = Record.open(folder)
    if out is None and not is_writable(folder, "report"):
        out = Path(tempfile.mkdtemp(prefix="cdcls-report-"))
        log.warning("%s is read-only, so the report goes to a temporary folder. --out chooses another.", folder)
    print(page := write_report(record, page_path(out) if out else None))
    log.info("Its tables and figures are in %s.", page.with_suffix(""))
    if out is None and record.manifest.state == "running":
        log.info("The running study will replace them, and has no PDFs until it ends. To keep these, give --out.")


def export(
    folder: Annotated[Path, Argument(metavar="DIR", help="A study's folder, or an export to convert.")],
    out: Annotated[Path, Option(help="A new folder.")],
    trial: Annotated[int | None, Option(help="Default: the best model.")] = None,
    target: Annotated[
        str | None, Option(metavar="NAME", help="Take the model, features and head that are best for this target.")
    ] = None,
    format_name: Annotated[
        Literal["cdcls", "mlflow", "timm", "onnx", "onnx-numeric"],
        Option(
            "--format",
            help="cdcls and mlflow are the same folder. The others load without cdcls, and onnx-numeric in OpenCV too.",
        ),
    ] = "cdcls",
    register: Annotated[str | None, Option(metavar="NAME", help="Also add it to MLflow's model registry.")] = None,
    as_json: Json = False,
) -> None:
    """Write a study's best model, or another trial's, as a folder that stands alone."""
    from search.exporting import describe, export_folder, write_best
    from search.tracking import check_tracking
    from search.tracking.models import check_model_name

    if register is not None:
        if format_name not in ("cdcls", "mlflow") or not is_study(folder):
            raise InputError("--register takes a study's trial in the default format. Give a study, and no --format.")
        check_model_name(register)
        check_tracking()
    exported = export_folder(folder, out, trial, format_name, target)
    origin, version = exported.origin, None
    log.info("Exported %s.", describe(exported))
    if register and origin.trial is not None:
        from search.tracking.ui import caught_up

        with caught_up(folder, write_best) as mirror:
            version = mirror.register(register, out, origin.trial)
        log.info("Registered as models:/%s/%s in %s", register, version, mirror.store.redacted(mirror.store.registry))
    if as_json:
        print_json({"path": str(out), "trial": origin.trial, "format": format_name, "version": version})
    else:
        print(out)


@o.reads_data
def compare(
    context: Context,
    a: Annotated[str, Argument(help="A study, an export, a checkpoint file, or a backbone's name.")],
    b: Annotated[str, Argument(help="Another. Differences are B minus A.")],
    data: Annotated[list[str] | None, Option(help="Repeat it for several. Default: the studies' targets.")] = None,
    part: PartChoice = None,
    way: o.Way = None,
    shot: o.Shot = None,
    queries: o.Queries = None,
    balance: o.Balance = None,
    episodes: o.Episodes = None,
    seed: o.EpisodeSeed = None,
    disjoint_groups: o.DisjointGroups = None,
    image_size: Annotated[int | None, Option(min=1, max=2048, help="For both. Default: each one's own.")] = None,
    precision: o.PrecisionChoice = None,
    device: o.Device = None,
    skip_small_classes: o.SkipSmall = False,
    as_json: o.Json = False,
) -> None:
    """Compare two models or studies on shared episodes, of groups that neither has met."""
    datasets = dict(zip(short_names(data or []), (o.read_dataset(context, path) for path in data or []), strict=True))

    from search import comparing

    use_imports([os.getcwd()])  # for a head of the user's own
    sides = comparing.Side.open(a), comparing.Side.open(b)
    datasets = datasets or comparing.own_targets(*sides)
    result = comparing.compare(*sides, datasets, o.episode_changes(context), partial(o.encoder_of, context), part)
    if as_json:
        print_json(result)
    else:
        print(printable(_comparison_text(result)))


def _comparison_text(result: dict[str, Any]) -> str:
    sides = [
        [key.upper(), side["name"], f"{side['accuracy']:.2f}", side["seeds"], side["image_size"], side["method"]]
        for key, side in (("a", result["a"]), ("b", result["b"]))
    ]
    overall, *targets = comparisons = [Comparison(**each) for each in result["comparisons"]]
    images = result["images"]
    rows = [[each.target, f"{images[each.target]:,}", difference_text(each), each.verdict] for each in targets]
    episodes = result["evaluation"]
    lines = [
        f"{episodes['episodes']:,} shared episodes for each target and shot: {episodes['way']}-way, "
        f"{' and '.join(map(str, episodes['shots']))}-shot, {episodes['queries']} queries ({episodes['balance']}).",
        f"{overall.name} against {overall.against}: {overall.verdict}, {difference_text(overall)} points.",
        *dict.fromkeys(f"No verdict: {each.reason}" for each in comparisons if each.reason),
        *(f"Caution: {text}" for text in result["cautions"]),
    ]
    tables = [
        text_table(["", "model", "accuracy", "seeds", "px", "head"], sides),
        text_table(["target", "images", "B minus A (95% interval)", "verdict"], rows),
    ]
    return "\n\n".join([*tables, "\n".join(lines)])
