"""Starting, watching and stopping a cluster's daemons. They outlive the command itself."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import ray

from sdstream.errors import InputError
from sdstream_cluster.keeper import FAILED, STARTING, Keeper, Report
from sdstream_cluster.layout import Place

NO_NODE = "waiting for its node"

_REPORT_SECONDS = 5
_STOP_SECONDS = 120
# A Ray worker lowers its own priority as it starts, and only root could raise its daemon's again.
_USUAL_PRIORITY = {"env_vars": {"RAY_worker_niceness": "0"}}


class Member(NamedTuple):
    shard: str
    role: str
    endpoint: str
    node: str
    report: Report


def start(places: Sequence[Place], flags: Sequence[str]) -> list[Member]:
    """Place the daemons, and wait for those that can start. If one fails, none is left running."""
    if _keepers():
        raise InputError("daemons already run on this Ray cluster; see `sdstream cluster status`")
    _prepare([place for place in places if not place.follows])
    try:
        for place in places:
            name = f"{place.shard}/{place.n_shards} {place.role} {place.endpoint} {place.node}"
            options = {"name": name, "lifetime": "detached", "max_restarts": -1, **_on(place)}
            ray.remote(Keeper).options(**options, runtime_env=_USUAL_PRIORITY).remote(place, flags)
        while True:
            members = status()
            for member in members:
                if member.report.state == FAILED:
                    raise InputError(f"{member.endpoint} did not start: {member.report.detail}")
            if all(member.report.state != STARTING for member in members):
                return members
            time.sleep(0.2)
    except BaseException:
        stop()
        raise


def _prepare(writers: Sequence[Place]) -> None:
    """Make the writers' folders, but only for a new cluster: later a missing one is a lost disk."""
    alive = _live_nodes()
    if any(ray.get([_has_state.options(**_on(w)).remote(w) for w in writers if w.node in alive])):
        return
    if absent := [writer.node for writer in writers if writer.node not in alive]:
        raise InputError(f"Ray has no node {absent[0]}; its nodes are {', '.join(sorted(alive))}")
    ray.get([_make_state.options(**_on(writer)).remote(writer) for writer in writers])


@ray.remote
def _has_state(place: Place) -> bool:
    return place.folder.is_dir()


@ray.remote
def _make_state(place: Place) -> None:
    place.folder.mkdir(0o700, parents=True)


def _on(place: Place) -> dict[str, Any]:
    # Ray gives a node a new id each time it joins, but this resource goes by its address.
    return {"num_cpus": 0, "resources": {f"node:{place.node}": 0.001}}


def status() -> list[Member]:
    keepers, alive = _keepers(), _live_nodes()
    asked = {name: keepers[name].report.remote() for name in keepers if name.split()[-1] in alive}
    if asked:
        ray.wait(list(asked.values()), num_returns=len(asked), timeout=_REPORT_SECONDS)
    members = []
    for name in keepers:
        try:
            report = ray.get(asked[name], timeout=0) if name in asked else Report(NO_NODE)
        except (ray.exceptions.GetTimeoutError, ray.exceptions.RayActorError):
            report = Report(STARTING)
        shard, role, endpoint, node = name.split()
        members.append(Member(shard, role, endpoint, node, report))
    return sorted(members, key=lambda m: (len(m.shard), m.shard, m.role != "writer", m.endpoint))


def stop() -> int:
    """Stop the daemons, leaving their state on the nodes. Returns how many there were."""
    keepers, alive = _keepers(), _live_nodes()
    if stopping := [keepers[name].stop.remote() for name in keepers if name.split()[-1] in alive]:
        ray.wait(stopping, num_returns=len(stopping), timeout=_STOP_SECONDS)
    for keeper in keepers.values():
        ray.kill(keeper)
    return len(keepers)


def _keepers() -> dict[str, Any]:
    return {name: ray.get_actor(name) for name in ray.util.list_named_actors()}


def _live_nodes() -> set[str]:
    return {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
