"""What became of each request, and the table that sums it up. Times are the mocker's seconds."""

from dataclasses import dataclass
from statistics import fmean

HEADER = """\
| Router | Seconds to finish | Hit rate | Mean first token (s) | Longest first token (s) |
|---|--:|--:|--:|--:|"""


@dataclass(frozen=True)
class Reply:
    first_token: float
    """From when the request was sent."""
    ended: float
    """From the start of the run."""
    prompt_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Failure:
    reason: str


def row(router: str, replies: list[Reply]) -> str:
    seconds = max(reply.ended for reply in replies)
    hit_rate = sum(reply.cached_tokens for reply in replies) / sum(reply.prompt_tokens for reply in replies)
    waits = [reply.first_token for reply in replies]
    return f"| {router} | {seconds:.1f} | {hit_rate:.1%} | {fmean(waits):.2f} | {max(waits):.2f} |"


def failed_row(router: str, reason: str) -> str:
    """It has no figures, since a router that drops requests would look the faster for it."""
    return f"| {router} | Failed: {reason} | | | |"
