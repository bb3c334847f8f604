"""Stand-ins for what the gateway shows, to be filled in by a test. `wit/policy.wit` says what each value means.

Each keyword is the name of a method, and gives what that method returns:

    Workers(2, in_flight=[0, 3], labels={"region": ["eu", None]})
    Request(prompt_tokens=4000, headers={"x-region": "eu"})

The three `waiting_` lists have an entry for each waiting request, and are empty unless they are given.

What a rule has asked for is then in the request's `fields`, `removed_fields`, `output_cap`, `set_headers` (where a
removal is None), `reply_headers`, `sent_to`, `charges` and `reason`, and in this module's `metrics`. The gateway
refuses some edits that these take, which `pointsman policy check` shows.

The keys of `counters` are `(name, key)` or `(name, key, window_ms)`.
"""

import json
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import make_dataclass
from random import Random
from types import ModuleType
from typing import Any

_MAX_FIELD_BYTES = 64 * 1024

logged: list[str] = []
declared: list[str] = []
# A key is a metric's name followed by its sorted labels, as in ("long", ("tenant", "blue")).
metrics: dict[tuple[Any, ...], float] = {}
clock_ms = 0.0


class _Given:
    """Has a method for each of `defaults`, which returns the given value or else the default."""

    def __init__(self, defaults: dict[str, Any], given: dict[str, Any]) -> None:
        if unknown := given.keys() - defaults.keys():
            raise TypeError(f"there is no {', '.join(unknown)}; give any of {', '.join(defaults)}")
        self._values = defaults | given

    def __getattr__(self, name: str) -> Callable[[], Any]:
        if name not in self._values:
            raise AttributeError(name)
        value = self._values[name]
        return lambda: list(value) if isinstance(value, list) else value


class Request(_Given):
    def __init__(
        self,
        headers: dict[str, str] | None = None,
        body: Any = None,
        text: str = "",
        tokens: Sequence[int] = (),
        media: dict[str, float] | None = None,
        tenant_limits: dict[str, float] | None = None,
        allowed_models: Sequence[str] | None = None,
        counters: dict[tuple[Any, ...], float] | None = None,
        counter_unheard: float = 0.0,
        **given: Any,
    ) -> None:
        defaults: dict[str, Any] = {
            "model": None,
            "adapter": None,
            "session": None,
            "max_output_tokens": None,
            "id": "",
            "ticket": 0,
            "path": "",
            "tenant": None,
            "priority": 0.0,
            "tenant_weight": 1.0,
            "tenant_max_in_flight": None,
            "tenant_in_flight": 0.0,
            "tenant_active_tokens": 0.0,
            "tenant_held": 0.0,
            "inferred_session": None,
            "session_pause_ms": None,
            "session_resident_ms": None,
            "return_share": None,
            "session_turns": 0.0,
            "session_in_flight": 0.0,
            "session_tokens": 0.0,
            "held_ms": 0.0,
            "can_hold": True,
            "others_held": 0,
            "hold_left_ms": 60_000.0,
            "prompt_tokens": len(tokens) or math.ceil(len(text) / 4),
        }
        super().__init__(defaults, given)

        self._headers = {name.lower(): value for name, value in (headers or {}).items()}
        self._body = body
        self._text = text
        self._tokens = list(tokens)
        self._media = {"image": 0.0, "audio": 0.0, "video": 0.0} | (media or {})
        self._tenant_limits = tenant_limits or {}
        self._allowed_models = allowed_models
        self._counters = counters or {}
        self._counter_unheard = counter_unheard

        # What the rule has asked for.
        self.line: tuple[str, float] | None = None
        self.reason: str | None = None
        self.skips_outcome = False
        self.tenant_cap: float | None = None
        self.fields: dict[str, Any] = {}
        self.removed_fields: set[str] = set()
        self.output_cap: float | None = None
        self.set_headers: dict[str, str | None] = {}
        self.reply_headers: dict[str, str] = {}
        self.sent_to: str | None = None
        # By name, key and window. A value is one amount, or an amount each for an uncached, a cached and an output token.
        self.charges: dict[tuple[str, str, float], float | tuple[float, float, float]] = {}

    def header(self, name: str) -> str | None:
        return self._headers.get(name.lower())

    def field(self, pointer: str) -> str | None:
        text = self.long_field(pointer, _MAX_FIELD_BYTES + 1)
        return None if text is None or len(text) > _MAX_FIELD_BYTES else text

    def long_field(self, pointer: str, limit: int) -> str | None:
        value = self._body
        try:
            for step in pointer.split("/")[1:]:
                value = value[int(step) if isinstance(value, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
        # The text is ASCII, so a character is a byte.
        return json.dumps(value)[:limit]

    def text(self, limit: int) -> str:
        return self._text[:limit]

    def tokens(self, limit: int) -> list[int]:
        return self._tokens[:limit]

    def wait_in_line(self, name: str, at_most_ms: float) -> None:
        self.line = (name, at_most_ms)

    def explain(self, reason: str) -> None:
        self.reason = reason

    def skip_outcome(self) -> None:
        self.skips_outcome = True

    def cap_tenant(self, max_in_flight: float) -> None:
        """Keeps the lowest cap in `tenant_cap`."""
        if math.isnan(max_in_flight) or max_in_flight < 1:
            raise ValueError(f"a tenant's cap must be 1 or more, not {max_in_flight}")
        if self.tenant_cap is None or max_in_flight < self.tenant_cap:
            self.tenant_cap = max_in_flight

    def media(self, kind: str) -> float:
        return self._media[kind]

    def tenant_limit(self, name: str) -> float | None:
        return self._tenant_limits.get(name)

    def may_use_model(self, name: str) -> bool:
        return self._allowed_models is None or name in self._allowed_models

    def set_field(self, pointer: str, text: str) -> None:
        self.fields[pointer] = json.loads(text)
        self.removed_fields.discard(pointer)

    def remove_field(self, pointer: str) -> None:
        self.fields.pop(pointer, None)
        self.removed_fields.add(pointer)

    def cap_output(self, tokens: float) -> None:
        if not tokens >= 1:
            raise ValueError(f"a cap on output must be 1 or more, not {tokens}")
        self.output_cap = min(tokens, self.output_cap or math.inf)

    def set_header(self, name: str, value: str) -> None:
        self.set_headers[name.lower()] = value

    def remove_header(self, name: str) -> None:
        self.set_headers[name.lower()] = None

    def set_reply_header(self, name: str, value: str) -> None:
        self.reply_headers[name.lower()] = value

    def send_to_model(self, name: str) -> None:
        self.sent_to = name

    def counter(self, name: str, key: str, window_ms: float) -> float:
        return self._counters.get(_counter_id(name, key, window_ms), self._counters.get((name, key), 0.0))

    def counter_wait_ms(self, name: str, key: str, window_ms: float, at_most: float) -> float:
        """Answers as if the counter's whole total had been added just now."""
        return window_ms if self.counter(name, key, window_ms) > at_most else 0.0

    def counter_unheard(self, name: str, key: str, window_ms: float) -> float:
        _counter_id(name, key, window_ms)
        return self._counter_unheard

    def count(self, name: str, key: str, window_ms: float, amount: float) -> None:
        self.charges[_counter_id(name, key, window_ms)] = amount

    def count_usage(self, name: str, key: str, window_ms: float, prompt: float, cached: float, output: float) -> None:
        self.charges[_counter_id(name, key, window_ms)] = (prompt, cached, output)


def _counter_id(name: str, key: str, window_ms: float) -> tuple[str, str, float]:
    """Raises on a window that the gateway would refuse."""
    if not 1000 <= window_ms <= 31 * 86_400_000:
        raise ValueError(f"a counter's window is from 1 second to 31 days, not {window_ms} ms")
    return name, key, window_ms


class Workers(_Given):
    """Idle workers of weight 1, each prefilling 10 tokens a millisecond. What the gateway counts as a fault raises."""

    def __init__(
        self,
        count: int,
        labels: dict[str, list[str | None]] | None = None,
        gauges: dict[str, list[float | None]] | None = None,
        prefill_worker_labels: dict[str, str] | None = None,
        **given: Any,
    ) -> None:
        defaults: dict[str, Any] = {
            "in_flight": [0.0] * count,
            "prefill_tokens": [0.0] * count,
            "active_tokens": [0.0] * count,
            "prefill_wait_ms": [0.0] * count,
            "cached_tokens": [0.0] * count,
            "sessions": [0.0] * count,
            "weights": [1.0] * count,
            "prefill_rate": [10.0] * count,
            "adapter_loaded": [False] * count,
            "kv_capacity": [0.0] * count,
            "resident_sessions": [0.0] * count,
            "resident_tokens": [0.0] * count,
            "own_tokens": [0.0] * count,
            "yielding_tokens": [0.0] * count,
            "leaving_tokens": [0.0] * count,
            "context_length": [math.inf] * count,
            "count": count,
            "worker_type": "regular",
            "ids": list(range(1, count + 1)),
            "inferred_home": None,
            "residency_ms": 0.0,
            "eviction_share": None,
            "waiting_tokens": [],
            "waiting_ms": [],
            "waiting_workers": [],
            "session_home": None,
            "prefill_worker_id": None,
            "penalty_ms": None,
        }
        super().__init__(defaults, given)

        self._count = count
        self._labels = labels or {}
        self._gauges = gauges or {}
        self._prefill_worker_labels = prefill_worker_labels or {}
        self.annotations: dict[str, list[float]] = {}
        self.penalties = [0.0] * count

    def label(self, name: str) -> list[str | None]:
        return list(self._labels.get(name, [None] * self._count))

    def label_is(self, name: str, value: str) -> list[bool]:
        return [label == value for label in self.label(name)]

    def label_equals(self, name: str, value: str) -> list[bool]:
        return [label is not None and label.lower() == value.lower() for label in self.label(name)]

    def gauge(self, name: str, unknown: float) -> list[float]:
        return [unknown if value is None else value for value in self._gauges.get(name, [None] * self._count)]

    def highest_gauge(self, name: str) -> float:
        return max(self.gauge(name, 0.0))

    def prefill_worker_label(self, name: str) -> str | None:
        return self._prefill_worker_labels.get(name)

    def annotate(self, name: str, values: list[float]) -> None:
        if len(values) != self._count or any(map(math.isnan, values)):
            raise ValueError(f"the annotation {name} needs a number for each worker")
        self.annotations[name] = list(values)

    def penalize(self, ms: list[float]) -> None:
        if not all(0 <= value <= 1e12 for value in ms):
            raise ValueError("a penalty must be from 0 to 1e12")
        self.penalties = [sum(pair) for pair in zip(self.penalties, ms, strict=True)]


class Outcome(_Given):
    def __init__(self, usage: dict[str, float] | None = None, **given: Any) -> None:
        defaults: dict[str, Any] = {
            "ticket": 0,
            "end": "completed",
            "total_ms": 0.0,
            "worker_id": None,
            "status": None,
            "first_token_ms": None,
        }
        super().__init__(defaults, given)
        self.usage = (usage or {}).get


def _declare(kind: str) -> None:
    if kind not in ("requirement", "room", "cache", "stateless"):
        raise ValueError(f'a rule can declare "requirement", "room", "cache" or "stateless", not {kind!r}')
    declared.append(kind)


def _check_header(name: str) -> str | None:
    """The gateway hides other credentials too."""
    return f'the header "{name}" always reads as absent' if name.lower() == "authorization" else None


def _check_pointer(pointer: str) -> str | None:
    """Checks only the pointer's form. The gateway also refuses members such as the prompt and the model."""
    return None if pointer.startswith("/") else f'"{pointer}" cannot be edited, since a pointer starts with `/`'


def _set_metric(name: str, labels: list[tuple[str, str]], value: float) -> None:
    series = (name, *sorted(labels))
    metrics[series] = value


def _add_metric(name: str, labels: list[tuple[str, str]], amount: float) -> None:
    _set_metric(name, labels, metrics.get((name, *sorted(labels)), 0.0) + amount)


def _module(name: str, **members: Any) -> None:
    """Makes a module with these members that can be imported."""
    module = ModuleType(name)
    sys.modules[name] = module
    vars(module).update(members)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def _variant(name: str, *cases: str) -> dict[str, Any]:
    """Cases compare by value, so a test can write `assert decision == route(1, "least_work")`."""
    return {name: Any} | {f"{name}_{case}": make_dataclass(case, [("value", Any, None)]) for case in cases}


def install() -> None:
    """Stands in for the modules that the build generates."""
    for package in "wit_world", "wit_world.imports", "wit_world.exports":
        _module(package)
    _module(
        "wit_world.imports.host",
        Request=Request,
        Workers=Workers,
        Outcome=Outcome,
        Level=type("Level", (), {name.upper(): name for name in ("debug", "info", "warn", "error")}),
        declare=_declare,
        rule_id=lambda: "default/test",
        check_header=_check_header,
        check_pointer=_check_pointer,
        add_metric=_add_metric,
        set_metric=_set_metric,
        log=lambda _, message: logged.append(message),
        now_ms=lambda: clock_ms,
        random=Random(1).random,
    )
    refusal = make_dataclass("Refusal", ["status", "message", "retry_after_ms"])
    choice = make_dataclass("Choice", ["index", "branch"])
    decision = _variant("Decision", "Route", "Hold", "Reject", "Skip")
    _module("wit_world.exports.policy", Refusal=refusal, Choice=choice, **decision)
    _module("wit_world.exports.filter", Refusal=refusal, **_variant("Verdict", "KeepAll", "Keep", "Hold", "Reject"))
