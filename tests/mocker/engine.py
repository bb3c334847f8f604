#!/usr/bin/env python3
"""Serves one of Dynamo's mockers on 127.0.0.1, for a test that needs an engine which we did not write.

Once it serves the model "mock", it prints its URL on a line; until then the port refuses connections.
It stops when its standard input closes, or after five minutes. DYNAMO names the folder that `install` filled.
"""

import argparse
import os
import signal
import socket
import sys
import threading
import time

import relay
from cluster import BLOCK_TOKENS, Cluster, Engine
from errors import HarnessError
from isolation import isolate
from options import count, positive
from processes import Processes, exit_on_signals

LIFETIME_SECS = 300
NAMESPACE = "engine"


def bind(port: int) -> socket.socket:
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise HarnessError(f"cannot use port {port}: {error}") from error
    return listener


def ring_when_stdin_closes() -> None:
    """Brings the alarm forward, which interrupts the main thread even while it waits for Dynamo to start."""
    while os.read(sys.stdin.fileno(), 4096):
        pass
    signal.setitimer(signal.ITIMER_REAL, 0.001)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--port", type=int, required=True, help="0 takes a free one")
    parser.add_argument("--blocks", type=count, required=True, help=f"the KV cache, in blocks of {BLOCK_TOKENS} tokens")
    parser.add_argument("--speed", type=positive, default=1, help="the mocker's seconds in a real second (default: 1)")
    options = parser.parse_args()

    # The listener is made first, so it stays in the caller's network namespace. Nothing else of Dynamo's is reachable.
    listener = bind(options.port)
    isolate()
    exit_on_signals()
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(0))
    signal.alarm(LIFETIME_SECS)

    with Processes() as processes:
        cluster = Cluster(processes)
        cluster.start_mocker(NAMESPACE, Engine(options.blocks, host_blocks=0, speed=options.speed))
        frontend_port = cluster.start_frontend(NAMESPACE)
        threading.Thread(target=ring_when_stdin_closes, daemon=True).start()
        cluster.wait_for_frontend(frontend_port, mockers=1)

        relay.start(listener, frontend_port)
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        while True:
            processes.check()
            time.sleep(0.25)


if __name__ == "__main__":
    try:
        main()
    except HarnessError as error:
        sys.exit(f"error: {error}")
