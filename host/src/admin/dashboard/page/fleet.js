// The workers, sick ones first and then the busiest, and the models.

import { address, bar, byId, count, counted, element, extra, figure, fill, percent, row, table, words } from "./dom.js";

/** @import {Model, Worker} from "./api.js" */

/** The map shows every worker, and the table this many. */
const MAX_ROWS = 100;
/** A smaller fleet needs no map. */
const LEAST_MAPPED = 17;
const COLUMNS = ["State", "Worker", "In flight", "Engine: running + waiting", "Errors, last 10 s", "KV memory", "To prefill", "Resident sessions", "Requests since added", "Hits since added"];

/** @param {Worker} worker */
const load = ({ in_flight, external }) => in_flight + (external ?? 0);

/**
 * Whether the operator has taken the worker out of service. `WorkerState::is_set_aside` must agree.
 * @param {Worker} worker
 */
export const isSetAside = ({ state }) => ["draining", "drained", "removed"].includes(state);

/** @param {Worker} worker */
function style(worker) {
  if (worker.state === "up") return "good";
  if (isSetAside(worker)) return "note";
  return ["busy", "paused", "asleep"].includes(worker.state) ? "warning" : "bad";
}

/**
 * @param {Worker} worker
 * @param {{load: number, prefill: number}} most
 * @param {boolean} namesModel
 */
function workerRow(worker, most, namesModel) {
  const { url, state, cause, model, worker_type, running, waiting, external, kv_capacity_tokens } = worker;
  const facts = [namesModel && model, worker_type !== "regular" && `${worker_type} pool`].filter(Boolean).join(" · ");
  const others = element("small", "warning", external ? `${count(external)} from others` : "");
  const share = kv_capacity_tokens > 0 ? `, ${percent(worker.resident_tokens / kv_capacity_tokens)} of cache` : "";
  return row([
    element("td", style(worker), state),
    Object.assign(words(address(url), element("small", "extra", facts), element("small", state === "up" ? "note" : style(worker), cause ?? "")), { title: url }),
    bar(worker.in_flight, most.load),
    figure(running === null ? "–" : `${count(running)} + ${count(waiting)}`, others),
    extra(figure(percent(worker.error_rate))),
    extra(figure(percent(worker.kv_usage))),
    extra(bar(worker.prefill_tokens, most.prefill)),
    extra(figure(`${count(worker.resident_sessions)}${share}`)),
    extra(worker.requests),
    Object.assign(extra(figure(percent(worker.hit_rate))), { title: `The cache is known from: ${worker.cache_source.replace("_", " ")}` }),
  ]);
}

/** @param {Worker[]} all */
export function showFleet(all) {
  const text = byId("filter").value.toLowerCase();
  const state = byId("state").value;
  const isSick = (/** @type {Worker} */ worker) => worker.state !== "up" && !isSetAside(worker);
  const isWanted = (/** @type {Worker} */ worker) =>
    `${worker.url} ${worker.model} ${worker.worker_type}`.toLowerCase().includes(text) && (state === "sick" ? isSick(worker) : !state || worker.state === state);
  const workers = all.filter(isWanted);
  const most = {
    load: workers.reduce((most, worker) => Math.max(most, load(worker)), 1),
    prefill: workers.reduce((most, worker) => Math.max(most, worker.prefill_tokens), 1),
  };
  const cells = element("div", "");
  for (const worker of all.length >= LEAST_MAPPED ? workers : []) {
    const cell = Object.assign(element("i", style(worker)), { title: `${worker.url}: ${worker.state}, ${counted(load(worker), "request")}` });
    cell.style.setProperty("--share", `${Math.round((100 * load(worker)) / most.load)}%`);
    cells.append(cell);
  }
  fill("map", cells);

  const models = new Set(all.map((worker) => worker.model).filter(Boolean));
  fill("fleet-model", new Text(models.size === 1 ? [...models].join() : ""));
  // In a table that shows them all, rows keep their places as loads change.
  const isCut = workers.length > MAX_ROWS;
  workers.sort((a, b) => +isSick(b) - +isSick(a) || +isSetAside(b) - +isSetAside(a) || (isCut ? load(b) - load(a) : 0));
  const rows = workers.slice(0, MAX_ROWS).map((worker) => workerRow(worker, most, models.size > 1));
  const note = isCut ? `${MAX_ROWS} of ${count(workers.length)}: the sick and the drained ones, then the busiest.` : "";
  fill("workers", table(COLUMNS, rows, all.length > 0 ? "No worker matches." : "There are no workers."), element("p", "faint", note));
}

/** @param {Model[]} models */
export function showModels(models) {
  const wantedFirst = models.toSorted((a, b) => b.waiting - a.waiting).slice(0, MAX_ROWS);
  const rows = wantedFirst.map(({ name, workers, active, waiting, requests }) =>
    row([words(name), element("td", workers === 0 ? "number warning" : "number", count(workers)), active, waiting, extra(requests)]),
  );
  fill("models", table(["Model", "Workers", "In progress", "Of them waiting", "Requests since the start"], rows, ""));
  byId("models-card").hidden = models.length < 2 && models.every(({ workers }) => workers > 0);
}
