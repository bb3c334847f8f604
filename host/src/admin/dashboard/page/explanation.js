// Says in words why a decision went as it did, and what its terms mean.

import { count, counted, duration, element, row, table } from "./dom.js";

/** @import {Candidate, Decision} from "./api.js" */

/** @type {Record<string, string>} */
const TERMS = {
  in_flight: "requests that the worker had not finished",
  prefill_tokens: "prompt tokens that it had yet to compute",
  active_tokens: "prompt tokens of its requests in flight",
  cached_tokens: "tokens of this prompt that it was expected to have cached",
  queue_ms: "the wait for prompts that were ahead of this one",
  prefill_ms: "the time to compute the uncached part of this prompt",
  others_ms: "the delay that this request would cause to others there",
  engine_ms: "the delay from requests that others sent, and from full KV memory",
  unheard_ms: "the delay from what other replicas may be sending there",
  penalty_ms: "what the filters added to steer requests away",
  cost: "the policy's total; the lowest wins",
  load: "requests in flight, divided by the worker's weight",
  load_limit: "the most requests in flight before the worker is passed over",
  match_ratio: "the share of this prompt that it had cached",
  prefill_blocks: "blocks of 16 tokens to compute, with this prompt",
  credit_blocks: "blocks taken off for what it had cached",
  decode_blocks: "blocks of its requests in flight, with this prompt",
  prefill_work: "queued tokens plus this prompt's uncached ones",
  hash_score: "its rank for this request's key; the highest wins",
  session_load: "its sessions, divided by its weight",
  drawn: "1 for the two workers that were compared",
  next_turn: "when its turn comes; the lowest goes first",
  odds: "its chance to be drawn",
};

/** @type {Record<string, string>} */
const BRANCHES = {
  hold: "The request was held, to be decided later.",
  tenant_cap: "The request was held, since its tenant had as many in flight as it may.",
  held_too_long: "The request would have been held again, past the limit on a hold.",
  other_model: "A filter sent the request to another model.",
  reject: "The request was rejected.",
  skip: "The prefill pool was skipped.",
  refused: "The request was refused, because a filter or a gate gave no decision.",
  filtered_out: "The filters left no worker.",
  fallback: "The policy gave no decision, so the worker with the fewest requests in flight was taken.",
  served_instead: "The proxy in front could not use the chosen worker, and sent the request to this one.",
  ring_hit: "Prompts that begin like this one hash to this worker.",
  load_balance_walk: "This prompt's first choice was overloaded, and this worker is its next.",
  tree_match: "It is the least loaded of the workers with the longest cached prefix.",
  spill: "The worker with the longest cached prefix was overloaded, and this one is the least loaded.",
  min_load_fallback: "No worker had enough of the prompt cached, and this one is the least loaded.",
  session_home: "It served this session last.",
  next_turn: "It was this worker's turn.",
  random: "It was drawn at random.",
  better_of_two: "It is the less loaded of two workers that were drawn at random.",
};

/** @param {Decision} decision */
export function outcome({ outcome, hold, worker, branch, held_ms, policy, stopped_by }) {
  const afterHold = held_ms > 0 ? `, of which ${duration(held_ms)} held` : "";
  if (outcome) return `${outcome.end}${outcome.status && outcome.status !== 200 ? ` (${outcome.status})` : ""} in ${duration(held_ms + outcome.total_ms)}${afterHold}`;
  if (worker) return held_ms > 0 ? `running, after ${duration(held_ms)} held` : "running";
  if (hold) return `held for ${duration(hold.total_ms)}, then ${hold.end}`;
  if (["hold", "tenant_cap", "held_too_long"].includes(branch)) return "still held";
  return branch === "reject" ? `rejected by ${stopped_by ?? policy}` : `${branch.replaceAll("_", " ")}${stopped_by ? ` by ${stopped_by}` : ""}`;
}

/**
 * @param {Decision} decision
 * @param {Candidate[]} ranked The winner first.
 * @param {string[]} terms
 */
function reason({ branch, policy }, [winner, next], terms) {
  if (Object.hasOwn(BRANCHES, branch)) return BRANCHES[branch];
  if (!next) return "It was the only candidate.";
  const total = ["cost", "session_load", "load"].find((name) => terms.includes(name));
  const lead = (/** @type {string} */ name) => (next[name] ?? 0) - (winner[name] ?? 0);
  if (!total || lead(total) < 0) return `${policy} gave the reason "${branch}".`;
  if (lead(total) === 0) return `It tied with ${next.worker} for the lowest ${total}, ${count(winner[total])}.`;
  const [part] = terms.filter((name) => name.endsWith("_ms") && lead(name) > 0).sort((a, b) => lead(b) - lead(a));
  const mostly = part ? ` Most of that lead is in ${part}, which is ${count(lead(part))} lower.` : "";
  return `It had the lowest ${total}: ${count(winner[total])}, against ${count(next[total])} for ${next.worker}.${mostly}`;
}

/** @param {Decision} decision */
export function explanation(decision) {
  const { worker, worker_type, fault, held_ms, prompt_tokens, candidates, outcome: end } = decision;
  const terms = Object.keys(candidates[0]).filter((name) => !["worker", "chosen", "labels"].includes(name));
  const cost = (/** @type {Candidate} */ candidate) => candidate.cost ?? candidate.session_load ?? candidate.load ?? 0;
  const ranked = candidates.toSorted((a, b) => +b.chosen - +a.chosen || cost(a) - cost(b));
  const rows = ranked.map((candidate) => {
    const cells = [candidate.worker, ...terms.map((name) => candidate[name])];
    return Object.assign(row(cells), { className: candidate.chosen ? "chosen" : "" });
  });
  const facts = [
    counted(prompt_tokens, "prompt token"),
    counted(ranked.length, `${worker_type} candidate`),
    held_ms > 0 && `held for ${duration(held_ms)}`,
    end?.first_token_ms && `first token ${duration(end.first_token_ms)} after it was sent`,
    fault && `fault: ${fault}`,
  ];
  const filters = decision.filters.map(({ filter, verdict, reason, line, removed }) => {
    const why = line ? `, waiting for ${line}` : "";
    return element("p", "faint", `Filter ${filter}: ${verdict}${why}${removed.length > 0 ? `; removed ${removed.join(", ")}` : ""}${reason ? ` (${reason})` : ""}`);
  });
  const meaning = (/** @type {string} */ name) => (Object.hasOwn(TERMS, name) ? TERMS[name] : "a term of the policy or a filter itself");
  return [
    element("p", "reason", `${worker ? `${worker} won. ` : ""}${reason(decision, ranked, terms)}`),
    element("p", "faint", [...facts, decision.reason].filter(Boolean).join(" · ")),
    ...filters,
    element("div", "scroll", table(["worker", ...terms], rows, "")),
    element("ul", "faint", ...terms.map((name) => element("li", "", `${name}: ${meaning(name)}`))),
  ];
}
