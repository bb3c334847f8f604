// Routes to the worker with the least work for its weight.

import { least, refuseUnknown, route } from "./pointsman.js";

/** @import { Request, Workers } from "./pointsman.js" */

export default class Policy {
  /**
   * Takes the operator's settings, and throws to refuse them.
   * @param {object} settings
   * @param {number} [settings.request_tokens] The price of a request in flight, in tokens.
   * @param {string} [settings.avoid] The URL of a worker to drain.
   */
  constructor({ request_tokens = 500, avoid, ...rest }) {
    refuseUnknown(rest);
    if (typeof request_tokens !== "number" || request_tokens < 0 || request_tokens > 1e9) {
      throw new Error("`request_tokens` must be a number from 0 to 1e9");
    }
    this.requestTokens = request_tokens;
    this.avoid = avoid;
  }

  /**
   * @param {Request} request
   * @param {Workers} workers
   */
  select(request, workers) {
    const prompt = request.promptTokens();
    const queued = workers.prefillTokens();
    const cached = workers.cachedTokens();
    const inFlight = workers.inFlight();
    const weights = workers.weights();

    const count = queued.length;
    const cost = new Float64Array(count);
    for (let i = 0; i < count; i++) {
      cost[i] = (queued[i] + prompt - cached[i] + this.requestTokens * inFlight[i]) / weights[i];
    }

    if (this.avoid) {
      const urls = workers.label("url");
      for (let i = 0; i < count; i++) {
        if (urls[i] === this.avoid) cost[i] += 1e15;
      }
    }

    workers.annotate("cost", cost);
    return route(least(cost), "least_work");
  }
}
