// Joins policy.js to the component's exports.

import Policy from "./policy.js";

/** @import { Outcome, Request, Workers } from "./pointsman.js" */

/** @type {Policy & { finished?: (outcome: Outcome) => void }} */
let instance;

/**
 * The engine traps on an exception without saying what it was, so it is printed first.
 * @template T
 * @param {() => T} call
 */
function traced(call) {
  try {
    return call();
  } catch (error) {
    if (error instanceof Error) console.error(`${error}\n${error.stack}`);
    throw error;
  }
}

export const policy = {
  /** @param {string} settings */
  configure(settings) {
    try {
      instance = new Policy(JSON.parse(settings));
    } catch (error) {
      // Only a string is taken as a refusal.
      throw error instanceof Error ? error.message : String(error);
    }
  },

  /**
   * @param {Request} request
   * @param {Workers} workers
   */
  select: (request, workers) => traced(() => instance.select(request, workers)),
};

export const observer = {
  /** @param {Outcome} outcome */
  finished: (outcome) => traced(() => instance.finished?.(outcome)),
};
