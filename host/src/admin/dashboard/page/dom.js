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

/** @param {Node} node */
const keyOf = (node) => (node instanceof Element && node.id ? `#${node.id}` : node.nodeName);

/**
 * @param {Element} old
 * @param {Element} fresh
 */
function copyAttributes(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    // The user opens a <details>, and the page's security policy forbids setting a style as an attribute.
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (name === "style") /** @type {HTMLElement} */ (old).style.cssText = value ?? "";
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
}

/**
 * @param {Node} parent
 * @param {Node[]} children
 */
function patch(parent, children) {
  const wanted = new Set(children.map(keyOf));
  for (const child of [...parent.childNodes]) {
    if (!wanted.has(keyOf(child))) child.remove();
  }

  let old = parent.firstChild;
  for (const fresh of children) {
    if (!old || keyOf(old) !== keyOf(fresh)) {
      parent.insertBefore(fresh, old);
      continue;
    }
    if (old instanceof Element && fresh instanceof Element) {
      copyAttributes(old, fresh);
      patch(old, [...fresh.childNodes]);
    } else if (old.nodeValue !== fresh.nodeValue) {
      old.nodeValue = fresh.nodeValue;
    }
    old = old.nextSibling;
  }
  while (parent.childNodes.length > children.length) parent.lastChild?.remove();
}

/**
 * Changes only what differs, so that a selection, the focus and an open <details> last. An element with an id stays the
 * same one as its list moves. The others are reused by position, so none may have a listener of its own.
 * @param {string} id
 * @param {Node[]} children
 */
export function fill(id, ...children) {
  const into = byId(id);
  const focused = document.activeElement;
  const hadFocus = into.contains(focused);
  patch(into, children);
  if (hadFocus && !focused?.isConnected) {
    const replacement = focused?.id ? byId(focused.id) : null;
    (replacement ?? into).focus({ preventScroll: true });
  }
}

/** @param {number[]} values */
export const sum = (values) => values.reduce((all, value) => all + value, 0);

/** @param {number} unixMs */
export const clock = (unixMs) => new Date(unixMs).toLocaleTimeString([], { hourCycle: "h23" });

const numbers = new Intl.NumberFormat("en", { maximumSignificantDigits: 4, maximumFractionDigits: 0, roundingPriority: "morePrecision", signDisplay: "negative" });

/** @param {number | null} value */
export const count = (value) => (value === null ? "–" : numbers.format(value));

/**
 * As in "1 worker" and "2 workers".
 * @param {number} value
 * @param {string} noun
 */
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @param {number | null} share */
export function percent(share) {
  if (share === null) return "–";
  return share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`;
}

/**
 * A time whose unit never wraps to another line.
 * @param {number | null} ms
 */
export function duration(ms) {
  if (ms === null) return "–";
  return ms < 1000 ? `${+ms.toPrecision(3)}\u00a0ms` : `${+(ms / 1000).toPrecision(3)}\u00a0s`;
}

/** @param {string | null} url */
export const address = (url) => url?.replace(/^https?:\/\//, "") ?? "–";

/** @typedef {HTMLElement | string | number | null} Cell */

/** @param {Cell} content */
function cell(content) {
  if (content instanceof HTMLElement) return content;
  return typeof content === "string" ? element("td", "", content) : element("td", "number", count(content));
}

/**
 * A cell that is aligned as numbers are.
 * @param {(Node | string)[]} content
 */
export const figure = (...content) => element("td", "number", ...content);

/**
 * A cell for text of any length, which wraps.
 * @param {(Node | string)[]} content
 */
export const words = (...content) => element("td", "words", ...content);

/**
 * A cell that a narrow screen leaves out.
 * @param {Cell} content
 */
export function extra(content) {
  const made = cell(content);
  made.classList.add("extra");
  return made;
}

/**
 * A cell with a bar behind its number.
 * @param {number} value
 * @param {number} most
 */
export function bar(value, most) {
  const made = element("td", "number bar", count(value));
  made.style.setProperty("--share", `${Math.round((100 * value) / Math.max(most, 1))}%`);
  return made;
}

/** @param {Cell[]} cells */
export const row = (cells) => element("tr", "", ...cells.map(cell));

/**
 * @param {string[]} columns
 * @param {HTMLElement[]} rows
 * @param {string} ifEmpty
 */
export function table(columns, rows, ifEmpty) {
  if (rows.length === 0) return element("p", "faint", ifEmpty);
  const layout = (/** @type {number} */ at) => [...rows[0].children[at].classList].filter((name) => ["number", "extra"].includes(name));
  const head = element("tr", "", ...columns.map((name, at) => element("th", layout(at).join(" "), name)));
  const body = element("tbody", "");
  for (const one of rows) body.append(one);
  return element("table", "", element("thead", "", head), body);
}

/**
 * Something that the user can open. None if it has no content.
 * @param {string} title
 * @param {Node | string | null} content
 */
export function disclosure(title, content) {
  if (!content) return [];
  return [element("details", "", element("summary", "", title), typeof content === "string" ? element("pre", "", content) : content)];
}

/**
 * Makes a click or Enter on the element show that request, or with a number only that decision of it.
 * @param {HTMLElement} opener
 * @param {string} requestId
 * @param {number} [number]
 */
export function opening(opener, requestId, number) {
  Object.assign(opener.dataset, { request: requestId }, number === undefined ? {} : { decision: number });
  return Object.assign(opener, { tabIndex: 0 });
}
