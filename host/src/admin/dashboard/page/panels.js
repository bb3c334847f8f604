// The fleet, the policies and the decisions, from the answers that openapi.json describes.

import { bar, byId, count, element, percent, row, table } from "./dom.js";

/**
 * @typedef {object} Worker
 * @property {string} url
 * @property {string} worker_type
 * @property {string | null} model
 * @property {boolean} is_healthy
 * @property {number} in_flight
 * @property {number} prefill_tokens
 * @property {number} requests
 * @property {number | null} hit_rate
 * @property {string} cache_source
 *
 * @typedef {{name: string, scope: string, state: string, sha256: string, last_fault: string | null}} Live
 * @typedef {Live & {settings: object, displaced: Live | null}} Status
 * @typedef {{status: Status, branches: Record<string, number>, faults: Record<string, number>}} Policy
 *
 * @typedef {{name: string, scope: string, last_fault: string | null, verdicts: Record<string, number>}} Filter
 *
 * @typedef {object} Decision
 * @property {string} request_id
 * @property {string} worker_type
 * @property {string} policy
 * @property {string} branch
 * @property {string | null} worker
 * @property {string | null} fault
 * @property {number} prompt_tokens
 * @property {number | null} cached_tokens
 * @property {number} held_ms
 * @property {{filter: string, verdict: string, removed: string[]}[]} filters
 * @property {({worker: string, chosen: boolean} & Record<string, number | null>)[]} candidates
 */

/** The map shows every worker, and the table this many: the unhealthy ones and then the busiest. */
const MAX_ROWS = 100;

/** @param {Worker[]} all */
export function showFleet(all) {
  const wanted = byId("filter").value.toLowerCase();
  const workers = all.filter((it) => `${it.url} ${it.model} ${it.worker_type}`.toLowerCase().includes(wanted));
  const most = workers.reduce((most, it) => Math.max(most, it.in_flight), 1);
  const mostPrefill = workers.reduce((most, it) => Math.max(most, it.prefill_tokens), 1);
  const cells = document.createDocumentFragment();
  for (const { url, is_healthy, in_flight } of workers) {
    const cell = Object.assign(element("i", is_healthy ? "" : "bad"), { title: `${url}: ${in_flight} in flight` });
    cell.style.setProperty("--share", percent(in_flight / most));
    cells.append(cell);
  }
  byId("map").replaceChildren(cells);
  byId("map").hidden = all.length <= 16;

  const isCut = workers.length > MAX_ROWS;
  if (isCut) workers.sort((a, b) => +a.is_healthy - +b.is_healthy || b.in_flight - a.in_flight);
  const rows = workers.slice(0, MAX_ROWS).map((it) =>
    row([
      it.url,
      `${it.model ?? "–"}${it.worker_type === "regular" ? "" : ` (${it.worker_type})`}`,
      it.is_healthy ? "up" : element("td", "bad", "down"),
      bar(it.in_flight, most),
      bar(it.prefill_tokens, mostPrefill),
      it.requests,
      element("td", "number", percent(it.hit_rate)),
      it.cache_source.replace("_", " "),
    ]),
  );
  const columns = ["Worker", "Model", "Health", "In flight", "To prefill", "Requests", "Hits", "Cache from"];
  const note = isCut ? `${MAX_ROWS} of ${count(workers.length)}: those that are down, then the busiest.` : "";
  byId("workers").replaceChildren(table(columns, rows, "No workers."), element("p", "faint", note));
}

/** @param {Filter[]} filters */
function filterParts(filters) {
  const rows = filters.map(({ name, scope, verdicts }) => {
    const said = Object.entries(verdicts).map(([verdict, n]) => `${count(n)} ${verdict}`);
    return row([name, scope, element("td", verdicts.failed || verdicts.skipped ? "bad" : "", said.join(", ") || "–")]);
  });
  const faulty = filters.filter((it) => it.last_fault);
  return [
    element("h3", "", "Filters, in order"),
    table(["Filter", "Scope", "Verdicts"], rows, ""),
    ...faulty.map((it) => element("pre", "faint", `The last fault of ${it.name}: ${it.last_fault}`)),
  ];
}

/**
 * @param {Policy[]} policies
 * @param {Filter[]} filters
 */
export function showPolicies(policies, filters) {
  const parts = policies.flatMap(({ status, branches, faults }) => {
    const total = Object.values(branches).reduce((sum, n) => sum + n, 0);
    const rows = Object.entries(branches).sort((a, b) => b[1] - a[1]).map(([name, n]) => row([name, bar(n, total)]));
    const kinds = Object.entries(faults).map(([kind, n]) => `${count(n)} ${kind}`);
    const state = element("small", status.state === "live" ? "" : "bad", status.state.replace("_", " "));
    const settings = Object.keys(status.settings).length > 0 ? ` · ${JSON.stringify(status.settings)}` : "";
    const faulty = [status, status.displaced].filter((it) => it?.last_fault);
    return [
      element("h3", "", `${status.name} `, state),
      element("p", "faint", `${status.scope} · ${status.sha256.slice(0, 12)}${settings}`),
      table(["Branch", "Decisions"], rows, "No decisions yet."),
      element("p", kinds.length > 0 ? "bad" : "faint", `Faults: ${kinds.join(", ") || "none"}`),
      ...faulty.map((it) => element("pre", "faint", `The last fault of ${it?.name}: ${it?.last_fault}`)),
    ];
  });
  byId("policies").replaceChildren(...parts, ...(filters.length > 0 ? filterParts(filters) : []));
}

/**
 * @param {Decision[]} decisions
 * @param {(requestId: string) => void} explain
 */
export function showDecisions(decisions, explain) {
  const rows = decisions.map((it) => {
    const made = row([it.request_id, it.branch, it.worker ?? "–", it.prompt_tokens, it.cached_tokens]);
    made.classList.toggle("bad", it.fault !== null);
    made.tabIndex = 0;
    made.onclick = () => explain(it.request_id);
    made.onkeyup = ({ key }) => key === "Enter" && explain(it.request_id);
    return made;
  });
  byId("decisions").replaceChildren(table(["Request", "Branch", "Worker", "Tokens", "Cached"], rows, "None yet."));
}

/** @param {Decision} decision */
export function explanation({ request_id, policy, branch, worker, worker_type, fault, held_ms, ...decision }) {
  const terms = Object.keys(decision.candidates[0]).filter((name) => name !== "chosen");
  // By convention a policy calls its total `cost`, so the runners-up follow the winner.
  const ranked = decision.candidates.toSorted((a, b) => +b.chosen - +a.chosen || (a.cost ?? 0) - (b.cost ?? 0));
  const rows = ranked.map((it) => Object.assign(row(terms.map((name) => it[name])), { className: it.chosen ? "chosen" : "" }));
  const facts = [
    `${policy} took the branch ${branch}${worker ? ` to ${worker}` : ""}`,
    `${count(decision.prompt_tokens)} prompt tokens`,
    `${count(ranked.length)} ${worker_type} candidates`,
    held_ms > 0 && `held ${count(held_ms)} ms`,
    fault && `fault: ${fault}`,
  ];
  const said = element("p", "", facts.filter(Boolean).join(" · "));
  const filters = decision.filters.map(({ filter, verdict, removed }) =>
    element("p", "faint", `Filter ${filter}: ${verdict}${removed.length > 0 ? `; removed ${removed.join(", ")}` : ""}`),
  );
  return [element("h3", "", request_id), said, ...filters, element("div", "scroll", table(terms, rows, ""))];
}
