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
// By series, as in `long{tenant=blue}`.
export const metrics = {};
export const clock = { ms: 0 };
let seed = 1;

export const log = (_level, message) => void logged.push(message);
export const nowMs = () => clock.ms;
export const random = () => (seed = (seed * 48271) % 2147483647) / 2147483647;
export const ruleId = () => "default/test";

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
export const setMetric = (name, labels, value) => void (metrics[series(name, labels)] = value);
export const addMetric = (name, labels, amount) => setMetric(name, labels, (metrics[series(name, labels)] ?? 0) + amount);

// `counters` and `charges` go by this, as in "requests/blue/60000". `counters` may leave out the window.
function counterOf(name, key, windowMs) {
  const isWindow = windowMs >= 1000 && windowMs <= 31 * 86400000;
  if (!isWindow) throw new RangeError(`a counter's window is from 1 second to 31 days, not ${windowMs} ms`);
  return `${name}/${key}/${windowMs}`;
}

function effects(counters) {
  const counter = (name, key, windowMs) => counters[counterOf(name, key, windowMs)] ?? counters[`${name}/${key}`] ?? 0;
  const [fields, setHeaders, replyHeaders, charges] = [{}, {}, {}, {}];
  return {
    ...{ fields, setHeaders, replyHeaders, charges, counter },
    setField: (pointer, json) => void (fields[pointer] = JSON.parse(json)),
    removeField: (pointer) => void (fields[pointer] = undefined),
    setHeader: (name, value) => void (setHeaders[name.toLowerCase()] = value),
    removeHeader: (name) => void (setHeaders[name.toLowerCase()] = undefined),
    setReplyHeader: (name, value) => void (replyHeaders[name.toLowerCase()] = value),
    capOutput(tokens) {
      if (!(tokens >= 1)) throw new RangeError(`a cap on output must be 1 or more, not ${tokens}`);
      this.outputCap = Math.min(tokens, this.outputCap ?? Infinity);
    },
    sendToModel(name) {
      this.sentTo = name;
    },
    // As if all of it had been added just now.
    counterWaitMs: (name, key, windowMs, atMost) => (counter(name, key, windowMs) > atMost ? windowMs : 0),
    count: (name, key, windowMs, amount) => void (charges[counterOf(name, key, windowMs)] = amount),
    countUsage: (name, key, windowMs, ...each) => void (charges[counterOf(name, key, windowMs)] = each),
  };
}

// A list has the type that the gateway's bindings give it.
function copy(name, value) {
  if (!Array.isArray(value) || name === "ids" || name === "adapterLoaded") return value;
  return name === "waitingWorkers" ? Uint32Array.from(value) : Float64Array.from(value);
}

// Up to `limit` bytes of UTF-8, in whole characters.
const leadingBytes = (text, limit) =>
  text.slice(0, new TextEncoder().encodeInto(text, new Uint8Array(Math.min(limit >>> 0, 3 * text.length))).read);

function methods(defaults, given) {
  const unknown = Object.keys(given).find((name) => !(name in defaults));
  if (unknown) throw new TypeError(`there is no ${unknown}; give any of ${Object.keys(defaults).join(", ")}`);
  return Object.fromEntries(Object.entries({ ...defaults, ...given }).map(([name, value]) => [name, () => copy(name, value)]));
}

export function request({ headers = {}, body, text = "", tokens = [], ...more } = {}) {
  const { media = {}, tenantLimits = {}, allowedModels, counters = {}, ...given } = more;
  const defaults = { id: "", ticket: 0n, path: "", model: undefined, session: undefined, maxOutputTokens: undefined, counterUnheard: 0 };
  const holding = { heldMs: 0, canHold: true, othersHeld: 0, holdLeftMs: 60000 };
  const tenant = { tenant: undefined, priority: 0, tenantWeight: 1, tenantMaxInFlight: undefined };
  Object.assign(defaults, tenant, { tenantInFlight: 0, tenantActiveTokens: 0, tenantHeld: 0 });
  Object.assign(defaults, { inferredSession: undefined, sessionPauseMs: undefined, sessionResidentMs: undefined });
  Object.assign(defaults, { sessionTurns: 0, sessionInFlight: 0, sessionTokens: 0 });
  Object.assign(defaults, { adapter: undefined, returnShare: undefined });
  const step = (value, key) => value?.[key.replaceAll("~1", "/").replaceAll("~0", "~")];
  const field = (pointer) => JSON.stringify(pointer.split("/").slice(1).reduce(step, body));
  return {
    ...methods({ ...defaults, ...holding, promptTokens: tokens.length || Math.ceil(text.length / 4) }, given),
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
  const loads = ["inFlight", "prefillTokens", "activeTokens", "prefillWaitMs", "cachedTokens", "sessions"];
  loads.push("kvCapacity", "residentSessions", "residentTokens", "ownTokens", "yieldingTokens", "leavingTokens");
  const defaults = {
    ...Object.fromEntries(loads.map((name) => [name, all(0)])),
    ...{ count, workerType: "regular", ids: all(0).map((_, at) => BigInt(at + 1)), adapterLoaded: all(false) },
    ...{ weights: all(1), prefillRate: all(10), sessionHome: undefined, prefillWorkerId: undefined, penaltyMs: undefined },
    ...{ inferredHome: undefined, residencyMs: 0, evictionShare: undefined, contextLength: all(Infinity) },
    ...{ waitingTokens: [], waitingMs: [], waitingWorkers: [] },
  };
  const column = (values, isFine) => {
    if (values.length !== count || !values.every(isFine)) throw new RangeError("each worker needs a number in range");
    return [...values];
  };
  const label = (name) => labels[name] ?? all(undefined);
  return {
    ...methods(defaults, given),
    annotations: {},
    penalties: all(0),
    label,
    labelIs: (name, value) => label(name).map((it) => it === value),
    labelEquals: (name, value) => label(name).map((it) => it?.toLowerCase() === value.toLowerCase()),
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
  const defaults = { ticket: 0n, end: "completed", workerId: undefined, status: undefined, firstTokenMs: undefined };
  return { ...methods({ ...defaults, totalMs: 0 }, given), usage: (name) => usage[name] };
}
