// What a filter defines and answers. pointsman.h includes it.

#pragma once

typedef exports_pointsman_routing_filter_verdict_t Verdict;

// A filter defines these.

// Takes one setting: a string without its quotes, or any other value as JSON. Returns NULL, or why it is refused.
const char *filter_set(const char *key, const char *value);
// Optional. Runs once the settings are taken, even if there are none. Call `declare` here.
void filter_configured(void);
// Judges one placement. There is always at least one worker.
Verdict filter_apply(Request request, Workers workers);
// Optional. Hears once of each ticket that was let through or held.
void filter_finished(Outcome outcome);

// Lets the request go on, with all the workers.
Verdict keep_all(void);
// Takes a value for each worker. If a requirement keeps none, the client gets a 503 that names it.
Verdict keep(Workers workers, const bool *stays);
// Asks again when loads change. Held requests go by priority, then lowest `order`, then tenants' shares.
Verdict hold(double order);
// Answers the client with a status from 400 to 599, and with Retry-After if `retry_after_ms` is above 0.
Verdict reject(uint16_t status, const char *message, double retry_after_ms);
