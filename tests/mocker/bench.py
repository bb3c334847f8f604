#!/usr/bin/env python3
"""Compares routers on NVIDIA Dynamo's mocker, a model of an engine, and prints a Markdown row for each.

    tests/mocker/install target/dynamo
    export DYNAMO=target/dynamo
    tests/mocker/bench.py agents target/release/pointsman dynamo thunderagent

Every router gets new mockers and the same traffic. Times are in the mocker's seconds. The mocker keeps time by sleeping,
so a busy machine stretches them: use a quiet one, or lower --speed.
"""

import asyncio
import sys
import time
from argparse import Namespace

import installation
import results
import routers
import traffic
from cluster import Engine
from errors import HarnessError
from isolation import isolate
from options import parse
from processes import Processes, exit_on_signals

# A router that serves may not yet have read its workers' gauges or subscribed to their KV events, and none says when.
SETTLE_SECS = 10


def make_sessions(options: Namespace) -> list[traffic.Session]:
    if options.traffic == "agents":
        return traffic.agents(options.agents, options.turns, options.seed)
    if options.trace:
        return traffic.trace(options.trace, options.requests, options.seed)
    return traffic.conversations(options.requests, options.turns, options.seed)


def measure(router: str, sessions: list[traffic.Session], options: Namespace) -> list[results.Reply]:
    """Raises unless every request got its whole reply."""
    # It needs aiohttp, which we have only after `switch_interpreter`.
    from client import play

    engine = Engine(options.blocks, options.host_blocks, options.speed)
    with Processes() as processes:
        port = routers.start(router, processes, engine, options.workers)
        time.sleep(SETTLE_SECS)
        ends_apart = router == routers.THUNDERAGENT
        played = asyncio.run(play(sessions, port, options.speed, options.time_limit, ends_apart=ends_apart))
        processes.check()

    failures = [result for result in played if isinstance(result, results.Failure)]
    if failures:
        raise HarnessError(f"{len(failures)} of {len(played)} requests failed\nThe first: {failures[0].reason}")
    return [result for result in played if isinstance(result, results.Reply)]


def main() -> int:
    options = parse(__doc__)
    installation.switch_interpreter()
    isolate()
    exit_on_signals()
    sessions = make_sessions(options)

    status = 0
    print(results.HEADER, flush=True)
    for router in options.routers:
        try:
            print(results.row(router, measure(router, sessions, options)), flush=True)
        except HarnessError as error:
            summary, _, details = str(error).partition("\n")
            print(results.failed_row(router, summary), flush=True)
            if details:
                print(details, file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except HarnessError as error:
        sys.exit(f"error: {error}")
