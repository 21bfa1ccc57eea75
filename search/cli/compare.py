"""`cdcls compare`: its options, and its result as text. `search/comparing.py` does the work."""

import os
from functools import partial
from typing import Annotated, Any

from typer import Argument, Context, Option

from cdcls.cli import options as o
from cdcls.cli.console import print_json, printable, text_table
from cdcls.cli.evaluate import short_names
from cdcls.plugins import use_imports


@o.reads_data
def compare(
    context: Context,
    a: Annotated[str, Argument(help="A study, an export, a checkpoint file, or a backbone's name.")],
    b: Annotated[str, Argument(help="Another. Differences are B minus A.")],
    data: Annotated[list[str] | None, Option(help="Repeat it for several. Default: the studies' targets.")] = None,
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
    """Compare two models or studies on shared episodes, of images that helped to choose neither."""
    datasets = dict(zip(short_names(data or []), (o.read_dataset(context, path) for path in data or []), strict=True))

    from search import comparing

    use_imports([os.getcwd()])  # for a head of the user's own
    sides = comparing.Side.open(a), comparing.Side.open(b)
    datasets = datasets or comparing.own_targets(*sides)
    result = comparing.compare(*sides, datasets, o.episode_changes(context), partial(o.encoder_of, context))
    if as_json:
        print_json(result)
    else:
        print(printable(_text(result)))


def _text(result: dict[str, Any]) -> str:
    sides = [
        [key.upper(), side["name"], f"{side['accuracy']:.2f}", side["seeds"], side["image_size"], side["method"]]
        for key, side in (("a", result["a"]), ("b", result["b"]))
    ]
    overall, *targets = result["comparisons"]
    rows = [
        [each["target"], f"{result['images'][each['target']]:,}", _interval(each), each["verdict"]] for each in targets
    ]
    episodes = result["evaluation"]
    lines = [
        f"{episodes['episodes']:,} shared episodes for each target and shot: {episodes['way']}-way, "
        f"{' and '.join(map(str, episodes['shots']))}-shot, {episodes['queries']} queries ({episodes['balance']}).",
        f"{overall['name']} against {overall['against']}: {overall['verdict']}, {_interval(overall)} points.",
        *(f"Caution: {text}" for text in result["cautions"]),
    ]
    tables = [
        text_table(["", "model", "accuracy", "seeds", "px", "head"], sides),
        text_table(["target", "images", "B minus A (95% interval)", "verdict"], rows),
    ]
    return "\n\n".join([*tables, "\n".join(lines)])


def _interval(comparison: dict[str, Any]) -> str:
    return "{difference:+.2f} ({low:+.2f} to {high:+.2f})".format_map(comparison)
