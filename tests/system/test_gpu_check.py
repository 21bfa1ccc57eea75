import os
import subprocess
import sys

from tests.toys import ROOT


def test_the_gpu_check_runs_at_toy_size_without_one():
    command = [sys.executable, "-m", "benchmarks.speed.gpu_check", "--skip-tests"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "CDCLS_DEVICE": "cpu"}
    ended = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stderr
    header, _, *rows = [line.split("|")[1:-1] for line in ended.stdout.splitlines() if line.startswith("|")]
    assert "(cpu)" in header[0]
    assert len(rows) == 5 and all(plain.strip() and ours.strip() for _, plain, ours, _ in rows)
