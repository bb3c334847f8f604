// The shadows that are running, and the running or last trial.

import { address, byId, count, disclosure, duration, element, figure, fill, opening, percent, row, table, words } from "./dom.js";
import { lastFault } from "./policies.js";

/**
 * @typedef {object} Shadow
 * @property {string} name
 * @property {string} kind
 * @property {string} scope
 * @property {number} decisions
 * @property {number} agreed
 * @property {number} faults
 * @property {number} skipped
 * @property {string | null} last_fault
 * @property {{p99: number} | null} decision_ms
 * @property {{request_id: string, live: string, shadow: string}[]} disagreements
 * @property {string} caveat
 * @property {string[]} warnings
 *
 * @typedef {{estimate: number, low: number, high: number, is_relative: boolean}} Difference
 * @typedef {{live: number | null, candidate: number | null, difference: Difference | null}} Arms
 *
 * @typedef {object} Trial
 * @property {string} name
 * @property {string} scope
 * @property {string} verdict
 * @property {string} summary
 * @property {number} blocks
 * @property {number} blocks_done
 * @property {Arms} total_ms
 * @property {Arms} ttft_ms
 * @property {Arms} hit_rate
 * @property {Arms} errors
 */

/** @param {Shadow} shadow */
function shadowPart(shadow) {
  const { name, kind, scope, decisions, agreed, faults, skipped, decision_ms, disagreements, caveat, warnings } = shadow;
  const cells = [decisions, agreed, element("td", faults > 0 ? "number bad" : "number", count(faults)), skipped, figure(duration(decision_ms?.p99 ?? null))];
  const rows = disagreements.map(({ request_id, live, shadow }) => opening(row([request_id, address(live), address(shadow)].map((text) => words(text))), request_id));
  const part = element(
    "div",
    "",
    element("h3", "", `${name} `, element("small", "", `shadow ${kind} for ${scope}`)),
    table(["Decisions", "Agreed", "Faults", "Skipped", "Time at p99"], [row(cells)], ""),
    element("div", "", ...disclosure("Its last disagreements", rows.length > 0 ? table(["Request", "Live", "Shadow"], rows, "") : null)),
    element("div", "", ...lastFault(shadow)),
    ...warnings.map((cause) => element("p", "warning", `It may never be asked: ${cause}.`)),
    element("p", "faint", `Note: ${caveat}.`),
  );
  return Object.assign(part, { id: `shadow ${kind} ${scope}` });
}

/**
 * An interval that has zero in it says nothing, however wide it is.
 * @param {Difference | null} difference
 */
function describeDifference(difference) {
  if (!difference) return "too few blocks to tell";
  const { estimate, low, high, is_relative } = difference;
  if (low <= 0 && high >= 0) return low === high ? "none" : "within the noise";
  const [size, ...ends] = [estimate, low, high].map((share) => Math.round(Math.abs(share) * 100));
  const range = ends[0] === ends[1] ? "" : ` (${Math.min(...ends)} to ${Math.max(...ends)})`;
  return `${size}${is_relative ? "%" : size === 1 ? " point" : " points"} ${estimate > 0 ? "more" : "less"}${range}`;
}

/**
 * @param {string} name
 * @param {Arms} arms
 * @param {(value: number | null) => string} format
 */
const armsRow = (name, { live, candidate, difference }, format) => row([name, figure(format(live)), figure(format(candidate)), words(describeDifference(difference))]);

/** @param {Trial} trial */
function trialPart({ name, scope, verdict, summary, blocks, blocks_done, ...figures }) {
  const rows = [
    armsRow("Total time", figures.total_ms, duration),
    armsRow("First token", figures.ttft_ms, duration),
    armsRow("Hit rate", figures.hit_rate, percent),
    armsRow("Errors", figures.errors, percent),
  ];
  return element(
    "div",
    "",
    element("h3", "", `${name} `, element("small", ["worse", "aborted"].includes(verdict) ? "bad" : "", `trial: ${verdict}`)),
    element("p", "reason", summary),
    element("p", "faint", `For ${scope} · ${blocks_done} of ${blocks} blocks`),
    table(["", "Without it", "With it", "Difference"], rows, ""),
  );
}

/**
 * @param {Shadow[]} shadows
 * @param {Trial | null} trial
 */
export function showRollouts(shadows, trial) {
  const parts = [...(trial ? [trialPart(trial)] : []), ...shadows.map(shadowPart)];
  fill("rollouts", ...parts);
  byId("rollouts-card").hidden = parts.length === 0;
}
