// What a policy or a filter can ask, under short names. wit/policy.wit says what each value means.
//
// A list has an entry for each worker unless it comes with a length, and an absent string is NULL.
// Lists and strings are freed when the call ends.

#pragma once

#include "bindings/bindings.h"

typedef host_borrow_request_t Request;
typedef host_borrow_workers_t Workers;
typedef host_borrow_outcome_t Outcome;

// The position of the least value. Ties are drawn at random, so that an idle fleet is used evenly.
size_t least(const double *values, size_t count);
// Reads a setting into `number`, and returns whether it is a number from `low` to `high`.
bool read_number(const char *value, double low, double high, double *number);
// Zeroed memory that is freed when the call ends.
void *scratch(size_t count, size_t size);

const char *request_id(Request request);
const char *request_path(Request request);
const char *request_model(Request request);
const char *request_adapter(Request request);
const char *request_session(Request request);
const char *request_header(Request request, const char *name);
const char *request_field(Request request, const char *pointer);
const char *request_long_field(Request request, const char *pointer, uint32_t limit);
// A prompt can hold NUL, so these two give a length.
const char *request_text(Request request, uint32_t limit, size_t *bytes);
const uint32_t *request_tokens(Request request, uint32_t limit, size_t *count);
#define request_ticket host_method_request_ticket
#define request_prompt_tokens host_method_request_prompt_tokens
#define request_held_ms host_method_request_held_ms
#define request_can_hold host_method_request_can_hold
#define request_others_held host_method_request_others_held
#define request_hold_left_ms host_method_request_hold_left_ms
#define request_max_output_tokens host_method_request_max_output_tokens
const char *request_tenant(Request request);
#define request_priority host_method_request_priority
#define request_tenant_weight host_method_request_tenant_weight
#define request_tenant_max_in_flight host_method_request_tenant_max_in_flight
#define request_tenant_in_flight host_method_request_tenant_in_flight
#define request_tenant_active_tokens host_method_request_tenant_active_tokens
#define request_tenant_held host_method_request_tenant_held
#define request_cap_tenant host_method_request_cap_tenant
const char *request_inferred_session(Request request);
#define request_session_turns host_method_request_session_turns
#define request_session_in_flight host_method_request_session_in_flight
#define request_session_pause_ms host_method_request_session_pause_ms
#define request_session_resident_ms host_method_request_session_resident_ms
#define request_session_tokens host_method_request_session_tokens
#define request_return_share host_method_request_return_share
#define request_skip_outcome host_method_request_skip_outcome
void request_wait_in_line(Request request, const char *name, double at_most_ms);
void request_explain(Request request, const char *reason);
double request_media(Request request, const char *kind);
bool request_tenant_limit(Request request, const char *name, double *limit);
bool request_may_use_model(Request request, const char *name);

void request_set_field(Request request, const char *pointer, const char *json);
void request_remove_field(Request request, const char *pointer);
#define request_cap_output host_method_request_cap_output
void request_set_header(Request request, const char *name, const char *value);
void request_remove_header(Request request, const char *name);
void request_set_reply_header(Request request, const char *name, const char *value);
void request_send_to_model(Request request, const char *name);

double request_counter(Request request, const char *name, const char *key, double window_ms);
double request_counter_wait_ms(Request request, const char *name, const char *key, double window_ms, double at_most);
double request_counter_unheard(Request request, const char *name, const char *key, double window_ms);
void request_count(Request request, const char *name, const char *key, double window_ms, double amount);
void request_count_usage(Request request, const char *name, const char *key, double window_ms, double prompt,
                         double cached, double output);

// Call this from `policy_configured` or `filter_configured`.
// A filter can declare its kind: "requirement", which is the default, "room" or "cache".
// Any rule can also declare "stateless". The gateway may then run several instances, and tells them no outcomes.
void declare(const char *kind);
const char *rule_id(void);
// NULL if `request_set_field` would take that pointer, or else why it would not.
const char *check_pointer(const char *pointer);
// NULL if `request_header` can read that header, or else why it cannot.
const char *check_header(const char *name);
// libc has taken the names `log` and `random`. For the clock and random numbers, call `host_now_ms` and `host_random`.
// The levels are HOST_LEVEL_DEBUG, HOST_LEVEL_INFO, HOST_LEVEL_WARN and HOST_LEVEL_ERROR.
void log_message(host_level_t level, const char *message);

// `labels` has names and values in turn, and then NULL. It may be NULL itself.
void add_metric(const char *name, const char *const *labels, double amount);
void set_metric(const char *name, const char *const *labels, double value);

const char *workers_worker_type(Workers workers);
const uint64_t *workers_ids(Workers workers);
const char **workers_label(Workers workers, const char *name);
bool *workers_label_equals(Workers workers, const char *name, const char *value);
bool *workers_label_is(Workers workers, const char *name, const char *value);
double *workers_weights(Workers workers);
double *workers_in_flight(Workers workers);
double *workers_prefill_tokens(Workers workers);
double *workers_active_tokens(Workers workers);
double *workers_prefill_rate(Workers workers);
double *workers_prefill_wait_ms(Workers workers);
double *workers_context_length(Workers workers);
double *workers_cached_tokens(Workers workers);
double *workers_sessions(Workers workers);
double *workers_kv_capacity(Workers workers);
double *workers_resident_sessions(Workers workers);
double *workers_resident_tokens(Workers workers);
double *workers_yielding_tokens(Workers workers);
double *workers_leaving_tokens(Workers workers);
double *workers_own_tokens(Workers workers);
double *workers_gauge(Workers workers, const char *name, double unknown);
double workers_highest_gauge(Workers workers, const char *name);
const bool *workers_adapter_loaded(Workers workers);
const char *workers_prefill_worker_label(Workers workers, const char *name);
void workers_annotate(Workers workers, const char *name, const double *values);
void workers_penalize(Workers workers, const double *ms);
// NULL if no filter has given any.
double *workers_penalty_ms(Workers workers);
// These three have an entry for each waiting request, not for each worker, so they give a length.
double *workers_waiting_tokens(Workers workers, size_t *count);
double *workers_waiting_ms(Workers workers, size_t *count);
const uint32_t *workers_waiting_workers(Workers workers, size_t *count);
#define workers_count host_method_workers_count
#define workers_session_home host_method_workers_session_home
#define workers_inferred_home host_method_workers_inferred_home
#define workers_residency_ms host_method_workers_residency_ms
#define workers_eviction_share host_method_workers_eviction_share
#define workers_prefill_worker_id host_method_workers_prefill_worker_id

const char *outcome_end(Outcome outcome);
bool outcome_usage(Outcome outcome, const char *name, double *tokens);
#define outcome_ticket host_method_outcome_ticket
#define outcome_worker_id host_method_outcome_worker_id
#define outcome_status host_method_outcome_status
#define outcome_first_token_ms host_method_outcome_first_token_ms
#define outcome_total_ms host_method_outcome_total_ms

// For exports.c.
void end_call(void);
bool configure(bindings_string_t *settings, bindings_string_t *error, const char *(*set)(const char *, const char *));

#include "exports.h"
