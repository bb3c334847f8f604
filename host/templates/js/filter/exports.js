// Joins filter.js to the component's exports.

import Filter from "./filter.js";

/** @import { Outcome, Request, Workers } from "./pointsman.js" */

/** @type {Filter & { finished?: (outcome: Outcome) => void }} */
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

export const filter = {
  /** @param {string} settings */
  configure(settings) {
    try {
      instance = new Filter(JSON.parse(settings));
    } catch (error) {
      // Only a string is taken as a refusal.
      throw error instanceof Error ? error.message : String(error);
    }
  },

  /**
   * @param {Request} request
   * @param {Workers} workers
   */
  apply: (request, workers) => traced(() => instance.apply(request, workers)),
};

export const observer = {
  /** @param {Outcome} outcome */
  finished: (outcome) => traced(() => instance.finished?.(outcome)),
};
