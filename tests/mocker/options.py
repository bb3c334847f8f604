"""The benchmark's command line."""

import argparse
import math
import os
from pathlib import Path

from cluster import BLOCK_TOKENS
from routers import KV_ROUTER, THUNDERAGENT

DEFAULT_BLOCKS = {"agents": 4096, "chat": 16384}


def parse(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("traffic", choices=DEFAULT_BLOCKS)
    add("routers", metavar="ROUTER", nargs="+", type=_router, help="a pointsman binary, `dynamo` or `thunderagent`")
    add("--workers", type=count, default=4, help="mockers behind each router (default: 4)")
    add("--blocks", type=count, help=f"blocks of {BLOCK_TOKENS} tokens on each GPU (default: 4096; for chat, 16384)")
    add("--host-blocks", type=int, default=0, help="blocks that each worker can offload to host memory (default: 0)")
    add("--speed", type=positive, default=0.5, help="the mocker's seconds in a real second (default: 0.5)")
    add("--seed", type=int, default=1, help="for the traffic (default: 1)")
    add("--agents", type=count, default=64, help="for agents: how many there are (default: 64)")
    add("--turns", type=count, default=8, help="each agent's turns, or the most in a conversation (default: 8)")
    add("--requests", type=count, default=600, help="for chat: how many to send (default: 600)")
    add("--trace", type=Path, metavar="FILE", help="for chat: a Mooncake trace (default: synthetic conversations)")
    add("--time-limit", type=positive, default=1800, metavar="SECS", help="real time for each router (default: 1800)")

    options = parser.parse_args()
    if options.trace and options.traffic != "chat":
        parser.error("--trace is only for chat")
    if options.host_blocks < 0:
        parser.error("--host-blocks must be 0 or more")
    options.blocks = options.blocks or DEFAULT_BLOCKS[options.traffic]
    return options


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a whole number from 1")
    return int(text)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be a number above 0")
    return float(text)


def _router(text: str) -> str:
    if text in (KV_ROUTER, THUNDERAGENT) or (os.path.isfile(text) and os.access(text, os.X_OK)):
        return text
    raise argparse.ArgumentTypeError(f"{text} is not an executable file, `{KV_ROUTER}` or `{THUNDERAGENT}`")
