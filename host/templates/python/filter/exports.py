"""Joins rule.py to the component's exports."""

import json
from typing import get_args

import rule
from componentize_py_types import Err
from pointsman import BaseFilter, Outcome, Request, Verdict, Workers

_VERDICTS = get_args(Verdict)

# The bindings make a new object for each exported function, so `self` cannot hold the filter.
_filter: BaseFilter


class Filter:
    def configure(self, settings: str) -> None:
        global _filter
        try:
            _filter = rule.Filter(**json.loads(settings))
        except (TypeError, ValueError) as error:
            raise Err(str(error)) from error

    def apply(self, request: Request, workers: Workers) -> Verdict:
        verdict = _filter.apply(request, workers)
        if type(verdict) not in _VERDICTS:
            raise TypeError(f"apply must return keep_all(), keep(), hold() or reject(), not {verdict!r}")
        return verdict


class Observer:
    def finished(self, outcome: Outcome) -> None:
        _filter.finished(outcome)
