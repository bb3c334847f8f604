// The shadows that are running, and the running or last trial.

import { byId, count, duration, element, fill, percent, row, table } from "./dom.js";

/**
 * @typedef {object} Shadow
 * @property {string} name
 * @property {string} kind
 * @property {string} scope
 * @property {number} decisions
 * @property {number} agreed
 * @property {number} faults
 * @property {number} skipped
 * @property {{p99: number} | null} decision_ms
 * @property {string} caveat
 *
 * @typedef {{estimate: number, low: number, high: number}} Difference
 * @typedef {{live: number | null, candidate: number | null, difference: Difference | null}} Arms
 *
 * @typedef {object} Trial
 * @property {string} name
 * @property {string} verdict
 * @property {string | null} reason
 * @property {number} blocks
 * @property {number} blocks_done
 * @property {boolean} promoted
 * @property {Arms} total_ms
 * @property {Arms} ttft_ms
 * @property {Arms} hit_rate
 * @property {Arms} errors
 */

/** @param {Shadow} shadow */
function shadowParts({ name, kind, scope, decisions, agreed, faults, skipped, decision_ms, caveat }) {
  const time = decision_ms ? duration(decision_ms.p99) : "–";
  const cells = [decisions, agreed, element("td", faults > 0 ? "number bad" : "number", count(faults)), skipped, time];
  return [
    element("h3", "", `${name} `, element("small", "", `shadow ${kind} for ${scope}`)),
    table(["Decisions", "Agreed", "Faults", "Skipped", "Time at p99"], [row(cells)], ""),
    element("p", "faint", `Note: ${caveat}.`),
  ];
}

/** @param {number} share */
const signed = (share) => `${share > 0 ? "+" : ""}${percent(share)}`;

/**
 * @param {string} name
 * @param {Arms} arms
 * @param {(value: number) => string} format
 */
function armsRow(name, { live, candidate, difference }, format) {
  const values = [live, candidate].map((value) => (value === null ? "–" : format(value)));
  return row([name, ...values, difference ? `${signed(difference.low)} to ${signed(difference.high)}` : "–"]);
}

/** @param {Trial} trial */
function trialParts({ name, verdict, reason, blocks, blocks_done, promoted, ...figures }) {
  const rows = [
    armsRow("Total time", figures.total_ms, duration),
    armsRow("First token", figures.ttft_ms, duration),
    armsRow("Hit rate", figures.hit_rate, percent),
    armsRow("Errors", figures.errors, percent),
  ];
  const facts = [`${blocks_done} of ${blocks} blocks`, reason, promoted && "it is live now"];
  return [
    element("h3", "", `${name} `, element("small", ["worse", "aborted"].includes(verdict) ? "bad" : "", `trial: ${verdict}`)),
    element("p", "faint", facts.filter(Boolean).join(" · ")),
    table(["", "Live", "Candidate", "Difference"], rows, ""),
  ];
}

/**
 * @param {Shadow[]} shadows
 * @param {Trial | null} trial
 */
export function showRollouts(shadows, trial) {
  const parts = [...(trial ? trialParts(trial) : []), ...shadows.flatMap(shadowParts)];
  fill("rollouts", ...parts);
  byId("rollouts-card").hidden = parts.length === 0;
}
