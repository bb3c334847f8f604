// Keeps one region's requests on that region's workers.

import { keep, keepAll, refuseUnknown } from "./pointsman.js";

/** @import { Request, Workers } from "./pointsman.js" */

export default class Filter {
  /**
   * Takes the operator's settings, and throws to refuse them.
   * @param {object} settings
   * @param {string} [settings.region]
   */
  constructor({ region = "eu", ...rest }) {
    refuseUnknown(rest);
    this.region = region.toLowerCase();
  }

  /**
   * @param {Request} request
   * @param {Workers} workers
   */
  apply(request, workers) {
    const wanted = request.header("x-region") ?? "";
    if (wanted.toLowerCase() !== this.region) return keepAll();
    return keep(workers.labelEquals("region", this.region));
  }
}
