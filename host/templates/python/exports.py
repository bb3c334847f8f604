"""Joins policy.py to the component's exports."""

import json
from typing import get_args

import policy
from componentize_py_types import Err
from pointsman import BasePolicy, Decision, Outcome, Request, Workers

_DECISIONS = get_args(Decision)

# The bindings make a new object for each exported function, so `self` cannot hold the policy.
_policy: BasePolicy


class Policy:
    def configure(self, settings: str) -> None:
        global _policy
        try:
            _policy = policy.Policy(**json.loads(settings))
        except (TypeError, ValueError) as error:
            raise Err(str(error)) from error

    def select(self, request: Request, workers: Workers) -> Decision:
        decision = _policy.select(request, workers)
        if type(decision) not in _DECISIONS:
            raise TypeError(f"select must return route(), hold(), reject() or skip(), not {decision!r}")
        return decision


class Observer:
    def finished(self, outcome: Outcome) -> None:
        _policy.finished(outcome)
