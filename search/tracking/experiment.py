"""Which experiment a study is logged to. It is found by the study's runs, so it may be renamed."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from cdcls.errors import InputError
from search.record import Manifest
from search.tracking.content import STUDY_TAG, shortened
from search.tracking.store import TRACKING, Store

if TYPE_CHECKING:
    from mlflow.entities import Experiment, Run

NAME, ID = "MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"
ASKED_TAG = "cdcls.experiment"  # on the study's run: the experiment's name as it was asked for, before any renaming


def experiment_name(manifest: Manifest) -> str:
    return shortened(os.environ.get(NAME) or f"cdcls {manifest.name}")


def open_experiment(store: Store, manifest: Manifest) -> str:
    """The id of the experiment that has the study's runs, or else of the one that is to get them."""
    if found := find_experiment(store, manifest):
        return found.experiment_id
    name = experiment_name(manifest)
    if (wanted := _by_id(store) or store.client().get_experiment_by_name(name)) is None:
        return named_experiment(store, name)
    location = wanted.artifact_location or ""
    if wanted.lifecycle_stage != "active":
        obstacle = "was deleted"
    elif location.endswith("/mlflow/artifacts") and location.startswith("file:") and location != store.artifacts:
        obstacle = f"keeps its artifacts in another study's folder, {location}"
    else:
        return wanted.experiment_id
    if os.environ.get(NAME) or _by_id(store):
        raise InputError(f"MLflow's experiment {wanted.name!r} {obstacle}. Name another in {NAME}, and unset {ID}.")
    return named_experiment(store, f"cdcls {manifest.name} ({manifest.id})")


def named_experiment(store: Store, name: str) -> str:
    """The id of the experiment with this name, which is created if need be."""
    if found := store.client().get_experiment_by_name(name := shortened(name)):
        return found.experiment_id
    kind = {"mlflow.experimentKind": "custom_model_development"}  # else the UI opens on its GenAI view
    return store.client().create_experiment(name, store.artifact_location, kind)


def find_experiment(store: Store, manifest: Manifest) -> "Experiment | None":
    """The experiment that has the study's runs, unless the environment now asks for another."""
    from mlflow.entities import ViewType

    client, name, by_id = store.client(), experiment_name(manifest), _by_id(store)
    likely, found = by_id or client.get_experiment_by_name(name), []
    if likely and any(study_runs(store, manifest, [likely.experiment_id])):
        found = [likely]
    elif not by_id:
        ids = [each.experiment_id for each in _all_pages(partial(client.search_experiments, ViewType.ALL))]
        for start in range(0, len(ids), 100):  # some servers search no more at once
            for run in study_runs(store, manifest, ids[start : start + 100], "and tags.kind = 'study'"):
                if not os.environ.get(NAME) or run.data.tags.get(ASKED_TAG) == name:
                    found.append(client.get_experiment(run.info.experiment_id))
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
        return store.client().get_experiment(wanted)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            raise
    raise InputError(f"{ID} is {wanted}, but MLflow has no such experiment. Give the id of another, or unset it.")
