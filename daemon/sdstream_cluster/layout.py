"""Where each daemon of a cluster runs. It follows from the list of nodes, so it never moves."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sdstream.errors import InputError


@dataclass(frozen=True)
class Place:
    """One daemon: a writer, or a replica that follows one."""

    node: str
    port: int
    shard: int
    n_shards: int
    folder: Path
    follows: str | None

    @property
    def endpoint(self) -> str:
        return _endpoint(self.node, self.port)

    @property
    def role(self) -> str:
        return "replica" if self.follows else "writer"

    def flags(self) -> list[str]:
        """For `sdstream serve`."""
        return [
            *("--bind", self.endpoint, "--state-dir", str(self.folder)),
            *("--shard", f"{self.shard}/{self.n_shards}"),
            *(("--follow", self.follows) if self.follows else ()),
        ]


def lay_out(nodes: Sequence[str], n_replicas: int, port: int, state_dir: Path) -> list[Place]:
    """Each node gets a writer, whose replicas go to the nodes after it."""
    if len(set(nodes)) < len(nodes):
        raise InputError("a node is named twice")
    if n_replicas >= len(nodes):
        raise InputError(
            f"each replica needs a node other than its writer's, so {len(nodes)} nodes allow "
            f"at most {len(nodes) - 1}"
        )
    if not state_dir.is_absolute():
        raise InputError("the state directory is a path on every node, so it must be absolute")
    return [
        Place(
            node=nodes[(shard + copy) % len(nodes)],
            port=port + copy,
            shard=shard,
            n_shards=len(nodes),
            folder=state_dir / (f"shard-{shard}" + (f"-replica-{copy}" if copy else "")),
            follows=_endpoint(home, port) if copy else None,
        )
        for shard, home in enumerate(nodes)
        for copy in range(n_replicas + 1)
    ]


def _endpoint(node: str, port: int) -> str:
    return f"tcp://[{node}]:{port}" if ":" in node else f"tcp://{node}:{port}"
