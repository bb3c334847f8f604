"""Keeps one region's requests on that region's workers."""

from dataclasses import dataclass

from pointsman import BaseFilter, Request, Verdict, Workers, keep, keep_all


@dataclass
class Filter(BaseFilter):
    """The fields are the operator's settings."""

    region: str = "eu"

    def apply(self, request: Request, workers: Workers) -> Verdict:
        wanted = request.header("x-region") or ""
        if wanted.lower() != self.region.lower():
            return keep_all()
        return keep(workers.label_equals("region", self.region))
