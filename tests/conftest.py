import os
import tempfile
from types import SimpleNamespace

# Before anything imports Ray or MLflow: no test may reach beyond this machine, but for the model hub.
os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
)
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  at Ray's own 15, its workers wait for every other test
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "CDCLS_DATA"):
    os.environ.pop(name, None)

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import settings  # noqa: E402

from tests.toys import FOUR_AXES, run_here, write_backbone, write_dataset, write_study  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def one_thread():
    """Sums round differently on other numbers of threads, and some commands set their own."""
    yield
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def own_cache():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("CDCLS_CACHE", folder)
        yield


@pytest.fixture(scope="session")
def toys(tmp_path_factory):
    root = tmp_path_factory.mktemp("toys")
    return SimpleNamespace(
        backbone=write_backbone(root / "backbone"),
        source=write_dataset(root / "source", classes=6, per_class=8, seed=1),
        near=write_dataset(root / "near", seed=2, per_class=14),
        far=write_dataset(root / "far", classes=4, seed=3),
    )


@pytest.fixture(scope="session")
def searched(toys, tmp_path_factory):
    """A finished and confirmed search. Tests must not change it."""
    root = tmp_path_factory.mktemp("searched")
    study = write_study(root / "study.yaml", toys, {"search.trials": 14, "confirm.finalists": 2, "confirm.seeds": 2})
    return run_here(study, root / "out")


@pytest.fixture(scope="session")
def won(toys, tmp_path_factory):
    """A search that a searched trial wins, by features that its controls lack. Tests must not change it."""
    root = tmp_path_factory.mktemp("won")
    changes = {"search.trials": 3, "confirm.finalists": 1, "confirm.seeds": 2, "trial.train.epochs": 1}
    space = {"features.parts": [["std"]], "domains.orth_weight": FOUR_AXES["domains.orth_weight"]}
    record = run_here(write_study(root / "study.yaml", toys, changes, space=space), root / "won")
    assert record.manifest.verdicts[0].winner.startswith("trial-")
    return record
