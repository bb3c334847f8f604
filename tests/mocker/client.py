"""Plays sessions against a router, as streamed completions."""

import asyncio
import json
import time
from typing import Any

import aiohttp
from cluster import MODEL
from errors import HarnessError
from results import Failure, Reply
from traffic import Session, Turn

SESSION_HEADER = "x-dynamo-session-id"
FINAL_HEADER = "x-dynamo-session-final"
PATH = "/v1/completions"


async def play(
    sessions: list[Session], port: int, speed: float, time_limit: float, *, ends_apart: bool
) -> list[Reply | Failure]:
    """With `ends_apart`, a session's end is a request of its own and not a header on its last turn.

    Thunderagent needs that, since it generates nothing for a request that has the header.
    """
    # No request may wait for a connection, or find that an idle one has just been closed.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    no_timeout = aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector, timeout=no_timeout) as http:
        player = _Player(http, speed, ends_apart)
        try:
            async with asyncio.timeout(time_limit):
                played = await asyncio.gather(*map(player.play, sessions))
        except TimeoutError:
            raise HarnessError(f"not finished after {time_limit:g} real seconds; see --time-limit") from None
    return [result for results in played for result in results]


class _Player:
    def __init__(self, http: aiohttp.ClientSession, speed: float, ends_apart: bool) -> None:
        self._http = http
        self._speed = speed
        self._ends_apart = ends_apart
        self._began = time.monotonic()

    async def play(self, session: Session) -> list[Reply | Failure]:
        headers = {SESSION_HEADER: session.name} if session.name else {}
        final_headers = headers | {FINAL_HEADER: "true"} if session.name else {}
        results: list[Reply | Failure] = []
        for turn in session.turns:
            await asyncio.sleep(turn.pause / self._speed)
            ends_session = turn is session.turns[-1] and not self._ends_apart
            try:
                results.append(await self._complete(turn, final_headers if ends_session else headers))
            except (aiohttp.ClientError, ValueError) as error:
                results.append(Failure(repr(error)))

        if session.name and self._ends_apart:
            await self._announce_end(final_headers)
        return results

    def _now(self) -> float:
        return (time.monotonic() - self._began) * self._speed

    async def _complete(self, turn: Turn, headers: dict[str, str]) -> Reply | Failure:
        body = aiohttp.BytesPayload(_body(turn), content_type="application/json")
        sent = self._now()
        first_token: float | None = None
        usage: dict[str, Any] = {}
        last_event = b""
        is_done = False
        async with self._http.post(PATH, data=body, headers=headers) as response:
            if response.status != 200:
                return Failure(f"status {response.status}: {(await response.text())[:300]}")
            # Only the usage is parsed, since the client shares its cores with the mockers.
            async for line in response.content:
                if not line.startswith(b"data:"):
                    continue
                if line.rstrip().endswith(b"[DONE]"):
                    is_done = True
                    continue
                last_event = line
                if first_token is None and b'"choices"' in line:
                    first_token = self._now() - sent
                if b'"prompt_tokens"' in line:
                    usage = json.loads(line.removeprefix(b"data:")).get("usage") or {}

        is_whole = is_done and usage.get("completion_tokens") == turn.output_tokens
        if first_token is None or not is_whole:
            return Failure(f"a stream of {turn.output_tokens} tokens was cut short after {last_event[:400]!r}")
        details = usage.get("prompt_tokens_details") or {}
        return Reply(first_token, self._now(), usage["prompt_tokens"], details.get("cached_tokens") or 0)

    async def _announce_end(self, headers: dict[str, str]) -> None:
        """The answer is empty by design, so it is not judged."""
        body = {"model": MODEL, "prompt": "end", "max_tokens": 1}
        try:
            async with self._http.post(PATH, json=body, headers=headers) as response:
                await response.read()
        except aiohttp.ClientError as error:
            raise HarnessError(f"cannot end a session: {error!r}") from error


def _body(turn: Turn) -> bytes:
    fields = {
        "model": MODEL,
        "max_tokens": turn.output_tokens,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    return json.dumps(fields).encode().removesuffix(b"}") + b', "prompt": ' + turn.prompt + b"}"
