// Joins policy.c to the component's exports.

#include "pointsman.h"

typedef bindings_string_t String;

// The bindings free the strings of a decision, so they are copies.
Decision route(size_t index, const char *branch) {
    Decision decision = {.tag = EXPORTS_POINTSMAN_ROUTING_POLICY_DECISION_ROUTE, .val.route.index = index};
    bindings_string_dup(&decision.val.route.branch, branch);
    return decision;
}

Decision hold(double order) {
    return (Decision){.tag = EXPORTS_POINTSMAN_ROUTING_POLICY_DECISION_HOLD, .val.hold = order};
}

Decision reject(uint16_t status, const char *message, double retry_after_ms) {
    Decision decision = {.tag = EXPORTS_POINTSMAN_ROUTING_POLICY_DECISION_REJECT, .val.reject.status = status};
    decision.val.reject.retry_after_ms = (bindings_option_f64_t){retry_after_ms > 0, retry_after_ms};
    bindings_string_dup(&decision.val.reject.message, message);
    return decision;
}

Decision skip(void) { return (Decision){.tag = EXPORTS_POINTSMAN_ROUTING_POLICY_DECISION_SKIP}; }

__attribute__((weak)) void policy_configured(void) {}

bool exports_pointsman_routing_policy_configure(String *settings, String *error) {
    if (!configure(settings, error, policy_set)) return false;
    policy_configured();
    end_call();
    return true;
}

bool exports_pointsman_routing_policy_select(Request request, Workers workers, Decision *decision, String *error) {
    (void)error;
    *decision = policy_select(request, workers);
    end_call();
    return true;
}

__attribute__((weak)) void policy_finished(Outcome outcome) { (void)outcome; }

void exports_pointsman_routing_observer_finished(Outcome outcome) {
    policy_finished(outcome);
    end_call();
}
