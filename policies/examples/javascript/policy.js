// Learns how long each worker takes to answer, and routes to the least expected wait.
//
// A worker's cost is its mean latency times the requests that it would then have. An estimate fades
// while nothing is heard, so a worker that was slow is tried again and can earn its traffic back.

import { least, nowMs, refuseUnknown, route } from "./pointsman.js";

/** @import { Outcome, Request, Workers } from "./pointsman.js" */

/** The weight of the newest reply in a worker's mean. */
const NEWEST_WEIGHT = 0.3;
/** Workers come and go. Past the size of the largest fleet, the one heard from longest ago is forgotten. */
const MAX_WORKERS = 16384;

export default class Policy {
  /** @type {Map<bigint, { ms: number, at: number }>} */
  #latencies = new Map();

  /**
   * @param {object} settings
   * @param {number} [settings.half_life_ms] How fast an estimate fades while nothing is heard.
   * @param {number} [settings.failure_ms] The least latency that a failure counts as.
   */
  constructor({ half_life_ms = 30_000, failure_ms = 10_000, ...rest }) {
    refuseUnknown(rest);
    if (![half_life_ms, failure_ms].every((ms) => typeof ms === "number" && ms > 0)) {
      throw new Error("`half_life_ms` and `failure_ms` must be numbers above 0");
    }
    this.halfLifeMs = half_life_ms;
    this.failureMs = failure_ms;
  }

  /**
   * @param {Request} _request
   * @param {Workers} workers
   */
  select(_request, workers) {
    const now = nowMs();
    const learned = Array.from(workers.ids(), (id) => this.#estimate(id, now));
    // A worker with no estimate is taken to be a little faster than the best: it is tried, but not flooded.
    const known = learned.filter((ms) => ms !== undefined);
    const guess = known.length > 0 ? Math.min(...known) / 2 : 1;
    const latency = learned.map((ms) => ms ?? guess);

    const cost = workers.inFlight().map((count, i) => latency[i] * (count + 1));
    workers.annotate("latency_ms", Float64Array.from(latency));
    workers.annotate("cost", cost);
    const index = least(cost);
    return route(index, learned[index] === undefined ? "untried" : "fastest");
  }

  /** @param {Outcome} outcome */
  finished(outcome) {
    const id = outcome.workerId();
    const end = outcome.end();
    const now = nowMs();
    if (id === undefined) return;

    const before = this.#estimate(id, now);
    let ms = outcome.firstTokenMs() ?? outcome.totalMs();
    // A client that left shows only that the worker takes at least this long.
    if (end === "cancelled" && ms < (before ?? Infinity)) return;
    // A refusal of a bad request is quick, and says nothing of the worker.
    const status = outcome.status() ?? 0;
    if (status >= 400 && status < 500 && status !== 429) return;
    if (end === "failed" || status >= 400) ms = Math.max(ms, this.failureMs);

    // A `Map` keeps the order of insertion, so this moves the worker to the end.
    this.#latencies.delete(id);
    this.#latencies.set(id, { ms: before === undefined ? ms : before + NEWEST_WEIGHT * (ms - before), at: now });
    if (this.#latencies.size > MAX_WORKERS) {
      const [oldest] = this.#latencies.keys();
      this.#latencies.delete(oldest);
    }
  }

  /**
   * @param {bigint} id
   * @param {number} now
   */
  #estimate(id, now) {
    const latency = this.#latencies.get(id);
    // Never quite 0, so that load still counts after a long silence.
    return latency && Math.max(latency.ms * 0.5 ** ((now - latency.at) / this.halfLifeMs), 0.001);
  }
}
