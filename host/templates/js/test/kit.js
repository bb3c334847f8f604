// Stand-ins for what the gateway shows, to be filled in by a test. wit/policy.wit says what each value means.
//
// Each key is the name of a method, and gives what that method returns:
//
//     workers(2, { inFlight: [0, 3], labels: { region: ["eu", undefined] } })
//     request({ promptTokens: 4000, headers: { "x-region": "eu" } })
//
// The three `waiting` lists have an entry for each waiting request, and are empty unless they are given.
//
// What a rule has asked for is then in the request's `fields`, `outputCap`, `setHeaders`, `replyHeaders`, `sentTo` and `charges`,
// where a removal is undefined, and in `metrics`. The gateway refuses some edits that these take, which `pointsman policy check` shows.
// What it last gave to `explain` is in the request's `reason`.

import { TextEncoder } from "node:util";

export const logged = [];
export const declared = [];
// A key is a series, as in `long{tenant=blue}`.
export const metrics = {};
export const clock = { ms: 0 };
let seed = 1;

export const nowMs = () => clock.ms;
export const ruleId = () => "default/test";

export function log(_level, message) {
  logged.push(message);
}

// Every run gets the same numbers.
export function random() {
  seed = (seed * 48271) % 2147483647;
  return seed / 2147483647;
}

// Only the pointer's form is checked here.
export const checkPointer = (pointer) =>
  pointer.startsWith("/") ? undefined : `${JSON.stringify(pointer)} cannot be edited, since a pointer starts with \`/\``;

// The gateway hides other credentials too.
export const checkHeader = (name) =>
  name.toLowerCase() === "authorization" ? `the header "${name}" always reads as absent` : undefined;

export function declare(kind) {
  if (!["requirement", "room", "cache", "stateless"].includes(kind)) {
    throw new RangeError(`a rule can declare "requirement", "room", "cache" or "stateless", not ${JSON.stringify(kind)}`);
  }
  declared.push(kind);
}

const series = (name, labels) => `${name}{${labels.map((pair) => pair.join("=")).sort()}}`;

export function setMetric(name, labels, value) {
  metrics[series(name, labels)] = value;
}

export function addMetric(name, labels, amount) {
  setMetric(name, labels, (metrics[series(name, labels)] ?? 0) + amount);
}

// The key of a counter in `counters` and `charges`, as in "requests/blue/60000". `counters` may leave out the window.
function counterId(name, key, windowMs) {
  const isWindow = windowMs >= 1000 && windowMs <= 31 * 86400000;
  if (!isWindow) throw new RangeError(`a counter's window is from 1 second to 31 days, not ${windowMs} ms`);
  return `${name}/${key}/${windowMs}`;
}

// A request's counters, and the methods that record what a rule asks for.
function effects(counters) {
  const counter = (name, key, windowMs) => counters[counterId(name, key, windowMs)] ?? counters[`${name}/${key}`] ?? 0;
  const fields = {};
  const setHeaders = {};
  const replyHeaders = {};
  const charges = {};

  return {
    fields,
    setHeaders,
    replyHeaders,
    charges,
    counter,
    setField(pointer, json) {
      fields[pointer] = JSON.parse(json);
    },
    removeField(pointer) {
      fields[pointer] = undefined;
    },
    setHeader(name, value) {
      setHeaders[name.toLowerCase()] = value;
    },
    removeHeader(name) {
      setHeaders[name.toLowerCase()] = undefined;
    },
    setReplyHeader(name, value) {
      replyHeaders[name.toLowerCase()] = value;
    },
    capOutput(tokens) {
      if (!(tokens >= 1)) throw new RangeError(`a cap on output must be 1 or more, not ${tokens}`);
      this.outputCap = Math.min(tokens, this.outputCap ?? Infinity);
    },
    sendToModel(name) {
      this.sentTo = name;
    },
    // Answers as if the counter's whole total had been added just now.
    counterWaitMs: (name, key, windowMs, atMost) => (counter(name, key, windowMs) > atMost ? windowMs : 0),
    count(name, key, windowMs, amount) {
      charges[counterId(name, key, windowMs)] = amount;
    },
    countUsage(name, key, windowMs, ...amounts) {
      charges[counterId(name, key, windowMs)] = amounts;
    },
  };
}

// Gives a list the type that it has in the gateway's bindings.
function asInBindings(name, value) {
  if (!Array.isArray(value) || name === "ids" || name === "adapterLoaded") return value;
  return name === "waitingWorkers" ? Uint32Array.from(value) : Float64Array.from(value);
}

// Up to `limit` bytes of UTF-8, in whole characters.
function leadingBytes(text, limit) {
  const room = new Uint8Array(Math.min(limit >>> 0, 3 * text.length));
  return text.slice(0, new TextEncoder().encodeInto(text, room).read);
}

// A method for each of `defaults`, which returns the given value or else the default.
function methods(defaults, given) {
  const unknown = Object.keys(given).find((name) => !(name in defaults));
  if (unknown) throw new TypeError(`there is no ${unknown}; give any of ${Object.keys(defaults).join(", ")}`);
  const values = Object.entries({ ...defaults, ...given });
  return Object.fromEntries(values.map(([name, value]) => [name, () => asInBindings(name, value)]));
}

export function request({ headers = {}, body, text = "", tokens = [], ...more } = {}) {
  const { media = {}, tenantLimits = {}, allowedModels, counters = {}, ...given } = more;
  const defaults = {
    id: "",
    ticket: 0n,
    path: "",
    model: undefined,
    session: undefined,
    maxOutputTokens: undefined,
    counterUnheard: 0,
    tenant: undefined,
    priority: 0,
    tenantWeight: 1,
    tenantMaxInFlight: undefined,
    tenantInFlight: 0,
    tenantActiveTokens: 0,
    tenantHeld: 0,
    inferredSession: undefined,
    sessionPauseMs: undefined,
    sessionResidentMs: undefined,
    sessionTurns: 0,
    sessionInFlight: 0,
    sessionTokens: 0,
    adapter: undefined,
    returnShare: undefined,
    heldMs: 0,
    canHold: true,
    othersHeld: 0,
    holdLeftMs: 60000,
    promptTokens: tokens.length || Math.ceil(text.length / 4),
  };
  const step = (value, key) => value?.[key.replaceAll("~1", "/").replaceAll("~0", "~")];
  const field = (pointer) => JSON.stringify(pointer.split("/").slice(1).reduce(step, body));

  return {
    ...methods(defaults, given),
    ...effects(counters),
    media: (kind) => media[kind] ?? 0,
    tenantLimit: (name) => tenantLimits[name],
    mayUseModel: (name) => allowedModels?.includes(name) ?? true,
    header: (name) => Object.entries(headers).find(([key]) => key.toLowerCase() === name.toLowerCase())?.[1],
    field,
    longField: (pointer, limit) => field(pointer) && leadingBytes(field(pointer), limit),
    text: (limit) => [...text].slice(0, limit).join(""),
    tokens: (limit) => Uint32Array.from(tokens.slice(0, limit)),
    waitInLine(name, atMostMs) {
      this.line = { name, atMostMs };
    },
    explain(reason) {
      this.reason = reason;
    },
    skipOutcome() {
      this.skipsOutcome = true;
    },
    // Keeps the lowest cap in `tenantCap`.
    capTenant(maxInFlight) {
      if (!(maxInFlight >= 1)) throw new RangeError(`a tenant's cap must be 1 or more, not ${maxInFlight}`);
      this.tenantCap = Math.min(maxInFlight, this.tenantCap ?? Infinity);
    },
  };
}

// Idle workers of weight 1, each prefilling 10 tokens a millisecond. What the gateway counts as a fault throws.
export function workers(count, { labels = {}, gauges = {}, prefillWorkerLabels = {}, ...given } = {}) {
  const all = (value) => Array(count).fill(value);
  const defaults = {
    inFlight: all(0),
    prefillTokens: all(0),
    activeTokens: all(0),
    prefillWaitMs: all(0),
    cachedTokens: all(0),
    sessions: all(0),
    kvCapacity: all(0),
    residentSessions: all(0),
    residentTokens: all(0),
    ownTokens: all(0),
    yieldingTokens: all(0),
    leavingTokens: all(0),
    count,
    workerType: "regular",
    ids: all(0).map((_, at) => BigInt(at + 1)),
    adapterLoaded: all(false),
    weights: all(1),
    prefillRate: all(10),
    sessionHome: undefined,
    prefillWorkerId: undefined,
    penaltyMs: undefined,
    inferredHome: undefined,
    residencyMs: 0,
    evictionShare: undefined,
    contextLength: all(Infinity),
    waitingTokens: [],
    waitingMs: [],
    waitingWorkers: [],
  };
  const column = (values, isValid) => {
    if (values.length !== count || !values.every(isValid)) throw new RangeError("each worker needs a number in range");
    return [...values];
  };
  const label = (name) => labels[name] ?? all(undefined);

  return {
    ...methods(defaults, given),
    annotations: {},
    penalties: all(0),
    label,
    labelIs: (name, value) => label(name).map((own) => own === value),
    labelEquals: (name, value) => label(name).map((own) => own?.toLowerCase() === value.toLowerCase()),
    gauge: (name, unknown) => Float64Array.from(all(0), (_, at) => gauges[name]?.[at] ?? unknown),
    highestGauge: (name) => Math.max(0, ...(gauges[name] ?? []).map((value) => value ?? 0)),
    prefillWorkerLabel: (name) => prefillWorkerLabels[name],
    annotate(name, values) {
      this.annotations[name] = column(values, (value) => !Number.isNaN(value));
    },
    penalize(ms) {
      this.penalties = column(ms, (value) => value >= 0 && value <= 1e12).map((value, at) => value + this.penalties[at]);
    },
  };
}

export function outcome({ usage = {}, ...given } = {}) {
  const defaults = {
    ticket: 0n,
    end: "completed",
    workerId: undefined,
    status: undefined,
    firstTokenMs: undefined,
    totalMs: 0,
  };
  return { ...methods(defaults, given), usage: (name) => usage[name] };
}
