"""Routes to the worker with the least work for its weight."""

from dataclasses import dataclass

from pointsman import BasePolicy, Decision, Request, Workers, least, route


@dataclass
class Policy(BasePolicy):
    """The fields are the operator's settings."""

    request_tokens: float = 500
    """The price of a request in flight, in tokens."""
    avoid: str | None = None
    """The URL of a worker to drain."""

    def __post_init__(self) -> None:
        if not isinstance(self.request_tokens, int | float) or not 0 <= self.request_tokens <= 1e9:
            raise ValueError("`request_tokens` must be a number from 0 to 1e9")

    def select(self, request: Request, workers: Workers) -> Decision:
        prompt = request.prompt_tokens()
        columns = workers.prefill_tokens(), workers.cached_tokens(), workers.in_flight(), workers.weights()
        cost = [
            (queued + prompt - cached + self.request_tokens * in_flight) / weight
            for queued, cached, in_flight, weight in zip(*columns, strict=True)
        ]

        if self.avoid:
            for index, url in enumerate(workers.label("url")):
                if url == self.avoid:
                    cost[index] += 1e15

        workers.annotate("cost", cost)
        return route(least(cost), "least_work")
