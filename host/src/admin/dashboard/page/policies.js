// The live policies and filters, their last changes, and the tenants.

import { describeChange } from "./chart.js";
import { bar, byId, count, duration, element, fill, row, sum, table } from "./dom.js";

/** @import {Filter, Overview, Policy, Tenant} from "./api.js" */

const SHOWN_CHANGES = 6;
const SHOWN_TENANTS = 50;

/** @param {{name: string, last_fault: string | null}} it */
const lastFault = ({ name, last_fault }) => (last_fault ? [element("pre", "faint", `The last fault of ${name}: ${last_fault}`)] : []);

/** @param {Policy} policy */
function policyParts({ status, branches, faults }) {
  const total = sum(Object.values(branches));
  const rows = Object.entries(branches).sort((a, b) => b[1] - a[1]).map(([name, n]) => row([name, bar(n, total)]));
  const kinds = Object.entries(faults).map(([kind, n]) => `${count(n)} ${kind}`);
  const settings = Object.keys(status.settings).length > 0 ? ` · ${JSON.stringify(status.settings)}` : "";
  return [
    element("h3", "", `${status.name} `, element("small", status.state === "live" ? "" : "bad", status.state.replace("_", " "))),
    element("p", "faint", `${status.scope} · ${status.sha256.slice(0, 12)}${settings}`),
    table(["Branch", "Decisions"], rows, "No decisions yet."),
    element("p", kinds.length > 0 ? "bad" : "faint", `Faults: ${kinds.join(", ") || "none"}`),
    ...lastFault(status),
    ...(status.displaced ? lastFault(status.displaced) : []),
  ];
}

/** @param {Filter[]} filters */
function filterParts(filters) {
  const rows = filters.map(({ name, scope, verdicts }) => {
    const said = Object.entries(verdicts).map(([verdict, n]) => `${count(n)} ${verdict}`);
    return row([name, scope, element("td", verdicts.failed || verdicts.skipped ? "bad" : "", said.join(", ") || "–")]);
  });
  return [element("h3", "", "Filters, in order"), table(["Filter", "Scope", "Verdicts"], rows, "None."), ...filters.flatMap(lastFault)];
}

/** @param {Overview} overview */
export function showPolicies({ policies, filters, changes, revision }) {
  const last = changes.slice(-SHOWN_CHANGES).reverse().map((it) => element("p", "faint", describeChange(it)));
  const heading = element("h3", "", "Last changes ", element("small", "", `revision ${revision}`));
  fill("policies", ...policies.flatMap(policyParts), ...filterParts(filters), heading, ...last);
}

/** @param {Tenant[]} tenants */
export function showTenants(tenants) {
  const busiest = tenants.toSorted((a, b) => b.in_flight - a.in_flight || b.requests - a.requests || a.name.localeCompare(b.name));
  const rows = busiest.slice(0, SHOWN_TENANTS).map(({ name, in_flight, requests, refused, first_token_ms }) =>
    row([name, in_flight, requests, refused, element("td", "number", first_token_ms === null ? "–" : duration(first_token_ms))]),
  );
  fill("tenants", table(["Tenant", "In flight", "Requests", "Refused or failed", "First token, mean"], rows, ""));
  byId("tenants-card").hidden = tenants.length === 0;
}
