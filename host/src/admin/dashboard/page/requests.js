// The lists of requests: those that wait, those that were not served, and the recent decisions.

import { address, byId, clock, duration, element, extra, figure, fill, opening, row, table, words } from "./dom.js";
import { outcome } from "./explanation.js";

/** @import {Overview} from "./api.js" */

/** A row must not move away from a pointer that is on its way to it. */
const PAUSE_MS = 3000;
/** @type {Record<string, number>} */
const pointedAt = { decisions: -Infinity, unserved: -Infinity };

/**
 * A list stands still, and says so, while the user points at it or has some of it selected.
 * @param {string} id
 * @param {HTMLElement} content
 */
function showUnlessPaused(id, content) {
  const selection = getSelection();
  const hasSelection = selection !== null && !selection.isCollapsed && byId(id).contains(selection.anchorNode);
  const isPaused = hasSelection || performance.now() - pointedAt[id] < PAUSE_MS;
  byId(`${id}-paused`).textContent = isPaused ? "paused" : "";
  if (!isPaused) fill(id, content);
}

/** @param {Overview} overview */
export function showRequests({ waiting, unserved, decisions }) {
  const groups = waiting.map(({ first, count, behind }) => {
    const facts = [first.model, first.priority !== 0 && `priority ${first.priority}`].filter(Boolean).join(" · ");
    const why = words(first.waits_for, element("small", "", behind.length > 0 ? `behind ${behind.join(", ")}` : ""));
    const cells = [words(first.tenant ?? "–", element("small", "extra", facts)), count, figure(duration(first.waited_ms)), why, extra(words(first.request_id))];
    return opening(row(cells), first.request_id);
  });
  fill("waiting", table(["Tenant", "Requests", "Longest wait", "Waiting for", "The longest waiter"], groups, ""));
  byId("waiting-card").hidden = groups.length === 0;

  const ends = unserved.map(({ number, unix_ms, request_id, tenant, worker, cause, total_ms }) => {
    const cells = [clock(unix_ms), words(request_id), extra(words(tenant ?? "–")), extra(words(address(worker))), words(cause), extra(figure(duration(total_ms)))];
    return Object.assign(opening(row(cells), request_id), { id: `unserved-${number}` });
  });
  showUnlessPaused("unserved", table(["Time", "Request", "Tenant", "Worker", "Cause", "After"], ends, ""));
  byId("unserved-card").hidden = ends.length === 0;

  const rows = decisions.map((decision) => {
    const { number, unix_ms, request_id, branch, worker, fault } = decision;
    const made = row([clock(unix_ms), words(request_id), extra(words(branch)), words(address(worker)), words(outcome(decision))]);
    made.classList.toggle("bad", fault !== null || decision.outcome?.end === "failed" || decision.hold?.end === "refused");
    return Object.assign(opening(made, request_id, number), { id: `decision-${number}` });
  });
  showUnlessPaused("decisions", table(["Time", "Request", "Branch", "Worker", "Outcome"], rows, "No request has been routed yet."));
}

for (const id of Object.keys(pointedAt)) {
  const resume = () => (pointedAt[id] = -Infinity);
  byId(id).onpointermove = ({ movementX, movementY }) => {
    if (movementX || movementY) pointedAt[id] = performance.now();
  };
  byId(id).onpointerleave = resume;
  byId("detail").addEventListener("close", resume);
}
