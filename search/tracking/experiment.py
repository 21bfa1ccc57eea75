"""Which experiment a study is logged to. It is found by the study's runs, so it may be renamed."""

import os
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cdcls.errors import InputError
from search.record import Manifest
from search.tracking.content import STUDY_TAG, shortened
from search.tracking.store import REGISTRY, TRACKING, Store, address_in

if TYPE_CHECKING:
    from mlflow.entities import Experiment, Run

NAME, ID = "MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"
ASKED_TAG = "cdcls.experiment"  # on the study's run: the experiment's name as it was asked for, before any renaming

_CHECK_PATIENCE = 10.0  # seconds


def check_tracking(folder: Path) -> None:
    """Raise if MLflow's environment variables cannot work. A server that does not answer is no reason to."""
    address_in(REGISTRY)
    if not (address_in(TRACKING) and os.environ.get(ID)):
        return
    store, errors = Store(folder), []

    def look_up() -> None:
        try:
            _by_id(store)
        except Exception as error:  # the client passes on its HTTP and database libraries' errors
            errors.append(error)

    thread = threading.Thread(target=look_up, daemon=True)
    thread.start()
    thread.join(_CHECK_PATIENCE)
    if errors and isinstance(errors[0], InputError):
        raise errors[0]


def experiment_name(manifest: Manifest) -> str:
    return os.environ.get(NAME) or _default_name(manifest.name)


def open_experiment(store: Store, manifest: Manifest) -> str:
    """The id of the experiment that has the study's runs, or else of the one that is to get them."""
    if found := find_experiment(store, manifest):
        return found.experiment_id
    name = experiment_name(manifest)
    wanted = _by_id(store) or store.client().get_experiment_by_name(name)
    if wanted is None:
        return _create(store, name)
    if (obstacle := _obstacle(store, wanted)) is None:
        return wanted.experiment_id
    if os.environ.get(NAME) or _by_id(store):
        raise InputError(f"MLflow's experiment {wanted.name!r} {obstacle}. Name another in {NAME}, and unset {ID}.")
    return own_experiment(store, f"{manifest.name} ({manifest.id})")


def own_experiment(store: Store, study_name: str) -> str:
    """The id of the experiment that is named after a study, whatever the environment says."""
    found = store.client().get_experiment_by_name(name := _default_name(study_name))
    return found.experiment_id if found else _create(store, name)


def find_experiment(store: Store, manifest: Manifest) -> "Experiment | None":
    """The experiment that has the study's runs, unless the environment now asks for another."""
    client, name, by_id = store.client(), experiment_name(manifest), _by_id(store)
    likely = by_id or client.get_experiment_by_name(name)
    if likely and any(study_runs(store, manifest, [likely.experiment_id])):
        found = [likely]
    elif by_id:
        found = []
    else:
        parents = list(_parents_anywhere(store, manifest))
        if os.environ.get(NAME):
            parents = [run for run in parents if run.data.tags.get(ASKED_TAG) == name]
        found = [client.get_experiment(run.info.experiment_id) for run in parents]
    active = [experiment for experiment in found if experiment.lifecycle_stage == "active"]
    if found and not active:
        raise InputError(
            f"MLflow's experiment {found[0].name!r} was deleted, with this study's runs. Name a new one in {NAME}, or "
            f"run `mlflow experiments restore -x {found[0].experiment_id}` with {TRACKING}={store.redacted(store.uri)}."
        )
    return active[0] if active else None


def study_runs(store: Store, manifest: Manifest, experiments: list[str], condition: str = "") -> Iterator["Run"]:
    """The study's runs in some experiments, the deleted ones too."""
    from mlflow.entities import ViewType

    if not manifest.id.isalnum():
        raise InputError(f"The study's id {manifest.id!r} was not written by cdcls. Restore study.json.")
    query = f"tags.`{STUDY_TAG}` = '{manifest.id}' {condition}".strip()
    return _all_pages(partial(store.client().search_runs, experiments, query, ViewType.ALL))


def _parents_anywhere(store: Store, manifest: Manifest) -> Iterator["Run"]:
    from mlflow.entities import ViewType

    ids = [each.experiment_id for each in _all_pages(partial(store.client().search_experiments, ViewType.ALL))]
    for start in range(0, len(ids), 100):  # some servers search no more at once
        yield from study_runs(store, manifest, ids[start : start + 100], "and tags.kind = 'study'")


def _all_pages(search: Callable[..., Any]) -> Iterator[Any]:
    token = None
    while True:
        yield from (page := search(max_results=200, page_token=token))
        if not (token := page.token):
            return


def _by_id(store: Store) -> "Experiment | None":
    """The experiment of MLFLOW_EXPERIMENT_ID. An id means nothing in a database that the study makes itself."""
    from mlflow.exceptions import MlflowException

    if not (store.external and (wanted := os.environ.get(ID))):
        return None
    try:
        experiment = store.client().get_experiment(wanted)
        if experiment.lifecycle_stage == "active":
            return experiment
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            raise
    raise InputError(
        f"{ID} is {wanted}, but MLflow at {store.redacted(store.uri)} has no such experiment, or it was deleted. "
        "Give the id of another, or unset it."
    )


def _obstacle(store: Store, experiment: "Experiment") -> str | None:
    """Why an experiment cannot take a new study's runs, if so."""
    if experiment.lifecycle_stage != "active":
        return "was deleted"
    location = experiment.artifact_location or ""
    in_a_study = location.startswith("file:") and location.endswith("/mlflow/artifacts")
    if in_a_study and location != (store.home / "artifacts").as_uri():
        return f"keeps its artifacts in another study's folder, {location}"
    return None


def _default_name(study_name: str) -> str:
    return shortened(f"cdcls {study_name}")


def _create(store: Store, name: str) -> str:
    kind = {"mlflow.experimentKind": "custom_model_development"}  # else the UI opens on its GenAI view
    return store.client().create_experiment(name, store.artifact_location, kind)
