// The tenants: those that wait longest first, and then the busiest.

import { byId, count, duration, element, extra, figure, fill, percent, row, table, words } from "./dom.js";

/** @import {Budget, Tenant} from "./api.js" */

const MAX_ROWS = 50;
const COLUMNS = ["Tenant", "In flight", "Waiting", "Budget used", "Finished since the start", "Of them not served", "First token, mean since the start"];

/** @param {Budget[]} budgets */
function budgetCell(budgets) {
  const [tightest] = budgets.toSorted((a, b) => b.used / b.limit - a.used / a.limit);
  if (!tightest) return figure("–");
  const made = figure(percent(tightest.used / tightest.limit), element("small", "", tightest.name.replaceAll("_", " ")));
  made.title = budgets.map(({ name, used, limit }) => `${name}: ${count(used)} of ${count(limit)}`).join("\n");
  return made;
}

/** @param {Tenant[]} tenants */
export function showTenants(tenants) {
  const sorted = tenants.toSorted((a, b) => (b.longest_wait_ms ?? 0) - (a.longest_wait_ms ?? 0) || b.in_flight - a.in_flight || b.requests - a.requests);
  const rows = sorted.slice(0, MAX_ROWS).map(({ name, in_flight, max_in_flight, waiting, longest_wait_ms, ...tenant }) =>
    row([
      words(name),
      figure(max_in_flight === null ? count(in_flight) : `${count(in_flight)} of ${count(max_in_flight)}`),
      figure(count(waiting), element("small", "warning", waiting > 0 ? `up to ${duration(longest_wait_ms)}` : "")),
      budgetCell(tenant.budgets),
      extra(tenant.requests),
      extra(tenant.refused),
      extra(figure(duration(tenant.first_token_ms))),
    ]),
  );
  const note = tenants.length > MAX_ROWS ? `${MAX_ROWS} of ${count(tenants.length)}: those that wait longest, then the busiest.` : "";
  fill("tenants", table(COLUMNS, rows, ""), element("p", "faint", note));
  byId("tenants-card").hidden = tenants.length === 0;
}
