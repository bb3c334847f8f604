// The top of the page: what is wrong, and the totals.

import { count, element, fill, opening, percent, sum } from "./dom.js";
import { isSetAside } from "./fleet.js";

/** @import {Overview} from "./api.js" */

/** @type {Record<string, string>} */
const STYLES = { grave: "bad", warning: "warning", note: "note" };
/** An error rate that is more than a stray failure. */
const NOTABLE = 0.01;

/** @param {Overview} overview */
export function showTrouble(overview) {
  const { findings, workers, error_rate, queued_requests, continued_streams } = overview;
  const items = findings.map(({ level, text, request_id }) => {
    const example = request_id === null ? [] : [" ", opening(element("button", "link", "Show one"), request_id)];
    return element("li", STYLES[level], text, ...example);
  });
  const isWell = findings.every(({ level }) => level === "note");
  fill("status", ...(isWell ? [element("li", "good", "Nothing is wrong.")] : []), ...items);

  const wanted = workers.filter((worker) => !isSetAside(worker));
  const up = wanted.filter(({ state }) => state === "up").length;
  const sessions = sum(workers.map((worker) => worker.resident_sessions));
  /** @type {{name: string, value: string, isBad?: boolean, isHidden?: boolean}[]} */
  const totals = [
    { name: "Workers up", value: `${count(up)} / ${count(wanted.length)}`, isBad: up < Math.max(wanted.length, 1) },
    { name: "Drained", value: count(workers.length - wanted.length), isHidden: workers.length === wanted.length },
    { name: "Finished a second", value: count(+overview.requests_per_second.toPrecision(2)) },
    { name: "Error rate", value: percent(error_rate), isBad: (error_rate ?? 0) >= NOTABLE },
    { name: "In progress", value: count(overview.active_requests) },
    { name: "Queued", value: count(queued_requests), isBad: true, isHidden: queued_requests === 0 },
    { name: "Held", value: count(overview.held_requests) },
    { name: "Resident sessions", value: count(sessions), isHidden: sessions === 0 },
    { name: "Streams continued since the start", value: count(continued_streams), isHidden: continued_streams === 0 },
  ];
  const shown = totals.filter(({ isHidden }) => !isHidden);
  fill("totals", ...shown.map(({ name, value, isBad }) => element("div", "", element("dt", "", name), element("dd", isBad ? "bad" : "", value))));
}

/** What was last heard must not pass for the present. */
export function showNoNews() {
  fill("status", element("li", "warning", "What is wrong now is not known. The rest of this page is out of date."));
}
