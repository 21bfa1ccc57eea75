"""A real Ray cluster of several nodes on loopback. Its GPUs exist only in Ray's count."""

import os
import tempfile
from contextlib import contextmanager
from unittest.mock import patch

from search.runner import janitor


@contextmanager
def loopback_cluster(**head):
    from ray.cluster_utils import Cluster

    # With this file in its HOME, Ray's dashboard does not ask cloud metadata addresses where it runs.
    folder = tempfile.mkdtemp(prefix="ray-", dir="/tmp")
    with open(f"{folder}/ray_bootstrap_config.yaml", "w") as file:
        file.write("provider: {type: local}\n")
    cluster = Cluster()

    def add_node(**options):
        with patch.dict(os.environ, {janitor.MARK: folder, "HOME": folder} | options.pop("environment", {})):
            return cluster.add_node(object_store_memory=80 * 2**20, **options)

    try:
        add_node(**{"num_cpus": 0, "include_dashboard": False, "temp_dir": folder} | head)
        cluster.grow = add_node
        yield cluster
    finally:
        cluster.shutdown()
        janitor.clear_up(folder)
