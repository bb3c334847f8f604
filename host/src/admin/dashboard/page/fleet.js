// The workers: sick ones first, and then the busiest.

import { bar, byId, count, element, fill, percent, row, table } from "./dom.js";

/** @import {Worker} from "./api.js" */

/** The map shows every worker, and the table this many. */
const MAX_ROWS = 100;
const COLUMNS = ["State", "Worker", "In flight", "Engine: running + waiting", "Errors", "KV memory", "To prefill", "Resident sessions", "Requests", "Hits"];

/** @param {Worker} worker */
const load = ({ in_flight, external }) => in_flight + (external ?? 0);

/**
 * A cell that a narrow screen leaves out.
 * @param {HTMLElement | string} content
 */
function extra(content) {
  const cell = content instanceof HTMLElement ? content : element("td", "number", content);
  cell.classList.add("extra");
  return cell;
}

/**
 * @param {Worker} it
 * @param {{load: number, prefill: number}} most
 */
function workerRow(it, most) {
  const facts = [it.model, `${it.worker_type} pool`, it.rank !== null && `rank ${it.rank}`].filter(Boolean).join(" · ");
  const engine = it.running === null ? "–" : `${count(it.running)} + ${count(it.waiting)}`;
  const others = it.external ? [element("small", "warning", `${count(it.external)} from others`)] : [];
  const share = it.kv_capacity_tokens > 0 ? `, ${percent(it.resident_tokens / it.kv_capacity_tokens)} of cache` : "";
  const hits = Object.assign(extra(percent(it.hit_rate)), { title: `The cache is known from: ${it.cache_source.replace("_", " ")}` });
  return row([
    element("td", it.state === "up" ? "good" : "bad", it.state),
    element("td", "name", it.url, element("small", "", facts)),
    bar(it.in_flight, most.load),
    element("td", "number", engine, ...others),
    extra(percent(it.error_rate)),
    extra(percent(it.kv_usage)),
    extra(bar(it.prefill_tokens, most.prefill)),
    extra(`${count(it.resident_sessions)}${share}`),
    extra(count(it.requests)),
    hits,
  ]);
}

/** @param {Worker[]} all */
export function showFleet(all) {
  const [text, state] = [byId("filter").value.toLowerCase(), byId("state").value];
  const isWanted = (/** @type {Worker} */ it) =>
    `${it.url} ${it.model} ${it.worker_type}`.toLowerCase().includes(text) && (state === "sick" ? it.state !== "up" : !state || it.state === state);
  const workers = all.filter(isWanted);
  const most = {
    load: workers.reduce((most, it) => Math.max(most, load(it)), 1),
    prefill: workers.reduce((most, it) => Math.max(most, it.prefill_tokens), 1),
  };
  const cells = element("div", "");
  for (const it of all.length > 16 ? workers : []) {
    const cell = Object.assign(element("i", it.state === "up" ? "" : "bad"), { title: `${it.url}: ${it.state}, ${load(it)} requests` });
    cell.style.setProperty("--share", percent(load(it) / most.load));
    cells.append(cell);
  }
  fill("map", cells);

  // In a table that shows them all, rows keep their places as loads change.
  const isCut = workers.length > MAX_ROWS;
  workers.sort((a, b) => +(a.state === "up") - +(b.state === "up") || (isCut ? load(b) - load(a) : 0));
  const rows = workers.slice(0, MAX_ROWS).map((it) => workerRow(it, most));
  const note = isCut ? `${MAX_ROWS} of ${count(workers.length)}: the sick ones, then the busiest.` : "";
  fill("workers", table(COLUMNS, rows, all.length > 0 ? "No worker matches." : "There are no workers."), element("p", "faint", note));
}
