// Joins filter.c to the component's exports.

#include <stdlib.h>
#include <string.h>

#include "pointsman.h"

typedef bindings_string_t String;

// The bindings free the lists and strings of a verdict, so they are copies.
Verdict keep(Workers workers, const bool *stays) {
    size_t count = workers_count(workers);
    bool *copy = memcpy(malloc(count), stays, count);
    return (Verdict){.tag = EXPORTS_POINTSMAN_ROUTING_FILTER_VERDICT_KEEP, .val.keep = {copy, count}};
}

Verdict hold(double order) {
    return (Verdict){.tag = EXPORTS_POINTSMAN_ROUTING_FILTER_VERDICT_HOLD, .val.hold = order};
}

Verdict reject(uint16_t status, const char *message, double retry_after_ms) {
    Verdict verdict = {.tag = EXPORTS_POINTSMAN_ROUTING_FILTER_VERDICT_REJECT, .val.reject.status = status};
    verdict.val.reject.retry_after_ms = (bindings_option_f64_t){retry_after_ms > 0, retry_after_ms};
    bindings_string_dup(&verdict.val.reject.message, message);
    return verdict;
}

Verdict keep_all(void) { return (Verdict){.tag = EXPORTS_POINTSMAN_ROUTING_FILTER_VERDICT_KEEP_ALL}; }

__attribute__((weak)) void filter_configured(void) {}

bool exports_pointsman_routing_filter_configure(String *settings, String *error) {
    if (!configure(settings, error, filter_set)) return false;
    filter_configured();
    end_call();
    return true;
}

bool exports_pointsman_routing_filter_apply(Request request, Workers workers, Verdict *verdict, String *error) {
    (void)error;
    *verdict = filter_apply(request, workers);
    end_call();
    return true;
}

__attribute__((weak)) void filter_finished(Outcome outcome) { (void)outcome; }

void exports_pointsman_routing_observer_finished(Outcome outcome) {
    filter_finished(outcome);
    end_call();
}
