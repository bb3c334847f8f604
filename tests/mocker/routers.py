"""Puts each kind of router in front of a fleet of mockers."""

from pathlib import Path

from cluster import Cluster, Engine
from processes import Processes, next_port

KV_ROUTER = "dynamo"
THUNDERAGENT = "thunderagent"
NAMESPACE = "fleet"


def start(router: str, processes: Processes, engine: Engine, workers: int) -> int:
    """Returns the router's port, once it serves. A `router` that is not one of Dynamo's is a pointsman binary."""
    if router == KV_ROUTER:
        return _start_kv_router(processes, engine, workers)
    if router == THUNDERAGENT:
        return _start_thunderagent(processes, engine, workers)
    return _start_pointsman(Path(router).resolve(), processes, engine, workers)


def _start_kv_router(processes: Processes, engine: Engine, workers: int) -> int:
    cluster = Cluster(processes)
    for _ in range(workers):
        cluster.start_mocker(NAMESPACE, engine)
    port = cluster.start_frontend(NAMESPACE, {"--router-mode": "kv", "--router-min-initial-workers": workers})
    cluster.wait_for_frontend(port, workers)
    return port


def _start_thunderagent(processes: Processes, engine: Engine, workers: int) -> int:
    cluster = Cluster(processes)
    for _ in range(workers):
        cluster.start_mocker(NAMESPACE, engine, model="behind-thunderagent")
    cluster.start_thunderagent(NAMESPACE)
    port = cluster.start_frontend(NAMESPACE)
    cluster.wait_for_frontend(port, workers)
    return port


def _start_pointsman(binary: Path, processes: Processes, engine: Engine, workers: int) -> int:
    # A mocker and a frontend with a namespace to themselves look like one engine with a URL.
    cluster = Cluster(processes)
    worker_ports = []
    for number in range(workers):
        cluster.start_mocker(f"worker{number}", engine)
        worker_ports.append(cluster.start_frontend(f"worker{number}"))
    for worker_port in worker_ports:
        cluster.wait_for_frontend(worker_port, mockers=1)

    port = next_port()
    urls = [f"http://127.0.0.1:{worker_port}" for worker_port in worker_ports]
    command = [binary, "--port", port, "--admin-port", next_port(), "--no-state", "--worker-urls", *urls]
    processes.start("pointsman", command, {"XDG_CACHE_HOME": str(processes.folder)})
    processes.wait_for(port, "/readiness")
    return port
