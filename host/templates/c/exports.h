// What a policy defines and answers. pointsman.h includes it.

#pragma once

typedef exports_pointsman_routing_policy_decision_t Decision;

// A policy defines these.

// Takes one setting: a string without its quotes, or any other value as JSON. Returns NULL, or why it is refused.
const char *policy_set(const char *key, const char *value);
// Optional. Runs once the settings are taken, even if there are none. Call `declare` here.
void policy_configured(void);
// Places one request. There is always at least one worker.
Decision policy_select(Request request, Workers workers);
// Optional. Hears once of each ticket that was routed or held.
void policy_finished(Outcome outcome);

// Sends the request to the worker at `index`. The `branch` says why, and is counted in the metrics.
Decision route(size_t index, const char *branch);
// Asks again when loads change. Held requests go by priority, then lowest `order`, then tenants' shares.
Decision hold(double order);
// Answers the client with a status from 400 to 599, and with Retry-After if `retry_after_ms` is above 0.
Decision reject(uint16_t status, const char *message, double retry_after_ms);
// For the "prefill" pool only: lets the decode worker do the prefill itself.
Decision skip(void);
