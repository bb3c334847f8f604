"""What a policy imports: the gateway's types under short names, and the decisions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from wit_world.exports import policy as wit
from wit_world.exports.policy import Decision
from wit_world.imports.host import (
    Level,
    Outcome,
    Request,
    Workers,
    add_metric,
    check_header,
    check_pointer,
    declare,
    log,
    now_ms,
    random,
    rule_id,
    set_metric,
)

__all__ = [
    "BasePolicy",
    "Decision",
    "Level",
    "Outcome",
    "Request",
    "Workers",
    "add_metric",
    "check_header",
    "check_pointer",
    "declare",
    "hold",
    "least",
    "log",
    "now_ms",
    "random",
    "reject",
    "route",
    "rule_id",
    "set_metric",
    "skip",
]


class BasePolicy(ABC):
    """Settings arrive as keyword arguments. Raise ValueError or TypeError to refuse them."""

    @abstractmethod
    def select(self, request: Request, workers: Workers) -> Decision:
        """Places one request. There is always at least one worker."""

    def finished(self, outcome: Outcome) -> None:
        """Hears once of each ticket that was routed or held."""
        return


def route(index: int, branch: str) -> Decision:
    """Sends the request to the worker at `index`. The `branch` says why, and is counted in the metrics."""
    if index < 0:
        raise IndexError(f"a worker's index cannot be {index}")
    return wit.Decision_Route(wit.Choice(index, branch))


def hold(order: float) -> Decision:
    """Asks again when loads change. Held requests go by priority, then lowest `order`, then tenants' shares."""
    return wit.Decision_Hold(float(order))


def reject(status: int, message: str, retry_after_ms: float | None = None) -> Decision:
    """Answers the client with a status from 400 to 599."""
    return wit.Decision_Reject(wit.Refusal(status, message, retry_after_ms))


def skip() -> Decision:
    """For the "prefill" pool only: lets the decode worker do the prefill itself."""
    return wit.Decision_Skip()


def least(values: Sequence[float]) -> int:
    """The position of the least value. Ties are drawn at random, so that an idle fleet is used evenly."""
    lowest = min(values)
    ties = [index for index, value in enumerate(values) if value == lowest]
    return ties[int(random() * len(ties))]
