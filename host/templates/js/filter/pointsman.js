// What a filter imports: the gateway's types under short names, and the verdicts.

export { addMetric, checkHeader, checkPointer, declare, log, nowMs, random, ruleId, setMetric } from "pointsman:routing/host@1.2.0";

/** @typedef {import("pointsman:routing/host@1.2.0").Request} Request */
/** @typedef {import("pointsman:routing/host@1.2.0").Workers} Workers */
/** @typedef {import("pointsman:routing/host@1.2.0").Outcome} Outcome */
/** @typedef {import("pointsman:routing/filter@1.2.0").Verdict} Verdict */

/**
 * Lets the request go on, with all the workers.
 * @returns {Verdict}
 */
export function keepAll() {
  return { tag: "keep-all" };
}

/**
 * Takes true or false for each worker. If a requirement keeps none, the client gets a 503 that names it.
 * @param {Iterable<boolean>} stays
 * @returns {Verdict}
 */
export function keep(stays) {
  const val = [...stays];
  // A list of positions would otherwise be taken for truth values.
  if (val.some((value) => typeof value !== "boolean")) throw new TypeError("keep() takes true or false for each worker");
  return { tag: "keep", val };
}

/**
 * Asks again when loads change. Held requests go by priority, then lowest `order`, then tenants' shares.
 * @param {number} order
 * @returns {Verdict}
 */
export function hold(order) {
  return { tag: "hold", val: order };
}

/**
 * Answers the client with a status from 400 to 599.
 * @param {number} status
 * @param {string} message
 * @param {number} [retryAfterMs]
 * @returns {Verdict}
 */
export function reject(status, message, retryAfterMs) {
  if (typeof message !== "string") throw new TypeError("reject() takes a status and a message");
  return { tag: "reject", val: { status, message, retryAfterMs } };
}

/**
 * For a constructor: refuses the settings that are left once the known ones are taken out.
 * @param {object} rest
 */
export function refuseUnknown(rest) {
  const [key] = Object.keys(rest);
  if (key !== undefined) throw new Error(`unknown setting \`${key}\``);
}
