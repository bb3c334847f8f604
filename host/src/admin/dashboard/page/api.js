// The admin routes that the page asks, with the key if the gateway wants one. openapi.json describes their answers.

/**
 * @typedef {object} Worker
 * @property {string} url
 * @property {string} worker_type
 * @property {string | null} model
 * @property {number | null} rank
 * @property {string} state
 * @property {string | null} cause
 * @property {number} error_rate
 * @property {number} in_flight
 * @property {number | null} running
 * @property {number | null} waiting
 * @property {number | null} external
 * @property {number | null} kv_usage
 * @property {number} prefill_tokens
 * @property {number} resident_sessions
 * @property {number} resident_tokens
 * @property {number} kv_capacity_tokens
 * @property {number} requests
 * @property {number | null} hit_rate
 * @property {string} cache_source
 *
 * @typedef {{name: string, scope: string, state: string, sha256: string, last_fault: string | null}} Live
 * @typedef {Live & {settings: object, displaced: Live | null}} Status
 * @typedef {{status: Status, branches: Record<string, number>, faults: Record<string, number>}} Policy
 * @typedef {Live & {settings: object, verdicts: Record<string, number>, held: Record<string, number>}} Filter
 * @typedef {{name: string, workers: number, active: number, waiting: number, requests: number}} Model
 * @typedef {{unix_ms: number, scope: string, kind: string, name: string, cause: string}} Change
 * @typedef {{name: string, limit: number, used: number}} Budget
 * @typedef {{name: string, in_flight: number, max_in_flight: number | null, waiting: number, longest_wait_ms: number | null,
 *   budgets: Budget[], requests: number, refused: number, first_token_ms: number | null}} Tenant
 * @typedef {{request_id: string, tenant: string | null, model: string | null, priority: number, waits_for: string,
 *   waited_ms: number}} Waiter
 * @typedef {{number: number, unix_ms: number, request_id: string, tenant: string | null, worker: string | null, cause: string,
 *   total_ms: number}} Unserved
 * @typedef {Record<string, number> & {policies: string[]}} Sample Counts that only grow.
 * @typedef {{worker: string, chosen: boolean, labels?: object} & Record<string, number | null>} Candidate
 *
 * @typedef {object} Decision
 * @property {number} number
 * @property {number} unix_ms
 * @property {string} request_id
 * @property {string} worker_type
 * @property {string} policy
 * @property {string} branch
 * @property {string | null} worker
 * @property {string | null} fault
 * @property {number} prompt_tokens
 * @property {number | null} cached_tokens
 * @property {number} held_ms
 * @property {{end: string, status: number | null, first_token_ms: number | null, total_ms: number} | null} outcome
 * @property {{filter: string, verdict: string, reason: string | null, line: string | null, removed: string[]}[]} filters
 * @property {{end: string, total_ms: number} | null} hold
 * @property {string | null} stopped_by
 * @property {string | null} reason
 * @property {Candidate[]} candidates
 *
 * @typedef {object} Overview
 * @property {string} version
 * @property {number} revision
 * @property {{level: string, text: string, request_id: string | null}[]} findings
 * @property {number} requests_per_second
 * @property {number | null} error_rate
 * @property {number} continued_streams
 * @property {number} active_requests
 * @property {number} queued_requests
 * @property {number} held_requests
 * @property {{first: Waiter, count: number, behind: string[]}[]} waiting
 * @property {string[]} admission_gaps
 * @property {Model[]} models
 * @property {Worker[]} workers
 * @property {Policy[]} policies
 * @property {Filter[]} filters
 * @property {Filter[]} own_filters
 * @property {Unserved[]} unserved
 * @property {Change[]} changes
 * @property {Tenant[]} tenants
 * @property {Decision[]} decisions
 * @property {import("./rollouts.js").Shadow[]} shadows
 * @property {import("./rollouts.js").Trial | null} trial
 * @property {Sample[]} timeline
 */

const PATIENCE_MS = 5000;

export class NeedsKey extends Error {}

/** @param {string} key */
export function setKey(key) {
  // A header holds bytes, so a key beyond ASCII goes as its UTF-8.
  sessionStorage.setItem("key", String.fromCharCode(...new TextEncoder().encode(key)));
}

/** @param {string} path */
export async function get(path) {
  const key = sessionStorage.getItem("key") ?? "";
  if ([...key].some((character) => character < " " || character === "\x7f")) throw new NeedsKey("A key cannot have a control character.");
  const headers = new Headers(key ? { authorization: `Bearer ${key}` } : {});
  const response = await fetch(path, { headers, signal: AbortSignal.timeout(PATIENCE_MS) });
  if (response.status === 401) throw new NeedsKey(key ? "That is not the admin key." : "");
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
}

/** @param {unknown} error */
export const errorText = (error) => (error instanceof Error && error.name === "Error" ? error.message : "The gateway does not answer.");
