// What a policy imports: the gateway's types under short names, and the decisions.

import { random } from "pointsman:routing/host@1.2.0";

export { addMetric, checkHeader, checkPointer, declare, log, nowMs, random, ruleId, setMetric } from "pointsman:routing/host@1.2.0";

/** @typedef {import("pointsman:routing/host@1.2.0").Request} Request */
/** @typedef {import("pointsman:routing/host@1.2.0").Workers} Workers */
/** @typedef {import("pointsman:routing/host@1.2.0").Outcome} Outcome */
/** @typedef {import("pointsman:routing/policy@1.2.0").Decision} Decision */

/**
 * Sends the request to the worker at `index`. The `branch` says why, and is counted in the metrics.
 * @param {number} index
 * @param {string} branch
 * @returns {Decision}
 */
export function route(index, branch) {
  // The bindings would silently take undefined or NaN for worker 0.
  if (!Number.isInteger(index) || index < 0) throw new RangeError(`a worker's index cannot be ${index}`);
  if (typeof branch !== "string") throw new TypeError("route() takes an index and the name of a branch");
  return { tag: "route", val: { index, branch } };
}

/**
 * Asks again when loads change. Held requests go by priority, then lowest `order`, then tenants' shares.
 * @param {number} order
 * @returns {Decision}
 */
export function hold(order) {
  return { tag: "hold", val: order };
}

/**
 * Answers the client with a status from 400 to 599.
 * @param {number} status
 * @param {string} message
 * @param {number} [retryAfterMs]
 * @returns {Decision}
 */
export function reject(status, message, retryAfterMs) {
  if (typeof message !== "string") throw new TypeError("reject() takes a status and a message");
  return { tag: "reject", val: { status, message, retryAfterMs } };
}

/**
 * For the "prefill" pool only: lets the decode worker do the prefill itself.
 * @returns {Decision}
 */
export function skip() {
  return { tag: "skip" };
}

/**
 * The position of the least value. Ties are drawn at random, so that an idle fleet is used evenly.
 * @param {Float64Array | number[]} values
 */
export function least(values) {
  let lowest = values[0];
  let ties = [0];
  for (let index = 1, count = values.length; index < count; index++) {
    const value = values[index];
    if (value === lowest) {
      ties.push(index);
    } else if (value < lowest) {
      lowest = value;
      ties = [index];
    }
  }
  return ties[Math.floor(random() * ties.length)];
}

/**
 * For a constructor: refuses the settings that are left once the known ones are taken out.
 * @param {object} rest
 */
export function refuseUnknown(rest) {
  const [key] = Object.keys(rest);
  if (key !== undefined) throw new Error(`unknown setting \`${key}\``);
}
