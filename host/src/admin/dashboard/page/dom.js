// Builds elements. Text goes in only as text nodes, so nothing that a client or a policy wrote can become markup.

/** @param {string} id */
export const byId = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/**
 * @param {string} tag
 * @param {string} className
 * @param {(Node | string)[]} children
 */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

/**
 * Leaves the old content while the user has some of it selected, and when nothing has changed.
 * @param {string} id
 * @param {Node[]} children
 */
export function fill(id, ...children) {
  const [into, selection] = [byId(id), getSelection()];
  if (selection && !selection.isCollapsed && selection.containsNode(into, true)) return;
  const isSame = children.length === into.childNodes.length && children.every((it, at) => it.isEqualNode(into.childNodes[at]));
  if (!isSame) into.replaceChildren(...children);
}

/** @param {number[]} values */
export const sum = (values) => values.reduce((all, value) => all + value, 0);

/** @param {number} unixMs */
export const clock = (unixMs) => new Date(unixMs).toLocaleTimeString([], { hourCycle: "h23" });

const numbers = new Intl.NumberFormat("en", { maximumSignificantDigits: 4, maximumFractionDigits: 0, roundingPriority: "morePrecision" });

/** @param {number | null} value */
export const count = (value) => (value === null ? "–" : numbers.format(value));

/** @param {number | null} share */
export const percent = (share) => (share === null ? "–" : `${Math.round(share * 100)}%`);

/** @param {number} ms */
export const duration = (ms) => (ms < 1000 ? `${+ms.toPrecision(3)} ms` : `${+(ms / 1000).toPrecision(3)} s`);

/**
 * A cell with a bar behind its number.
 * @param {number} value
 * @param {number} most
 */
export function bar(value, most) {
  const cell = element("td", "number bar", count(value));
  cell.style.setProperty("--share", percent(value / Math.max(most, 1)));
  return cell;
}

/** @typedef {HTMLElement | string | number | null} Cell */

/** @param {Cell[]} cells */
export function row(cells) {
  const made = cells.map((cell) => {
    if (cell instanceof HTMLElement) return cell;
    if (typeof cell !== "string") return element("td", "number", count(cell));
    return Object.assign(element("td", "", cell), { title: cell });
  });
  return element("tr", "", ...made);
}

/**
 * @param {string[]} columns
 * @param {HTMLElement[]} rows
 * @param {string} ifEmpty
 */
export function table(columns, rows, ifEmpty) {
  if (rows.length === 0) return element("p", "faint", ifEmpty);
  const layout = (/** @type {number} */ at) => [...rows[0].children[at].classList].filter((it) => ["number", "extra"].includes(it));
  const head = element("tr", "", ...columns.map((name, at) => element("th", layout(at).join(" "), name)));
  const body = element("tbody", "");
  rows.forEach((one) => body.append(one));
  return element("table", "", element("thead", "", head), body);
}
