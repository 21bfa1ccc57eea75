"""The nodes that a cluster from `ray up` is going to have, read from its autoscaler's configuration."""

from pathlib import Path
from typing import Any, NamedTuple, Self

import psutil
import yaml

from search.runner.resources import ResourceBundle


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
