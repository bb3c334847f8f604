// Line charts of the gateway's timeline. A band on top names the policies that were routing in each period.

import { byId, clock, element, fill } from "./dom.js";

/** @import {Change, Sample} from "./api.js" */
/** @typedef {{name: string, of: string, per: string, colour: string}} Line One count's growth divided by another's. */
/** @typedef {{id: string, lines: Line[], format: (value: number) => string, ceiling?: number, least: number, ifEmpty: string}} Chart */

const HEIGHT = 160;
/** The margins around the plot, and the height of the band in the top one. */
const LEFT = 52;
const TOP = 26;
const BOTTOM = 20;
const BAND = 16;
/** Each point covers this many samples, since one alone may hold only a request or two. */
const WINDOW = 5;
const LEAST_SPAN_MS = 60_000;
const LETTER_WIDTH = 6.2;
/** @type {Record<string, string>} */
const CAUSES = { reload: "configuration reloaded", removal: "no longer live", promotion: "promoted by its trial" };

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {string} [text]
 */
function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  made.textContent = text;
  return made;
}

/**
 * @param {Sample[]} samples
 * @param {{of: string, per: string}} line
 * @returns {(number | null)[]}
 */
function ratios(samples, { of, per }) {
  return samples.map((now, at) => {
    const before = samples[Math.max(0, at - WINDOW)];
    const part = now[of] - before[of];
    const whole = now[per] - before[per];
    return whole > 0 && part >= 0 ? part / whole : null;
  });
}

/**
 * The least of 1, 2 or 5 times a power of ten that is not below `value`.
 * @param {number} value
 */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return ([1, 2, 5].find((step) => step * power >= value) ?? 10) * power;
}

/** @param {Change} change */
export const describeChange = ({ unix_ms, scope, kind, name, cause }) => `${clock(unix_ms)} ${CAUSES[cause] ?? cause}: ${kind} ${name}, ${scope}`;

/**
 * @param {Sample[]} samples
 * @param {(unixMs: number) => number} x
 * @param {number} right
 */
function policyBands(samples, x, right) {
  const label = (/** @type {Sample | undefined} */ sample) => sample?.policies.join(" + ") ?? "";
  // A change came between two samples, and the later one counts requests of both periods.
  const periods = samples.flatMap((sample, at) => (label(sample) === label(samples[at - 1]) ? [] : [{ name: label(sample), from: x((samples[at - 1] ?? sample).unix_ms) }]));
  return periods.flatMap(({ name, from }, which) => {
    const to = periods[which + 1]?.from ?? right;
    const band = shape("rect", { class: which % 2 ? "band odd" : "band", x: from, width: to - from, height: BAND });
    band.append(shape("title", {}, name));
    const room = Math.floor((to - from) / LETTER_WIDTH);
    const short = name.length <= room ? name : `${name.slice(0, room - 1)}…`;
    return room < 3 ? [band] : [band, shape("text", { class: "period", x: (from + to) / 2, y: 12, "text-anchor": "middle" }, short)];
  });
}

/**
 * @param {Change[]} changes
 * @param {(unixMs: number) => number} x
 * @param {number} right
 */
function changeMarks(changes, x, right) {
  return changes.filter((change) => change.cause !== "start" && x(change.unix_ms) >= LEFT).map((change) => {
    const at = Math.min(x(change.unix_ms), right);
    const mark = shape("line", { class: "change", x1: at, x2: at, y1: BAND, y2: HEIGHT - BOTTOM });
    mark.append(shape("title", {}, describeChange(change)));
    return mark;
  });
}

/**
 * @param {Chart} chart
 * @param {Sample[]} samples
 * @param {Change[]} changes
 */
export function showChart({ id, lines, format, ceiling = Infinity, least, ifEmpty }, samples, changes) {
  const svg = shape("svg", { role: "img", "aria-label": id });
  const right = byId(id).clientWidth - 4;
  const values = lines.map((line) => ratios(samples, line));
  const top = Math.min(ceiling, roundUp(Math.max(least, ...values.flat().map(Number))));
  const end = samples.at(-1)?.unix_ms ?? Date.now();
  const start = Math.min(samples[0]?.unix_ms ?? end, end - LEAST_SPAN_MS);
  const x = (/** @type {number} */ ms) => LEFT + ((ms - start) / (end - start)) * (right - LEFT);
  const y = (/** @type {number} */ value) => HEIGHT - BOTTOM - Math.min(value / top, 1) * (HEIGHT - BOTTOM - TOP);

  for (const [at, share] of [0, 0.5, 1].entries()) {
    const level = y(top * share);
    const ms = start + (end - start) * share;
    svg.append(
      shape("line", { class: "grid", x1: LEFT, x2: right, y1: level, y2: level }),
      shape("text", { x: LEFT - 6, y: level + 4, "text-anchor": "end" }, format(top * share)),
      shape("text", { x: x(ms), y: HEIGHT - 4, "text-anchor": ["start", "middle", "end"][at] }, clock(ms)),
    );
  }
  svg.append(...policyBands(samples, x, right), ...changeMarks(changes, x, right));

  const legend = [];
  for (const [which, { name, colour }] of lines.entries()) {
    const points = values[which];
    const steps = points.map((value, at) =>
      value === null ? "" : `${points[at - 1] == null ? "M" : "L"}${x(samples[at].unix_ms)},${y(value)}h0`,
    );
    // The first line is on top where they meet.
    svg.insertBefore(shape("path", { class: colour, d: steps.join("") }), svg.querySelector("path"));
    const last = points.at(-1);
    legend.push(element("span", colour, `${name}: ${last == null ? "none lately" : format(last)}`));
  }

  const hasTraffic = samples.at(-1)?.finished !== samples[0]?.finished;
  const whyEmpty = hasTraffic ? ifEmpty : "No request has ended in this period.";
  const why = values[0].some((value) => value !== null) ? "" : whyEmpty;
  fill(id, svg, element("div", "legend", ...legend), element("p", "faint", why));
}
