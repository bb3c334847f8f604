// Asks the gateway for its overview every two seconds, and shows it.

import { NeedsKey, errorText, get, setKey } from "./api.js";
import { showChart } from "./chart.js";
import "./detail.js";
import { byId, duration, fill, percent } from "./dom.js";
import { showFleet, showModels } from "./fleet.js";
import { showPolicies } from "./policies.js";
import { showRequests } from "./requests.js";
import { showRollouts } from "./rollouts.js";
import { showTenants } from "./tenants.js";
import { showNoNews, showTrouble } from "./trouble.js";

/** @import {Overview} from "./api.js" */

const REFRESH_MS = 2000;

/** @type {import("./chart.js").Chart[]} */
const CHARTS = [
  {
    id: "errors",
    lines: [
      { name: "Failed", of: "failed", per: "finished", colour: "bad" },
      { name: "Got 429", of: "shed", per: "finished", colour: "warning" },
      { name: "Refused", of: "refused", per: "finished", colour: "third" },
      { name: "Given up", of: "abandoned", per: "finished", colour: "note" },
    ],
    format: percent,
    least: 0.1,
    ceiling: 1,
    ifEmpty: "",
  },
  {
    id: "hit-rate",
    lines: [
      { name: "Reported by engines", of: "cached", per: "replied", colour: "first" },
      { name: "Expected", of: "expected", per: "placed", colour: "second" },
    ],
    format: percent,
    least: 1,
    ceiling: 1,
    ifEmpty: "No reply has reported cached tokens. vLLM needs --enable-prompt-tokens-details, SGLang --enable-cache-report, and a stream include_usage.",
  },
  {
    id: "first-token",
    lines: [{ name: "Mean of streams", of: "first_token_ms", per: "first_tokens", colour: "first" }],
    format: duration,
    least: 1,
    ifEmpty: "No stream has brought a token. A reply that is not streamed does not show its first.",
  },
];

/** @type {Overview | undefined} */
let latest;

/** @param {Overview} overview */
const showCharts = ({ timeline, changes }) => CHARTS.forEach((chart) => showChart(chart, timeline, changes));

/** @param {Overview} overview */
function show(overview) {
  byId("main").hidden = false;
  fill("version", new Text(overview.version));
  showTrouble(overview);
  showCharts(overview);
  showFleet(overview.workers);
  showPolicies(overview);
  showModels(overview.models);
  showRequests(overview);
  showTenants(overview.tenants);
  showRollouts(overview.shadows, overview.trial);
}

async function refresh() {
  let failure;
  try {
    const overview = await get("admin/overview");
    latest = overview;
    show(overview);
  } catch (error) {
    failure = error;
  }
  const trouble = failure ? errorText(failure) : "";
  const asksForKey = failure instanceof NeedsKey && byId("login").hidden;
  byId("login").hidden = !(failure instanceof NeedsKey);
  if (asksForKey) byId("key").focus();
  if (failure) showNoNews();
  Object.assign(byId("trouble"), { textContent: trouble, hidden: !trouble });
  document.body.classList.toggle("stale", Boolean(failure));
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("key").value = "";
  refresh();
};
byId("filter").oninput = byId("state").onchange = () => {
  if (latest) showFleet(latest.workers);
};
window.onresize = () => {
  if (latest) showCharts(latest);
};
document.onvisibilitychange = () => {
  if (!document.hidden) refresh();
};

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resume) => setTimeout(resume, REFRESH_MS));
}
