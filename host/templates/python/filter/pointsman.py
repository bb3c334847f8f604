"""What a filter imports: the gateway's types under short names, and the verdicts."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from wit_world.exports import filter as wit
from wit_world.exports.filter import Verdict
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
    "BaseFilter",
    "Level",
    "Outcome",
    "Request",
    "Verdict",
    "Workers",
    "add_metric",
    "check_header",
    "check_pointer",
    "declare",
    "hold",
    "keep",
    "keep_all",
    "log",
    "now_ms",
    "random",
    "reject",
    "rule_id",
    "set_metric",
]


class BaseFilter(ABC):
    """Settings arrive as keyword arguments. Raise ValueError or TypeError to refuse them."""

    @abstractmethod
    def apply(self, request: Request, workers: Workers) -> Verdict:
        """Judges one placement. There is always at least one worker."""

    def finished(self, outcome: Outcome) -> None:
        """Hears once of each ticket that was let through or held."""
        return


def keep_all() -> Verdict:
    """Lets the request go on, with all the workers."""
    return wit.Verdict_KeepAll()


def keep(stays: Iterable[bool]) -> Verdict:
    """Takes True or False for each worker. If a requirement keeps none, the client gets a 503 that names it."""
    values = list(stays)
    # A list of positions would otherwise be taken for truth values.
    if not all(isinstance(value, bool) for value in values):
        raise TypeError("keep() takes True or False for each worker")
    return wit.Verdict_Keep(values)


def hold(order: float) -> Verdict:
    """Asks again when loads change. Held requests go by priority, then lowest `order`, then tenants' shares."""
    return wit.Verdict_Hold(float(order))


def reject(status: int, message: str, retry_after_ms: float | None = None) -> Verdict:
    """Answers the client with a status from 400 to 599."""
    return wit.Verdict_Reject(wit.Refusal(status, message, retry_after_ms))
