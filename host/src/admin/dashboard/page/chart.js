// Line charts of the gateway's timeline, with policy swaps marked.

import { element } from "./dom.js";

/** @typedef {Record<string, number> & {swap?: string}} Sample */
/** @typedef {{name: string, of: string, per: string}} Line One count's growth divided by another's. */

const HEIGHT = 190;
const [LEFT, TOP, BOTTOM] = [52, 16, 20];
/** Each point covers this many samples, since one alone may hold only a request or two. */
const WINDOW = 5;
const LEAST_SPAN_MS = 60_000;
const LABEL_ROOM = 90;

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {string} [text]
 */
function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, String(value)));
  made.textContent = text;
  return made;
}

/**
 * @param {Sample[]} samples
 * @param {{of: string, per: string}} line
 * @returns {(number | null)[]}
 */
export function ratios(samples, { of, per }) {
  return samples.map((now, at) => {
    const before = samples[Math.max(0, at - WINDOW)];
    const [part, whole] = [now[of] - before[of], now[per] - before[per]];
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

/**
 * @param {HTMLElement} into
 * @param {Sample[]} samples
 * @param {Line[]} lines
 * @param {(value: number) => string} format
 * @param {number} [ceiling]
 */
export function chart(into, samples, lines, format, ceiling) {
  const [svg, right] = [shape("svg", { role: "img", "aria-label": into.id }), into.clientWidth - 4];
  const values = lines.map((line) => ratios(samples, line));
  const top = ceiling ?? roundUp(Math.max(1, ...values.flat().map(Number)));
  const end = samples.at(-1)?.unix_ms ?? Date.now();
  const start = Math.min(samples[0]?.unix_ms ?? end, end - LEAST_SPAN_MS);
  const x = (/** @type {number} */ ms) => LEFT + ((ms - start) / (end - start)) * (right - LEFT);
  const y = (/** @type {number} */ value) => HEIGHT - BOTTOM - Math.min(value / top, 1) * (HEIGHT - BOTTOM - TOP);

  [0, 0.5, 1].forEach((share, at) => {
    const [level, ms] = [y(top * share), start + (end - start) * share];
    const time = new Date(ms).toLocaleTimeString([], { hourCycle: "h23" });
    svg.append(
      shape("line", { class: "grid", x1: LEFT, x2: right, y1: level, y2: level }),
      shape("text", { x: LEFT - 6, y: level + 4, "text-anchor": "end" }, format(top * share)),
      shape("text", { x: x(ms), y: HEIGHT - 4, "text-anchor": ["start", "middle", "end"][at] }, time),
    );
  });
  let labelledAt = Infinity;
  for (const { swap, unix_ms } of samples.toReversed()) {
    if (swap === undefined) continue;
    const at = x(unix_ms);
    svg.append(shape("line", { class: "swap", x1: at, x2: at, y1: 2, y2: y(0) }));
    if (labelledAt - at < LABEL_ROOM) continue;
    svg.append(shape("text", { class: "swap", x: at - 4, y: 11, "text-anchor": "end" }, swap.slice(0, 16)));
    labelledAt = at;
  }
  const legend = lines.map(({ name }, which) => {
    const [points, colour] = [values[which], ["first", "second"][which]];
    const steps = points.map((value, at) =>
      value === null ? "" : `${points[at - 1] == null ? "M" : "L"}${x(samples[at].unix_ms)},${y(value)}h0`,
    );
    svg.append(shape("path", { class: colour, d: steps.join("") }));
    const last = points.at(-1);
    return element("span", colour, `${name}: ${last == null ? "none lately" : format(last)}`);
  });
  into.replaceChildren(svg, element("div", "legend", ...legend));
}
