// The dialog that shows one request: its decisions, what it waits for, and why it failed.

import { errorText, get } from "./api.js";
import { byId, clock, duration, element } from "./dom.js";
import { explanation, outcome } from "./explanation.js";

/** @import {Decision, Unserved, Waiter} from "./api.js" */

const dialog = /** @type {HTMLDialogElement} */ (document.getElementById("detail"));
/** What gets the focus back: the first of these that is still on the page. */
let openers = /** @type {(HTMLElement | null)[]} */ ([]);

/**
 * @param {{decisions: Decision[], waiting: Waiter[], unserved: Unserved[]}} found
 * @param {number} [number]
 */
function describe({ decisions, waiting, unserved }, number) {
  const wanted = decisions.filter((decision) => number === undefined || decision.number === number);
  if (number !== undefined && wanted.length === 0) throw new Error("That decision is no longer kept.");
  const parts = wanted.map((decision, at) => {
    const part = element("details", "", element("summary", "", `${clock(decision.unix_ms)} · ${decision.policy} · ${outcome(decision)}`));
    part.addEventListener("toggle", () => part.append(...explanation(decision)), { once: true });
    return Object.assign(part, { open: number !== undefined || at === wanted.length - 1 });
  });
  const whose = (/** @type {string | null} */ tenant) => (tenant ? ` Its tenant is ${tenant}.` : "");
  const waits = waiting.map(({ waited_ms, waits_for, tenant }) =>
    element("p", "reason warning", `It has waited ${duration(waited_ms)}, and still waits for ${waits_for}.${whose(tenant)}`),
  );
  // Some clients give all of a session's requests one id.
  const isOfDecision = (/** @type {Unserved} */ end) => end.unix_ms - end.total_ms - 1 <= wanted[0].unix_ms && wanted[0].unix_ms <= end.unix_ms + 1;
  const ends = unserved.filter((end) => number === undefined || isOfDecision(end)).map(({ unix_ms, total_ms, cause, tenant }) =>
    element("p", "reason bad", `Not served: ${cause}. It ended at ${clock(unix_ms)}, after ${duration(total_ms)}.${whose(tenant)}`),
  );
  return [...waits, ...ends, ...parts];
}

/**
 * With a number, only that decision. Otherwise all of the request's, with the newest open.
 * @param {HTMLElement} opener
 * @param {string} id
 * @param {number} [number]
 */
async function open(opener, id, number) {
  openers = [opener, opener.closest("[tabindex='-1']"), byId("request-id")];
  let shown;
  try {
    shown = describe(await get(`admin/decisions?${new URLSearchParams({ request_id: id })}`), number);
  } catch (error) {
    shown = [element("p", "bad", errorText(error))];
  }
  byId("explanation").replaceChildren(element("h3", "", id), ...shown);
  if (!dialog.open) dialog.showModal();
}

/** @param {Event} event */
function openTarget(event) {
  const opener = event.target instanceof Element && event.target.closest("[data-request]");
  if (!(opener instanceof HTMLElement)) return;
  event.preventDefault();
  const { request = "", decision } = opener.dataset;
  open(opener, request, decision === undefined ? undefined : Number(decision));
}

byId("main").onclick = (event) => {
  const selection = getSelection();
  const isSelecting = selection && !selection.isCollapsed && selection.containsNode(/** @type {Node} */ (event.target), true);
  if (!isSelecting) openTarget(event);
};
byId("main").onkeydown = (event) => {
  if (event.key === "Enter") openTarget(event);
};
byId("find").onsubmit = (event) => {
  event.preventDefault();
  const id = byId("request-id").value.trim();
  if (id) open(byId("request-id"), id);
};
byId("close").onclick = () => dialog.close();
dialog.addEventListener("close", () => openers.find((opener) => opener?.isConnected && opener.checkVisibility())?.focus({ preventScroll: true }));
