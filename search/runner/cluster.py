"""A running cluster that we join: its size, whether it can grow, and whether each node is fit for the study."""

import logging
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import yaml

from cdcls.errors import InputError
from search.runner.local import QUIET_RAY, environment, leave_ray
from search.runner.resources import Size, choose_share, slots
from search.study import Resources

log = logging.getLogger(__name__)


@contextmanager
def joined(address: str, resources: Resources) -> Iterator["Cluster"]:
    _check_address(address)
    with environment(QUIET_RAY):
        import ray

        ours = not ray.is_initialized()
        try:
            if ours:
                ray.init(address=address, log_to_driver=False, logging_level=logging.CRITICAL)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise InputError(f"The Ray cluster at {address} cannot be joined: {error}") from None
        try:
            yield Cluster(resources)
        finally:
            if ours:
                leave_ray()


class Cluster:
    def __init__(self, resources: Resources) -> None:
        startable = _startable_nodes() if resources.autoscale else None
        self.can_grow = resources.autoscale is True or startable is not None
        self.share = choose_share(resources, [*self.nodes().values(), *(startable or [])], more_may_come=self.can_grow)
        self._study: tuple[str, str] | None = None
        self._checks: dict[str, Any] = {}  # node → its pending check, or None once it has passed
        self._unfit: dict[str, Any] = {}  # node → the reservation that keeps trials off it
        self._names: dict[str, str] = {}
        self._capacity, self._counted = 0, -1.0

    def nodes(self) -> dict[str, Size]:
        import ray

        alive = [node for node in ray.nodes() if node["Alive"]]
        self._names = {node["NodeID"]: f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})" for node in alive}
        return {node["NodeID"]: Size(*(node["Resources"].get(key, 0) for key in ("CPU", "GPU"))) for node in alive}

    def hosts(self) -> dict[str, Size]:
        return {name: size for name, size in self.nodes().items() if slots(size, self.share)}

    def has_bf16(self) -> bool:
        """Whether every node that can host a trial has bf16. Waits for the first such node."""
        import ray

        gpu = self.share.gpus > 0

        def probe() -> bool:  # nested, so that it is sent as code and not by name
            from cdcls import hardware

            return hardware.has_bf16(hardware.pick_device(None if gpu else "cpu"))

        if not self.hosts():
            log.info("Waiting for a node with %s.", self.share)
        task = ray.remote(probe).options(num_cpus=self.share.cpus, num_gpus=self.share.gpus)
        asked = [self._on(node, probe) for node in self.hosts()] or [task.remote()]  # demand wakes the autoscaler
        while ray.wait(asked, num_returns=len(asked), timeout=0.5)[1]:
            pass  # short waits let a signal through
        try:
            return all(ray.get(asked))
        except ray.exceptions.RayError as error:
            raise InputError(f"A node cannot run cdcls: {_cause(error)}. Install it on every node.") from None

    def check_nodes(self, folder: Path, launch: str) -> None:
        """Before any trial, every node has to pass."""
        self._study = str(folder.absolute()), launch
        log.info("Checking each node for the study's folder, data and weights.")
        while True:
            if problems := self._poll(self.hosts()):
                raise InputError("\n".join(problems.values()))
            if not any(self._checks.values()):
                return
            time.sleep(0.2)

    def capacity(self) -> int:
        """How many trials to have in flight. A node that joins is checked, and set aside if it fails."""
        from ray.util.placement_group import placement_group

        if time.monotonic() < self._counted + 1:
            return self._capacity
        hosts, self._counted = self.hosts(), time.monotonic()
        for node, problem in self._poll(hosts).items():
            log.warning("%s No trial will run on it.", problem)
            selector = [{"ray.io/node-id": node}]
            self._unfit[node] = placement_group([{"CPU": hosts[node].cpus}], bundle_label_selector=selector)
        usable = sum(slots(size, self.share) for node, size in hosts.items() if self._checks.get(node, ...) is None)
        # Trials that wait for a node are what makes an autoscaler start one.
        self._capacity = usable + max(1, usable // 2) * self.can_grow
        return self._capacity

    def _poll(self, hosts: dict[str, Size]) -> dict[str, str]:
        import ray

        assert self._study
        (folder, launch), gpu = self._study, self.share.gpus > 0

        def check() -> str | None:
            from search.runner.worker import check_machine

            return check_machine(folder, launch, gpu=gpu)

        self._checks = {
            node: self._checks[node] if node in self._checks else self._on(node, check)
            for node in hosts
            if node not in self._unfit
        }
        problems = {}
        for node, pending in list(self._checks.items()):
            if pending and ray.wait([pending], timeout=0)[0]:
                del self._checks[node]  # if its worker died, the check is made again
                try:
                    if remark := ray.get(pending):
                        log.warning("Node %s: %s", self._names[node], remark)
                    self._checks[node] = None
                except ray.exceptions.RayTaskError as error:
                    problems[node] = f"Node {self._names[node]}: {_cause(error)}"
                except ray.exceptions.RayError:
                    pass
        return problems

    def _on(self, node: str, function: Callable[[], Any]) -> Any:
        """Run beside whatever else the node runs, with its GPUs in view."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        strategy = NodeAffinitySchedulingStrategy(node, soft=False)
        task = ray.remote(max_calls=1)(function)  # its process ends, and gives back the memory
        return task.options(num_cpus=0, scheduling_strategy=strategy).remote()


def _cause(error: BaseException) -> str:
    cause = getattr(error, "cause", error)
    return str(cause) if isinstance(cause, InputError) else f"{type(cause).__name__}: {cause}"


def _check_address(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    if "://" in address:
        raise InputError(f"--address {address}: the driver has to run inside the cluster. Use `ray job submit`.")
    host, _, port = address.rpartition(":")
    if address != "auto":
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except (OSError, ValueError, OverflowError) as error:
            raise InputError(f"No Ray cluster answers at {address} ({error}). Give its head's HOST:PORT.") from None


def _startable_nodes() -> list[Size] | None:
    """The kinds of worker in the configuration of this cluster's autoscaler, if one runs on this machine."""
    import ray

    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline"]):
        options = dict(
            part.split("=", 1) for part in process.info["cmdline"] or () if part.startswith("--") and "=" in part
        )
        if "--autoscaling-config" in options and options.get("--gcs-address", "").endswith(f":{port}"):
            config = yaml.safe_load(Path(options["--autoscaling-config"]).expanduser().read_bytes())
            kinds = [kind for kind in config.get("available_node_types", {}).values() if kind.get("max_workers", 1)]
            return [Size(*(kind.get("resources", {}).get(key, 0) for key in ("CPU", "GPU"))) for kind in kinds] or None
    return None
