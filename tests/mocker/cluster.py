"""Dynamo's programs and their flags.

A mocker is a model of an engine, and has no HTTP port. A frontend serves the OpenAI API for the mockers of its Dynamo
namespace, which it finds through files in a shared folder.
"""

import json
from dataclasses import dataclass

import installation
from processes import Processes, next_port

MODEL = "mock"
BLOCK_TOKENS = 64
# That of Llama 3 8B in 16 bits. It sets how long a block takes to come back from host memory.
KV_BYTES_PER_TOKEN = 128 << 10


@dataclass(frozen=True)
class Engine:
    blocks: int
    host_blocks: int
    speed: float
    """The mocker's seconds in one real second."""


class Cluster:
    def __init__(self, processes: Processes) -> None:
        self._processes = processes

    def start_mocker(self, namespace: str, engine: Engine, model: str = MODEL) -> None:
        flags: dict[str, object] = {
            "--endpoint": f"dyn://{_endpoint(namespace)}",
            "--model-name": model,
            "--model-path": installation.model(),
            "--block-size": BLOCK_TOKENS,
            "--num-gpu-blocks-override": engine.blocks,
            "--speedup-ratio": engine.speed,
        }
        if engine.host_blocks:
            flags |= {"--num-host-blocks": engine.host_blocks, "--kv-bytes-per-token": KV_BYTES_PER_TOKEN}
        self._start("mocker", flags)

    def start_frontend(self, namespace: str, extra_flags: dict[str, object] | None = None) -> int:
        """Returns its port."""
        port = next_port()
        flags = {"--namespace": namespace, "--http-host": "127.0.0.1", "--http-port": port}
        self._start("frontend", flags | (extra_flags or {}))
        return port

    def start_thunderagent(self, namespace: str) -> None:
        """It serves MODEL, so the namespace's mockers need another name or the frontend would go straight to them."""
        flags = {
            "--endpoint": _endpoint(namespace),
            "--model-name": MODEL,
            "--model-path": installation.model(),
            "--router-block-size": BLOCK_TOKENS,
        }
        self._start("thunderagent_router", flags)

    def wait_for_frontend(self, port: int, mockers: int) -> None:
        self._processes.wait_for(port, "/health", lambda body: _count_mockers(body) >= mockers)
        self._processes.wait_for(port, "/v1/models", _lists_model)

    def _start(self, program: str, flags: dict[str, object]) -> None:
        variables = {
            "DYN_DISCOVERY_BACKEND": "file",
            "DYN_FILE_KV": str(self._processes.folder / "discovery"),
            "DYN_EVENT_PLANE_HOST": "127.0.0.1",
            "DYN_SYSTEM_HOST": "127.0.0.1",
            "DYN_TCP_RESPONSE_STREAM_HOST": "127.0.0.1",
            "DYN_TCP_RPC_HOST": "127.0.0.1",
            # A line for each request, or a thread for each core in every program, would take time from the mockers.
            "DYN_LOG": "error",
            "DYN_RUNTIME_NUM_WORKER_THREADS": "2",
            "HF_HUB_OFFLINE": "1",
        }
        words = [word for pair in flags.items() for word in pair]
        self._processes.start(
            f"Dynamo's {program}", [installation.python(), "-m", f"dynamo.{program}", *words], variables
        )


def _endpoint(namespace: str) -> str:
    return f"{namespace}.backend.generate"


def _count_mockers(health: bytes) -> int:
    instances = json.loads(health).get("instances", [])
    return sum(instance["component"] == "backend" and instance["endpoint"] == "generate" for instance in instances)


def _lists_model(models: bytes) -> bool:
    return any(model["id"] == MODEL for model in json.loads(models)["data"])
