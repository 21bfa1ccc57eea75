"""`cdcls data`: checking how a dataset is read, downloading a public one, and clearing the cache."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Context, Option

from cdcls.cli import options as o
from cdcls.cli.console import BAD_INPUT, print_json, printable, text_table
from cdcls.errors import counted, first_few
from cdcls.settings import EvaluationSettings
from cdcls.storage import refuse_address

_MOST_IMAGES_NAMED = 10

app = typer.Typer(help="Inspect and download datasets.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
@o.reads_data
def check(
    context: Context,
    path: Annotated[str, Argument(help="A folder or a label file.")],
    way: Annotated[int, Option(help="Classes in the episodes to check against.")] = 5,
    shot: int = 5,
    queries: int = 15,
    contact_sheet: Annotated[Path | None, Option(help="Write a picture with a row per class here.")] = None,
    skip_unreadable: o.SkipUnreadable = False,
    as_json: o.Json = False,
) -> None:
    """Show how a dataset is read, what is wrong with it, and which episodes fit.

    The exit status is 2 if some image cannot be used, or there are fewer than two classes.
    """
    from cdcls.data.dataset import inspect_dataset
    from cdcls.data.summary import summarize, write_contact_sheet

    if contact_sheet:
        refuse_address(contact_sheet)
    evaluation = EvaluationSettings.parse({"way": way, "shots": shot, "queries": queries})
    dataset = inspect_dataset(o.data_spec(context, path))
    summary = summarize(dataset, evaluation)
    if contact_sheet and len(dataset):
        write_contact_sheet(dataset, contact_sheet)
    if as_json:
        print_json(summary)
    else:
        print(printable(_as_text(summary)))
    if (dataset.problems and not skip_unreadable) or len(dataset.classes) < 2:
        raise typer.Exit(BAD_INPUT)


def _as_text(summary: dict[str, Any]) -> str:
    grouped = summary["groups"] is not None
    columns = {"images": summary["classes"], "published": summary["published"], "groups": summary["groups_per_class"]}
    columns = {title: counts for title, counts in columns.items() if counts}
    rows = [
        [name, *(counts.get(name, 0) for counts in columns.values())]
        for name in summary["classes"] | summary["published"]
    ]
    totals = [counted(summary["images"], "image"), counted(len(summary["classes"]), "class")]
    problems, unusable = summary["problems"], summary["unusable"]  # those of single images come first
    if unusable > _MOST_IMAGES_NAMED:
        rest = f"and {counted(unusable - _MOST_IMAGES_NAMED, 'more image')}; --json lists them all"
        problems = [*problems[:_MOST_IMAGES_NAMED], rest, *problems[unusable:]]
    lines = [
        f"Layout: {summary['layout']}",
        ", ".join([*totals, counted(summary["groups"], "group") if grouped else "no groups"]),
        "",
        text_table(["class", *columns], rows),
        "",
        *filter(None, [summary["benchmark"], *summary["notes"]]),
        f"Duplicates: {counted(len(summary['duplicates']), 'set')} of identical files.",
        *(f"  {first_few(paths, 3)}" for paths in summary["duplicates"][:5]),
        f"On all images: {summary['episodes']['all']}",
        f"As a search's target, split in two: {summary['episodes']['split']}",
        f"{counted(len(summary['problems']), 'problem')}{':' if summary['problems'] else '.'}",
        *(f"  {problem}" for problem in problems),
    ]
    return "\n".join(lines)


@app.command()
def fetch(
    names: Annotated[list[str], Argument(metavar="NAME...", help="eurosat, caltech101")],
    to: Annotated[Path | None, Option(help="Default: $CDCLS_DATA, or ./data.")] = None,
) -> None:
    """Download a public dataset, and print its folder."""
    from cdcls.data.public_sets import fetch

    for name in names:
        print(fetch(name, to))


@app.command()
def cache(clear: Annotated[bool, Option("--clear", help="Delete its contents.")] = False) -> None:
    """Show where the pixel cache is, and its size. CDCLS_CACHE moves it."""
    from cdcls.data.cache import cache_bytes, cache_root, clear_cache

    if clear:
        clear_cache()
    print(f"{cache_root()}: {cache_bytes() / 1e6:,.1f} MB")
