// Asks the gateway for its overview every two seconds, with the admin key if it wants one.

import { chart, ratios } from "./chart.js";
import { byId, count, duration, element, percent } from "./dom.js";
import { explanation, showDecisions, showFleet, showPolicies } from "./panels.js";

/**
 * @typedef {object} Overview
 * @property {string} version
 * @property {number} active_requests
 * @property {number} held_requests
 * @property {import("./panels.js").Worker[]} workers
 * @property {import("./panels.js").Policy[]} policies
 * @property {import("./panels.js").Filter[]} filters
 * @property {import("./panels.js").Decision[]} decisions
 * @property {import("./chart.js").Sample[]} timeline
 */

const REFRESH_MS = 2000;
const PATIENCE_MS = 10_000;
/** One id can stand for a whole session's requests. */
const MAX_EXPLAINED = 8;
const dialog = /** @type {HTMLDialogElement} */ (document.getElementById("detail"));

/** @type {Overview | undefined} */
let latest;

/** @param {string} path */
async function get(path) {
  const key = sessionStorage.getItem("key");
  const headers = new Headers(key ? { authorization: `Bearer ${key}` } : {});
  const response = await fetch(path, { headers, signal: AbortSignal.timeout(PATIENCE_MS) });
  byId("login").hidden = response.status !== 401;
  const answer = await response.json();
  if (response.status === 401) throw new Error(key ? "That is not the admin key." : "");
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
}

/** @param {unknown} error */
const said = (error) => (error instanceof Error && error.name === "Error" ? error.message : "The gateway does not answer.");

/** @param {string} id */
async function explain(id) {
  const shown = await get(`admin/decisions?${new URLSearchParams({ request_id: id })}`).then(
    (answer) => answer.decisions.slice(-MAX_EXPLAINED).flatMap(explanation),
    (error) => [element("h3", "", id), element("p", "bad", said(error))],
  );
  byId("explanation").replaceChildren(...shown);
  dialog.showModal();
}

/** @param {Overview} overview */
function show({ version, workers, policies, filters, decisions, timeline, ...now }) {
  byId("main").hidden = false;
  byId("version").textContent = version;
  const perMs = ratios(timeline, { of: "placements", per: "unix_ms" }).at(-1) ?? 0;
  const totals = {
    "Workers up": `${count(workers.filter((it) => it.is_healthy).length)} / ${count(workers.length)}`,
    "Placed a second": count(+(perMs * 1000).toPrecision(2)),
    "In progress": count(now.active_requests),
    Held: count(now.held_requests),
  };
  const tiles = Object.entries(totals).map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value)));
  byId("totals").replaceChildren(...tiles);
  const hits = [
    { name: "Reported by engines", of: "cached", per: "replied" },
    { name: "Expected", of: "expected", per: "placed" },
  ];
  chart(byId("hit-rate"), timeline, hits, percent, 1);
  chart(byId("first-token"), timeline, [{ name: "Mean of streams", of: "first_token_ms", per: "first_tokens" }], duration);
  showPolicies(policies, filters);
  showFleet(workers);
  // A row must not move away from under the pointer.
  const isPaused = byId("decisions").matches(":has(tr:hover, :focus-visible)");
  byId("paused").textContent = isPaused ? "paused" : "";
  if (!isPaused) showDecisions(decisions, explain);
}

async function refresh() {
  let trouble = "";
  try {
    show((latest = await get("admin/overview")));
  } catch (error) {
    trouble = said(error);
  }
  Object.assign(byId("trouble"), { textContent: trouble, hidden: !trouble });
  byId("main").classList.toggle("stale", Boolean(trouble));
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  // A header holds bytes, so a key beyond ASCII goes as its UTF-8.
  sessionStorage.setItem("key", String.fromCharCode(...new TextEncoder().encode(byId("key").value.trim())));
  byId("key").value = "";
  refresh();
};
byId("find").onsubmit = (event) => {
  event.preventDefault();
  explain(byId("request-id").value.trim());
};
byId("filter").oninput = () => latest && showFleet(latest.workers);
byId("close").onclick = () => dialog.close();

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resume) => setTimeout(resume, REFRESH_MS));
}
