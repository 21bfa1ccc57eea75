"""A real Ray cluster of several nodes on loopback. Its GPUs exist only in Ray's count."""

from contextlib import contextmanager

import pytest

from search.runner import janitor
from search.runner.ray_defaults import without_dashboard


@contextmanager
def loopback_cluster(**head):
    from ray.cluster_utils import Cluster

    folder, cluster = janitor.new_folder(), Cluster()

    def add_node(environment=None, **options):
        with pytest.MonkeyPatch.context() as patch, without_dashboard():
            for name, value in (janitor.marks(folder) | {"RAY_TMPDIR": folder} | (environment or {})).items():
                patch.setenv(name, value)
            return cluster.add_node(object_store_memory=80 * 2**20, **options)

    try:
        add_node(**{"num_cpus": 0, "include_dashboard": False} | head)
        cluster.grow = add_node
        yield cluster
    finally:
        cluster.shutdown()
        janitor.clear_up(folder)
