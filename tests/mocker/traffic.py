"""Makes the sessions that a run plays. Prompts are token ids, and all times are the mocker's seconds."""

import functools
import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from random import Random

from errors import HarnessError

# Ordinary tokens of the tokenizer that `install` fetches.
VOCABULARY = range(100, 49_000)
TRACE_BLOCK_TOKENS = 512
# Mooncake's conversations come about three a second, which would leave four engines with little to do.
TRACE_SPEEDUP = 2.5
# Near the rate of that trace once it is sped up.
CHAT_REQUESTS_PER_SEC = 8
# Under the context length that `install` sets, however many turns are asked for.
MAX_CHAT_TOKENS = 120_000


@dataclass(frozen=True)
class Turn:
    pause: float
    """The wait before it is sent: from the session's last reply, or from the start of the run for a first turn."""
    prompt: bytes
    """As JSON, so that encoding it takes no time from the run."""
    output_tokens: int


@dataclass(frozen=True)
class Session:
    turns: list[Turn]
    name: str | None = None
    """A session with a name tells the router that name, and when it has ended."""


def agents(count: int, turns: int, seed: int) -> list[Session]:
    """Agents share their tools' descriptions, each has a long context, and a tool runs for a second between turns.

    Sixty-four agents of eight turns need about 1.8 times the caches of four workers with 4,096 blocks.
    """
    random = Random(seed)
    tools = _tokens(random, 2000)
    sessions = []
    for number in range(count):
        history = tools + _tokens(random, random.randint(16_000, 36_000))
        pause = number / 10
        script = []
        for _ in range(turns):
            script.append(Turn(pause, _encode(history), random.randint(60, 140)))
            history += _tokens(random, 600)
            pause = random.uniform(0.5, 1.5)
        sessions.append(Session(script, f"agent-{number}"))
    return sessions


def conversations(requests: int, max_turns: int, seed: int) -> list[Session]:
    """People arrive at random, each with one of a few system prompts and a document, and read between turns."""
    random = Random(seed)
    system_prompts = [_tokens(random, 1000) for _ in range(4)]
    sessions = []
    arrival = 0.0
    while requests > 0:
        # Most conversations are short.
        turns = min(1 + int(random.expovariate(1 / 2)), max_turns, requests)
        history = random.choice(system_prompts) + _tokens(random, 100 + int(random.expovariate(1 / 10_000)))
        pause = arrival
        script = []
        for _ in range(turns):
            output_tokens = random.randint(50, 600)
            script.append(Turn(pause, _encode(history[:MAX_CHAT_TOKENS]), output_tokens))
            history += _tokens(random, output_tokens + random.randint(20, 400))
            pause = random.uniform(2, 10)
        sessions.append(Session(script))
        requests -= turns
        arrival += random.expovariate(CHAT_REQUESTS_PER_SEC / turns)
    return sessions


def trace(path: Path, requests: int, seed: int) -> list[Session]:
    """The first requests of a Mooncake trace. Each is sent at its own time, whether or not earlier ones have ended."""

    @functools.cache
    def block(hash_id: int) -> list[int]:
        return _tokens(Random(f"{seed}/{hash_id}"), TRACE_BLOCK_TOKENS)

    try:
        with path.open() as lines:
            rows = [json.loads(line) for line in itertools.islice(filter(str.strip, lines), requests)]
        if not rows:
            raise HarnessError(f"{path} has no requests")
        first_ms = min(row["timestamp"] for row in rows)
        sessions = []
        for row in rows:
            arrival = (row["timestamp"] - first_ms) / 1000 / TRACE_SPEEDUP
            prompt = [token for hash_id in row["hash_ids"] for token in block(hash_id)]
            turn = Turn(arrival, _encode(prompt[: row["input_length"]]), max(row["output_length"], 1))
            sessions.append(Session([turn]))
        return sessions
    except OSError as error:
        raise HarnessError(f"cannot read {path}: {error.strerror}") from error
    except (KeyError, TypeError, ValueError) as error:
        fields = "timestamp, input_length, output_length and hash_ids"
        raise HarnessError(f"each line of {path} must be a JSON object with {fields} ({error})") from error


def _tokens(random: Random, count: int) -> list[int]:
    return random.choices(VOCABULARY, k=count)


def _encode(tokens: list[int]) -> bytes:
    return json.dumps(tokens, separators=(",", ":")).encode()
