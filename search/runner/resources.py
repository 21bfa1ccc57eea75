"""How a cluster's cores and GPUs are divided among trials."""

import math
from typing import NamedTuple, Self

from cdcls.errors import InputError
from search.study import Resources


class ResourceBundle(NamedTuple):
    """A number of CPUs and GPUs: a node's, or a trial's share."""

    cpus: float
    gpus: float

    @classmethod
    def of(cls, ray_resources: dict[str, float]) -> Self:
        return cls(ray_resources.get("CPU", 0), ray_resources.get("GPU", 0))

    def __str__(self) -> str:
        cpus = "1 CPU" if self.cpus == 1 else f"{self.cpus:g} CPUs"
        gpus = "1 GPU" if self.gpus == 1 else f"{self.gpus:g} GPUs"
        return f"{cpus} and {gpus}"


def slots(node: ResourceBundle, share: ResourceBundle) -> int:
    by_cpus = math.floor(node.cpus / share.cpus + 1e-6)
    return min(by_cpus, gpu_slots(node, share.gpus)) if share.gpus else by_cpus


def choose_share(resources: Resources, nodes: list[ResourceBundle], *, more_may_come: bool = False) -> ResourceBundle:
    """The CPUs and GPUs that each trial gets. `nodes` are those that the cluster has or can start."""
    gpus = float(any(node.gpus for node in nodes)) if resources.gpus == "auto" else resources.gpus
    hosts = [node for node in nodes if node.cpus and node.gpus >= gpus]
    if resources.cpus != "auto":
        cpus = resources.cpus
    elif gpus:
        cpus = min((math.floor(100 * node.cpus / gpu_slots(node, gpus)) / 100 for node in hosts), default=1)
        cpus = math.floor(cpus) or cpus
    else:
        cpus = min((max(1, min(8, node.cpus // 2)) for node in hosts), default=1)
    share = ResourceBundle(cpus, gpus)
    if not more_may_come and not any(slots(node, share) for node in nodes):
        if gpus and not any(node.gpus for node in nodes):
            raise InputError(
                f"resources.gpus is {gpus:g}, but the cluster has no GPU. Set it to 0 or auto, check "
                "CUDA_VISIBLE_DEVICES, or set resources.autoscale: true to wait for GPU nodes."
            )
        largest = max(nodes, key=lambda node: (node.gpus >= gpus, node.cpus))
        raise InputError(f"A trial asks for {share}, but the largest node has {largest}. Lower resources.cpus.")
    return share


def gpu_slots(node: ResourceBundle, gpus: float) -> int:
    return int(node.gpus) * math.floor(1 / gpus + 1e-6)  # a fraction never spans two GPUs
