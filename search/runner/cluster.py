"""A running cluster that we join: its size, whether it can grow, and which of its nodes are fit for the study."""

import logging
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, Self, TypeVar

import psutil
import yaml

from cdcls.errors import InputError
from search.record import Manifest
from search.runner.local import leave_ray
from search.runner.node_check import DriverEnvironment, NodeCheck, code_digest
from search.runner.ray_defaults import QUIET_RAY, environment
from search.runner.resources import ResourceBundle, choose_share, slots
from search.runner.stopping import Stop

log = logging.getLogger(__name__)


# The nodes that a cluster from `ray up` is going to have, read from its autoscaler's configuration.


class Autoscaler(NamedTuple):
    """What Ray's autoscaler may start. The defaults describe a cluster without one."""

    kinds: tuple[ResourceBundle, ...] = ()  # of worker. Those of Ray's local provider have no stated size
    promised: int = 1  # the nodes that it starts unasked, and the head
    can_grow: bool = False  # beyond those

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        kinds = [kind for kind in config.get("available_node_types", {}).values() if kind.get("max_workers", 1)]
        return cls(
            kinds=tuple(ResourceBundle.of(kind.get("resources", {})) for kind in kinds),
            promised=1 + sum(kind.get("min_workers", 0) for kind in kinds),
            can_grow=any(kind.get("max_workers", 1) > kind.get("min_workers", 0) for kind in kinds),
        )


def find_autoscaler(address: str) -> Autoscaler:
    """The cluster's autoscaler, if this machine is the head on which it runs."""
    port = address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline"]):
        options = dict(
            part.split("=", 1) for part in process.info["cmdline"] or () if part.startswith("--") and "=" in part
        )
        if "--autoscaling-config" in options and options.get("--gcs-address", "").endswith(f":{port}"):
            return Autoscaler.of(yaml.safe_load(Path(options["--autoscaling-config"]).expanduser().read_bytes()))
    return Autoscaler()


T = TypeVar("T")


class Node(NamedTuple):
    id: str
    host: str
    size: ResourceBundle

    def __str__(self) -> str:
        return f"{self.host} ({self.id[:8]})"


class _PendingCheck(NamedTuple):
    answer: Any  # Ray's reference to it
    marker: IO[bytes]  # a temporary file, which only a node that shares the study's storage sees


@contextmanager
def joined(address: str, manifest: Manifest, folder: Path, stop: Stop) -> Iterator["Cluster"]:
    _check_address(address)
    with environment(QUIET_RAY):
        import ray

        ours = not ray.is_initialized()
        try:
            if ours:
                ray.init(address=address, log_to_driver=False, logging_level=logging.CRITICAL)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise InputError(
                f"The Ray cluster at {address} cannot be joined ({error}). Check it with `ray status`. To use only "
                "this machine, leave out --address and unset RAY_ADDRESS."
            ) from None
        try:
            with stop.on_signals(at_once=True):  # joining Ray replaced the handler of SIGTERM
                yield Cluster(manifest, folder.absolute(), stop)
        finally:
            if ours:
                leave_ray()


class Cluster:
    """A Ray cluster that the driver has joined. Every wait for a node ends when the launch's time is up."""

    def __init__(self, manifest: Manifest, folder: Path, stop: Stop) -> None:
        import ray

        self._manifest, self._folder, self._stop = manifest.model_dump_json(), folder, stop
        resources = manifest.study.resources
        autoscaler = find_autoscaler(ray.get_runtime_context().gcs_address) if resources.autoscale else Autoscaler()
        if resources.gpus != 0:
            self._wait_for_gpus(autoscaler)
        self.can_grow = resources.autoscale is True or autoscaler.can_grow
        sizes = [node.size for node in self.nodes()]
        if len(sizes) < autoscaler.promised:
            log.info("%d of the cluster's %d nodes are up so far.", len(sizes), autoscaler.promised)
        more_may_come = self.can_grow or len(sizes) < autoscaler.promised
        self.share = choose_share(resources, [*sizes, *autoscaler.kinds], more_may_come=more_may_come)

        variables = {name: value for name, value in os.environ.items() if name.startswith("CDCLS_")}
        self.driver_env = DriverEnvironment(code=code_digest(), variables=variables, gpu=self.share.gpus > 0)
        self.checks: dict[Node, NodeCheck] = {}  # on the living nodes that a trial has room on
        self._pending: dict[Node, _PendingCheck] = {}
        self._capacity, self._counted = 0, -1.0

    def nodes(self) -> list[Node]:
        import ray

        alive = [node for node in ray.nodes() if node["Alive"]]
        return [
            Node(node["NodeID"], node["NodeManagerHostname"], ResourceBundle.of(node["Resources"])) for node in alive
        ]

    def usable_nodes(self) -> list[Node]:
        return [node for node, result in self.checks.items() if not result.problem]

    def check_nodes(self) -> None:
        """Wait for a first node that a trial has room on, and for the verdict on each such node."""
        from ray.util import remove_placement_group

        demand = None
        if self._poll() or self._pending:
            log.info("Checking each node's code, GPUs, data and view of the study's folder.")
        while not self._stop() and (self._pending or not self.checks):
            if not self._pending and demand is None:
                log.info("Waiting for a node with %s.", self.share)
                demand = self._reserve()  # it wakes the autoscaler
            time.sleep(0.2)
            self._poll()
        if demand:
            remove_placement_group(demand)

    def require_usable_nodes(self) -> None:
        """Raise unless every node passes its check."""
        self.check_nodes()
        if problems := [f"Node {node}: {each.problem}" for node, each in self.checks.items() if each.problem]:
            raise InputError("\n".join(problems))

    def room(self) -> int:
        """How many trials the usable nodes can run at once."""
        return sum(slots(node.size, self.share) for node in self.usable_nodes())

    def capacity(self) -> int:
        """How many trials to have in flight. A node that joins is checked, and set aside if it fails."""
        if time.monotonic() < self._counted + 1:
            return self._capacity
        self._counted = time.monotonic()
        for node in self._poll():
            if problem := self.checks[node].problem:
                log.warning("Node %s: %s No trial will run on it.", node, problem)
                for _ in range(slots(node.size, self.share)):
                    self._reserve(node)
        self._capacity = self.room()
        if self.can_grow:  # trials that wait for a node are what makes an autoscaler start one
            self._capacity += max(1, self._capacity // 2)
        return self._capacity

    def run(self, node: Node, function: Callable[..., T], *arguments: Any) -> T:
        import ray

        driver_env = self.driver_env

        def briefed(*arguments: Any) -> T:
            driver_env.set_variables()
            return function(*arguments)

        try:
            return ray.get(_submit(node, briefed, *arguments))
        except ray.exceptions.RayError as error:
            raise OSError(f"Node {node}: {_cause(error)}") from None

    def _wait_for_gpus(self, autoscaler: Autoscaler) -> None:
        """Wait for a node with GPUs: `ray up` returns before a lab's workers are installed."""

        def undecided() -> bool:
            sizes = [node.size for node in self.nodes()]
            return len(sizes) < autoscaler.promised and not any(size.gpus for size in (*sizes, *autoscaler.kinds))

        if undecided():
            log.info(
                "No node has a GPU so far. Waiting for the remaining nodes. To start now on CPUs, set "
                "resources.gpus: 0."
            )
        while undecided() and not self._stop():
            time.sleep(0.5)

    def _poll(self) -> list[Node]:
        """Start the checks of new nodes, and forget dead ones. Returns the nodes whose verdicts have just come."""
        import ray

        hosts = [node for node in self.nodes() if slots(node.size, self.share)]
        self.checks = {node: self.checks[node] for node in hosts if node in self.checks}
        self._pending = {
            node: self._pending.get(node) or self._start_check(node) for node in hosts if node not in self.checks
        }
        judged = []
        for node, check in list(self._pending.items()):
            if not ray.wait([check.answer], timeout=0)[0]:
                continue
            check.marker.close()
            try:
                self.checks[node] = result = ray.get(check.answer)
            except ray.exceptions.RayTaskError as error:
                problem = f"it cannot run this cdcls ({_cause(error)}). Install the same on every node."
                self.checks[node] = result = NodeCheck(problem=problem)
            except ray.exceptions.RayError:  # the check's process died
                self._pending[node] = self._start_check(node)
                continue
            del self._pending[node]
            judged.append(node)
            if result.remark:
                log.warning("Node %s: %s", node, result.remark)
        self.driver_env.usable_nodes = [node.id for node in self.usable_nodes()]
        return judged

    def _start_check(self, node: Node) -> _PendingCheck:
        def check(*arguments: str) -> NodeCheck:  # nested, so that it is sent as code to a node that may lack ours
            from search.runner.node_check import check_node

            return check_node(*arguments)

        nearest = next(folder for folder in (self._folder, *self._folder.parents) if folder.exists())
        marker = tempfile.NamedTemporaryFile(dir=nearest, prefix=".", suffix=".partial")  # noqa: SIM115
        return _PendingCheck(
            _submit(node, check, self.driver_env.model_dump_json(), self._manifest, marker.name), marker
        )

    def _reserve(self, node: Node | None = None) -> Any:
        """Reserve a trial's share, on this node or on any, until it is removed or the driver leaves."""
        from ray.util import placement_group

        selector = [{"ray.io/node-id": node.id}] if node else None
        return placement_group([{"CPU": self.share.cpus, "GPU": self.share.gpus}], bundle_label_selector=selector)


def _submit(node: Node, function: Callable[..., Any], *arguments: Any) -> Any:
    """Run beside whatever else the node runs, with its GPUs in view."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    strategy = NodeAffinitySchedulingStrategy(node.id, soft=False)
    task = ray.remote(max_calls=1)(function)  # its process ends, and gives back the memory
    return task.options(num_cpus=0, scheduling_strategy=strategy).remote(*arguments)


def _cause(error: BaseException) -> str:
    cause = getattr(error, "cause", error)
    return f"{type(cause).__name__}: {cause}"


def _check_address(address: str) -> None:
    """Raise if nothing answers at the address. Ray itself would keep trying for minutes."""
    if "://" in address:
        raise InputError(
            f"--address {address}: cdcls has to run on a node of the cluster. Run it there with --address auto, or "
            "send it there with `ray job submit`."
        )
    host, _, port = address.rpartition(":")
    if address != "auto":
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except (OSError, ValueError, OverflowError) as error:
            raise InputError(f"No Ray cluster answers at {address} ({error}). Give its head's HOST:PORT.") from None
