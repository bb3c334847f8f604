// The live policies and filters, and their last changes.

import { describeChange } from "./chart.js";
import { bar, count, disclosure, element, fill, row, sum, table, words } from "./dom.js";

/** @import {Filter, Overview, Policy} from "./api.js" */

const SHOWN_CHANGES = 6;
/** @type {Record<string, string>} */
const STATES = { live: "live", fell_back: "live in place of a faulty policy", rebuilding: "restarting after a fault", backed_off: "keeps faulting" };

/** @param {{name: string, last_fault: string | null}} rule */
export const lastFault = ({ name, last_fault }) => disclosure(`The last fault of ${name}`, last_fault);

/** @param {object} settings */
const describeSettings = (settings) => Object.entries(settings).map(([key, value]) => `${key} = ${JSON.stringify(value)}`);

/** @param {Policy} policy */
function policyPart({ status, branches, faults }) {
  const total = sum(Object.values(branches));
  const rows = Object.entries(branches).sort((a, b) => b[1] - a[1]).map(([name, n]) => row([words(name), bar(n, total)]));
  const kinds = Object.entries(faults).map(([kind, n]) => `${count(n)} ${kind}`);
  return element(
    "div",
    "",
    element("h3", "", `${status.name} `, element("small", status.state === "live" ? "" : "bad", STATES[status.state])),
    element("p", "faint", [status.scope, status.sha256.slice(0, 12), ...describeSettings(status.settings)].join(" · ")),
    table(["Branch", "Decisions since it went live"], rows, "No decisions yet."),
    element("p", kinds.length > 0 ? "bad" : "faint", `Faults: ${kinds.join(", ") || "none"}`),
    ...lastFault(status),
    ...(status.displaced ? lastFault(status.displaced) : []),
  );
}

/**
 * @param {Filter} filter
 * @param {string} whose
 */
function filterRow({ name, settings, verdicts, held }, whose) {
  const said = Object.entries(verdicts).map(([verdict, n]) => `${count(n)} ${verdict}`).join(", ");
  const holding = sum(Object.values(held));
  return row([
    words(name, element("small", "", [whose, ...describeSettings(settings)].join(" · "))),
    element("td", verdicts.failed || verdicts.skipped ? "words bad" : "words", said || "–"),
    holding,
  ]);
}

/** @param {Overview} overview */
function filterPart({ filters, own_filters, admission_gaps }) {
  const atWork = own_filters.filter(({ verdicts }) => Object.keys(verdicts).length > 0);
  const rows = [...filters.map((filter) => filterRow(filter, filter.scope)), ...atWork.map((filter) => filterRow({ ...filter, settings: {} }, "added by the gateway"))];
  return element(
    "div",
    "",
    element("h3", "", "Filters"),
    table(["Filter", "Requests since it went live", "Holding now"], rows, "None."),
    ...[...filters, ...own_filters].flatMap(lastFault),
    ...admission_gaps.map((gap) => element("p", "faint", gap)),
  );
}

/** @param {Overview} overview */
export function showPolicies(overview) {
  const last = overview.changes.slice(-SHOWN_CHANGES).reverse().map((change) => element("p", "faint", describeChange(change)));
  const changes = element("div", "", element("h3", "", "Last changes ", element("small", "", `revision ${overview.revision}`)), ...last);
  fill("policies", element("div", "", ...overview.policies.map(policyPart)), filterPart(overview), changes);
}
