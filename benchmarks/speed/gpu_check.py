"""All that only a GPU can show, from generated data: the GPU tests, then the table of docs/figures.md.

Without a GPU it runs at toy size, where its figures mean nothing.

python -m benchmarks.speed.gpu_check [--skip-tests]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import timm
import torch
from safetensors.torch import save_file

from benchmarks.samples import write_study
from benchmarks.speed import paper_cost, whole_search
from benchmarks.speed.parts import Bench
from cdcls import hardware
from tests.toys import ROOT, write_dataset

GPU_TESTS = ["tests/method/test_accelerators.py", "tests/system/test_gpu.py"]


class Scale(NamedTuple):
    vit: dict[str, int]  # changes to ViT-S/16
    image_size: int
    classes: int
    per_class: int
    copies: int  # of the source, in a timed epoch
    search_per_class: int
    overrides: list[str]  # of the search


FULL = Scale({}, 224, classes=64, per_class=20, copies=6, search_per_class=5, overrides=["search.trials=16"])
TOY = Scale(
    {"patch_size": 4, "embed_dim": 12, "depth": 2},
    8,
    classes=5,
    per_class=2,
    copies=1,
    search_per_class=2,
    overrides=["search.trials=1", "trial.train.epochs=1", "space.cls.block=[2]", "resources.max_concurrent=1"],
)


def generate(folder, scale):
    """Folders that are named like the samples, and a backbone with random weights."""
    side = 2 * round(0.57 * scale.image_size)
    write_dataset(folder / "caltech/train", scale.classes, scale.per_class, seed=1, side=side, suffix="jpg")
    write_dataset(folder / "EuroSAT/2750", min(10, scale.classes), 35 * scale.search_per_class, 2, 64, suffix="jpg")
    name, arguments = "vit_small_patch16_224", {"img_size": scale.image_size, "num_classes": 0} | scale.vit
    (vit := folder / "vit").mkdir()
    (vit / "config.json").write_text(json.dumps({"architecture": name, "model_args": arguments}))
    save_file(timm.create_model(name, **arguments).state_dict(), vit / "model.safetensors")
    return vit


def parts_and_paper(folder, vit, scale, precision):
    bench = Bench(folder, folder / "bench", vit, scale.image_size, scale.per_class, scale.copies, 3, [precision])
    trained, embedded, waits = bench.training(), bench.embedding(), bench.checkpoints()
    ours, plain = f"cdcls {precision}", f"plain {precision}"
    for title, rates in [("Trained images a second", trained), ("Embedded images a second", embedded)]:
        cells = [f"{rates[name].per_second:,.0f}, {rates[name].of_peak:.0%} of the peak" for name in (plain, ours)]
        yield title, *cells, rates[ours].per_second / rates[plain].per_second
    yield "Wait for a checkpoint", f"{waits['waiting']:.2f} s", f"{waits['meanwhile']:.2f} s", None

    _, confirmed, one_run = paper_cost.searches()
    took = paper_cost.hours(confirmed, trained[ours].per_second, embedded[ours].per_second, max(0, waits["meanwhile"]))
    plain_took = paper_cost.hours(one_run, trained[plain].per_second, embedded[plain].per_second)
    title = "One plain run, and the confirmed `paper` search (calculated)"
    yield title, f"{plain_took:.1f} h", f"{took:.1f} h", plain_took / took


def small_search(folder, vit, scale, precision):
    study = write_study(folder, folder / "search", scale.search_per_class, vit, scale.image_size)
    ours = whole_search.ours(study, f"trial.train.precision={precision}", *scale.overrides)
    plain = whole_search.plain(study)
    return "A scaled-down search", f"{plain:.0f} s", f"{ours:.0f} s", plain / ours


def table(folder):
    device = hardware.pick_device()
    scale, precision = TOY if device.type == "cpu" else FULL, hardware.resolve_precision("auto", device)
    vit = generate(folder, scale)
    rows = list(parts_and_paper(folder, vit, scale, precision))
    torch.cuda.empty_cache()  # the searches are other processes
    rows.append(small_search(folder, vit, scale, precision))
    lines = [f"| {hardware.describe(device)}, {precision} | Plain | cdcls | Times as fast |", "|---|---|---|---|"]
    lines += [
        f"| {title} | {plain} | {ours} | {f'{ratio:.1f}' if ratio else ''} |" for title, plain, ours, ratio in rows
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip-tests", action="store_true")
    started, status = time.monotonic(), 0
    if not parser.parse_args().skip_tests:
        status = subprocess.run([sys.executable, "-m", "pytest", "--quiet", *GPU_TESTS], cwd=ROOT).returncode
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CDCLS_CACHE"] = f"{scratch}/cache"
        print(f"\n{table(Path(scratch))}\n")
    print(f"PyTorch {torch.__version__}, {time.monotonic() - started:.0f} s.", "The tests FAILED." if status else "")
    sys.exit(status)
