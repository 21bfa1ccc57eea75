"""A running cluster that we join: its size, whether it can grow, and which of its nodes are fit for the study."""

import logging
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from cdcls.errors import InputError
from search.record import Head
from search.runner.autoscaler import Autoscaler, find_autoscaler
from search.runner.fitness import Briefing, Fitness, code_digest
from search.runner.local import leave_ray
from search.runner.quiet import QUIET_RAY, environment
from search.runner.resources import Size, choose_share, slots
from search.runner.stopping import Stop

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class Node(NamedTuple):
    id: str
    host: str
    size: Size

    def __str__(self) -> str:
        return f"{self.host} ({self.id[:8]})"


class _Check(NamedTuple):
    answer: Any  # Ray's reference to it
    witness: IO[bytes]  # a temporary file, which only a node that shares the study's storage sees


@contextmanager
def joined(address: str, head: Head, folder: Path, stop: Stop) -> Iterator["Cluster"]:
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
            with stop.on_signals(at_once=True):  # joining Ray replaced the handler of SIGTERM
                yield Cluster(head, folder.absolute(), stop)
        finally:
            if ours:
                leave_ray()


class Cluster:
    """Every wait for a node ends when the launch's time is up."""

    def __init__(self, head: Head, folder: Path, stop: Stop) -> None:
        import ray

        self._head, self._folder, self._stop = head.model_dump_json(), folder, stop
        resources = head.study.resources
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
        self.briefing = Briefing(code=code_digest(), variables=variables, gpu=self.share.gpus > 0)
        self.verdicts: dict[Node, Fitness] = {}  # on the living nodes that a trial has room on
        self._checks: dict[Node, _Check] = {}
        self._capacity, self._counted = 0, -1.0

    def nodes(self) -> list[Node]:
        import ray

        alive = [node for node in ray.nodes() if node["Alive"]]
        return [Node(node["NodeID"], node["NodeManagerHostname"], Size.of(node["Resources"])) for node in alive]

    def fit_nodes(self) -> list[Node]:
        return [node for node, verdict in self.verdicts.items() if not verdict.problem]

    def examine(self) -> None:
        """Wait for a first node that a trial has room on, and for the verdict on each such node."""
        from ray.util import remove_placement_group

        demand = None
        if self._poll() or self._checks:
            log.info("Checking each node's code, GPUs, data and view of the study's folder.")
        while not self._stop() and (self._checks or not self.verdicts):
            if not self._checks and demand is None:
                log.info("Waiting for a node with %s.", self.share)
                demand = self._reserve()  # it wakes the autoscaler
            time.sleep(0.2)
            self._poll()
        if demand:
            remove_placement_group(demand)

    def require_fitness(self) -> None:
        """Before any trial, every node has to pass."""
        self.examine()
        if problems := [f"Node {node}: {each.problem}" for node, each in self.verdicts.items() if each.problem]:
            raise InputError("\n".join(problems))

    def capacity(self) -> int:
        """How many trials to have in flight. A node that joins is checked, and set aside if it fails."""
        if time.monotonic() < self._counted + 1:
            return self._capacity
        self._counted = time.monotonic()
        for node in self._poll():
            if problem := self.verdicts[node].problem:
                log.warning("Node %s: %s No trial will run on it.", node, problem)
                for _ in range(slots(node.size, self.share)):
                    self._reserve(node)
        self._capacity = sum(slots(node.size, self.share) for node in self.fit_nodes())
        if self.can_grow:  # trials that wait for a node are what makes an autoscaler start one
            self._capacity += max(1, self._capacity // 2)
        return self._capacity

    def run(self, node: Node, function: Callable[..., Result], *arguments: Any) -> Result:
        import ray

        briefing = self.briefing

        def briefed(*arguments: Any) -> Result:
            briefing.set_variables()
            return function(*arguments)

        try:
            return ray.get(_submit(node, briefed, *arguments))
        except ray.exceptions.RayError as error:
            raise OSError(f"Node {node}: {_cause(error)}") from None

    def _wait_for_gpus(self, autoscaler: Autoscaler) -> None:
        """`ray up` returns before a lab's workers are installed, and the GPUs may all be theirs."""

        def undecided() -> bool:
            sizes = [node.size for node in self.nodes()]
            return len(sizes) < autoscaler.promised and not any(size.gpus for size in (*sizes, *autoscaler.kinds))

        if undecided():
            log.info("No node has a GPU so far. Waiting for the others; with resources.gpus: 0 it starts without them.")
        while undecided() and not self._stop():
            time.sleep(0.5)

    def _poll(self) -> list[Node]:
        """Start the checks of new nodes, and forget dead ones. Returns the nodes whose verdicts have just come."""
        import ray

        hosts = [node for node in self.nodes() if slots(node.size, self.share)]
        self.verdicts = {node: self.verdicts[node] for node in hosts if node in self.verdicts}
        self._checks = {
            node: self._checks.get(node) or self._start_check(node) for node in hosts if node not in self.verdicts
        }
        judged = []
        for node, check in list(self._checks.items()):
            if not ray.wait([check.answer], timeout=0)[0]:
                continue
            check.witness.close()
            try:
                self.verdicts[node] = verdict = ray.get(check.answer)
            except ray.exceptions.RayTaskError as error:
                problem = f"it cannot run this cdcls ({_cause(error)}). Install the same on every node."
                self.verdicts[node] = verdict = Fitness(problem=problem)
            except ray.exceptions.RayError:  # the check's process died
                self._checks[node] = self._start_check(node)
                continue
            del self._checks[node]
            judged.append(node)
            if verdict.remark:
                log.warning("Node %s: %s", node, verdict.remark)
        self.briefing.fit = [node.id for node in self.fit_nodes()]
        return judged

    def _start_check(self, node: Node) -> _Check:
        def check(*arguments: str) -> Fitness:  # nested, so that it is sent as code to a node that may lack ours
            from search.runner.fitness import examine

            return examine(*arguments)

        nearest = next(folder for folder in (self._folder, *self._folder.parents) if folder.exists())
        witness = tempfile.NamedTemporaryFile(dir=nearest, prefix=".", suffix=".partial")  # noqa: SIM115
        return _Check(_submit(node, check, self.briefing.model_dump_json(), self._head, witness.name), witness)

    def _reserve(self, node: Node | None = None) -> Any:
        """A trial's share, on this node or on any. It is held until it is removed or the driver leaves."""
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
    """Ray itself would keep trying for minutes."""
    if "://" in address:
        raise InputError(f"--address {address}: the driver has to run inside the cluster. Use `ray job submit`.")
    host, _, port = address.rpartition(":")
    if address != "auto":
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except (OSError, ValueError, OverflowError) as error:
            raise InputError(f"No Ray cluster answers at {address} ({error}). Give its head's HOST:PORT.") from None
