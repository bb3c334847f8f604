// Keeps a request among the workers that have the label it wants, until they are much busier than the rest.
//
// A decode worker is wanted in its prefill worker's zone, so that the KV cache has less far to go.

#include <math.h>
#include <string.h>

#include "pointsman.h"

// The label that workers are matched on.
static const char *label = "zone";
// The header in which a client says which value it wants.
static const char *header = "x-zone";
// The value for requests without that header: usually this gateway's own zone.
static const char *home;
// How many more requests in flight a matching worker may have than the least loaded of all.
static double margin = 8;

const char *policy_set(const char *key, const char *value) {
    if (strcmp(key, "margin") == 0) return read_number(value, 0, 1e9, &margin) ? NULL : "must be from 0 to 1e9";
    if (strcmp(key, "label") == 0) {
        label = strdup(value);
    } else if (strcmp(key, "header") == 0) {
        header = strdup(value);
    } else if (strcmp(key, "home") == 0) {
        home = strdup(value);
    } else {
        return "unknown; the settings are label, header, home and margin";
    }
    return NULL;
}

Decision policy_select(Request request, Workers workers) {
    size_t count = workers_count(workers);
    double *load = workers_in_flight(workers);
    double *weights = workers_weights(workers);
    for (size_t i = 0; i < count; i++) load[i] /= weights[i];
    workers_annotate(workers, "load", load);
    size_t anywhere = least(load, count);

    const char *wanted = workers_prefill_worker_label(workers, label);
    if (!wanted) wanted = request_header(request, header);
    if (!wanted) wanted = home;
    if (!wanted) return route(anywhere, "no_preference");

    const char **labels = workers_label(workers, label);
    double *matches = scratch(count, sizeof *matches);
    double *matching_load = scratch(count, sizeof *matching_load);
    for (size_t i = 0; i < count; i++) {
        matches[i] = labels[i] && strcmp(labels[i], wanted) == 0;
        matching_load[i] = matches[i] ? load[i] : INFINITY;
    }
    workers_annotate(workers, "matches", matches);

    size_t near = least(matching_load, count);
    if (!matches[near]) return route(anywhere, "no_match");
    return load[near] <= load[anywhere] + margin ? route(near, "match") : route(anywhere, "spill");
}
