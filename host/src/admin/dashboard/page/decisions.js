// The list of recent decisions, and the dialog that opens one.

import { get, said } from "./api.js";
import { byId, clock, element, fill, row, table } from "./dom.js";
import { explanation, outcome } from "./explanation.js";

/** @import {Decision} from "./api.js" */

/** A row must not move away from a pointer that is on its way to it. */
const PAUSE_MS = 3000;
const dialog = /** @type {HTMLDialogElement} */ (document.getElementById("detail"));
let pointedAt = -Infinity;

/**
 * With a number, only that decision. Otherwise all of the request's, with the newest open.
 * @param {string} id
 * @param {number} [number]
 */
async function open(id, number) {
  let shown;
  try {
    /** @type {{decisions: Decision[]}} */
    const { decisions } = await get(`admin/decisions?${new URLSearchParams({ request_id: id })}`);
    const wanted = decisions.filter((it) => number === undefined || it.number === number);
    shown = wanted.map((it, at) => {
      const part = element("details", "", element("summary", "", `${clock(it.unix_ms)} · ${it.policy} · ${outcome(it)}`));
      part.addEventListener("toggle", () => part.append(...explanation(it)), { once: true });
      return Object.assign(part, { open: number !== undefined || at === wanted.length - 1 });
    });
    if (shown.length === 0) throw new Error("That decision is no longer kept.");
  } catch (error) {
    shown = [element("p", "bad", said(error))];
  }
  byId("explanation").replaceChildren(element("h3", "", id), ...shown);
  if (!dialog.open) dialog.showModal();
}

/** @param {Decision[]} decisions */
export function showDecisions(decisions) {
  const isPaused = performance.now() - pointedAt < PAUSE_MS;
  byId("paused").textContent = isPaused ? "paused" : "";
  if (isPaused) return;
  const rows = decisions.map((it) => {
    const made = row([clock(it.unix_ms), it.request_id, it.branch, it.worker?.replace(/^https?:../, "") ?? "–", outcome(it)]);
    made.classList.toggle("bad", it.fault !== null || it.outcome?.end === "failed");
    made.onclick = () => getSelection()?.isCollapsed !== false && open(it.request_id, it.number);
    made.onkeydown = (event) => {
      if (event.key !== "Enter") return;
      event.preventDefault();
      open(it.request_id, it.number);
    };
    return Object.assign(made, { id: `decision-${it.number}`, tabIndex: 0 });
  });
  const focused = document.activeElement?.id;
  fill("decisions", table(["Time", "Request", "Branch", "Worker", "Outcome"], rows, "No request has been routed yet."));
  if (focused?.startsWith("decision-")) document.getElementById(focused)?.focus({ preventScroll: true });
}

byId("decisions").onpointermove = ({ movementX, movementY }) => {
  if (movementX || movementY) pointedAt = performance.now();
};
byId("decisions").onpointerleave = dialog.onclose = () => (pointedAt = -Infinity);
byId("close").onclick = () => dialog.close();
byId("find").onsubmit = (event) => {
  event.preventDefault();
  open(byId("request-id").value.trim());
};
