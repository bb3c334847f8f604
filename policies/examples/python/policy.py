"""Shares a busy fleet fairly between tenants, by start-time fair queueing.

Each request is stamped with the work that its tenant has asked for before it. While every worker is
full, requests are held, and the gateway offers the lowest stamp first. So a tenant that sends a flood
waits behind its own requests, and a quiet one goes to the front.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from pointsman import BasePolicy, Decision, Outcome, Request, Workers, hold, least, reject, route

# What a request costs beside its prompt, in tokens.
REQUEST_TOKENS = 256
# Clients choose tenant names. Past this many, the one heard from longest ago starts afresh.
MAX_TENANTS = 10_000


@dataclass
class Queue:
    """The accounts of one model's pool."""

    now: float = 0
    """The latest stamp that was routed. A tenant earns no credit by being idle before it."""
    next_stamps: dict[str, float] = field(default_factory=dict)

    def stamp(self, tenant: str, work: float) -> float:
        stamp = max(self.now, self.next_stamps.pop(tenant, 0))
        self.next_stamps[tenant] = stamp + work
        if len(self.next_stamps) > MAX_TENANTS:
            del self.next_stamps[next(iter(self.next_stamps))]
        return stamp


@dataclass
class Policy(BasePolicy):
    max_in_flight: float = 8
    """The requests that a worker of weight 1 takes at a time."""
    header: str = "x-tenant-id"
    """The header that names the tenant. Requests without it share one account."""
    shares: dict[str, float] = field(default_factory=dict)
    """A tenant's share, if not 1."""

    def __post_init__(self) -> None:
        if not isinstance(self.header, str) or not isinstance(self.shares, dict):
            raise TypeError('`header` must be a name, and `shares` an object such as {"blue": 2}')
        if not all(isinstance(n, int | float) and n > 0 for n in [self.max_in_flight, *self.shares.values()]):
            raise ValueError("`max_in_flight` and each of `shares` must be a number above 0")
        self.queues: defaultdict[tuple[str | None, str], Queue] = defaultdict(Queue)
        # The stamp of each held request, by its ticket.
        self.held: dict[int, float] = {}

    def select(self, request: Request, workers: Workers) -> Decision:
        queue = self.queues[request.model(), workers.worker_type()]
        load = [count / weight for count, weight in zip(workers.in_flight(), workers.weights(), strict=True)]
        workers.annotate("load", load)

        has_room = min(load) < self.max_in_flight
        if not has_room and request.hold_left_ms() == 0:
            return reject(503, "the fleet stayed full for as long as a request can wait", retry_after_ms=1000)
        if not has_room and not request.can_hold():
            return reject(429, "the fleet and its queue are full", retry_after_ms=1000)

        ticket = request.ticket()
        waited = ticket in self.held
        stamp = self.held.pop(ticket) if waited else self.charge(queue, request)
        if not has_room:
            self.held[ticket] = stamp
            return hold(stamp)
        queue.now = max(queue.now, stamp)
        return route(least(load), "after_wait" if waited else "at_once")

    def charge(self, queue: Queue, request: Request) -> float:
        tenant = (request.header(self.header) or "")[:256]
        return queue.stamp(tenant, (request.prompt_tokens() + REQUEST_TOKENS) / self.shares.get(tenant, 1))

    def finished(self, outcome: Outcome) -> None:
        # A held request can end without being routed: its client leaves, or it waits too long.
        self.held.pop(outcome.ticket(), None)
