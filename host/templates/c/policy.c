// Routes to the worker with the least work for its weight.

#include <string.h>

#include "pointsman.h"

// The price of a request in flight, in tokens.
static double request_price = 500;
// The URL of a worker to drain.
static const char *avoid;

const char *policy_set(const char *key, const char *value) {
    if (strcmp(key, "request_tokens") == 0) {
        return read_number(value, 0, 1e9, &request_price) ? NULL : "must be a number from 0 to 1e9";
    }
    if (strcmp(key, "avoid") == 0) {
        avoid = strdup(value);
        return NULL;
    }
    return "unknown; the settings are request_tokens and avoid";
}

Decision policy_select(Request request, Workers workers) {
    size_t count = workers_count(workers);
    double prompt = request_prompt_tokens(request);
    double *queued = workers_prefill_tokens(workers);
    double *cached = workers_cached_tokens(workers);
    double *in_flight = workers_in_flight(workers);
    double *weights = workers_weights(workers);
    const char **urls = avoid ? workers_label(workers, "url") : NULL;

    double *cost = scratch(count, sizeof *cost);
    for (size_t i = 0; i < count; i++) {
        cost[i] = (queued[i] + prompt - cached[i] + request_price * in_flight[i]) / weights[i];
        if (urls && urls[i] && strcmp(urls[i], avoid) == 0) cost[i] += 1e15;
    }
    workers_annotate(workers, "cost", cost);
    return route(least(cost, count), "least_work");
}
