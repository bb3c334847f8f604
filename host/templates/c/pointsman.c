// Wraps the generated bindings, and frees what the gateway hands over.

#include "pointsman.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef bindings_string_t String;

// The bindings ask for an object file that embeds the WIT. The gateway supplies the WIT, so none is needed.
void __component_type_object_force_link_bindings(void) {}

// The scratch memory of the current call, as a linked list.
static struct Block {
    struct Block *next;
    max_align_t data[];
} *blocks;

void *scratch(size_t count, size_t size) {
    uint64_t bytes = sizeof(struct Block) + (uint64_t)count * size;
    struct Block *block = bytes <= SIZE_MAX ? calloc(1, bytes) : NULL;
    if (!block) abort();
    block->next = blocks;
    blocks = block;
    return block->data;
}

void end_call(void) {
    while (blocks) {
        struct Block *next = blocks->next;
        free(blocks);
        blocks = next;
    }
}

// Moves a list from the gateway into scratch memory, with a zero after it.
static void *adopt(void *items, size_t count, size_t size) {
    void *copy = memcpy(scratch(count + 1, size), items, count * size);
    if (count > 0) free(items);
    return copy;
}

#define ADOPT(list) adopt((list).ptr, (list).len, sizeof *(list).ptr)
// Shows a C string to the bindings, without a copy.
#define LEND(text) (&(String){(uint8_t *)(text), strlen(text)})

// Each of these is the body of a function that returns what `call` puts in `got`.
#define RETURN_LIST(type, call) \
    type got;                   \
    call;                       \
    return ADOPT(got)
#define RETURN_LIST_AND_LENGTH(type, call, length) \
    type got;                                      \
    call;                                          \
    *(length) = got.len;                           \
    return ADOPT(got)
#define RETURN_OPTIONAL(call) \
    String got;               \
    return call ? ADOPT(got) : NULL

// Defines a function that returns a number for each worker.
#define COLUMN(name) \
    double *workers_##name(Workers w) { RETURN_LIST(bindings_list_f64_t, host_method_workers_##name(w, &got)); }

const char *request_id(Request r) { RETURN_LIST(String, host_method_request_id(r, &got)); }
const char *request_path(Request r) { RETURN_LIST(String, host_method_request_path(r, &got)); }
const char *request_model(Request r) { RETURN_OPTIONAL(host_method_request_model(r, &got)); }
const char *request_adapter(Request r) { RETURN_OPTIONAL(host_method_request_adapter(r, &got)); }
const char *request_tenant(Request r) { RETURN_OPTIONAL(host_method_request_tenant(r, &got)); }
const char *request_inferred_session(Request r) { RETURN_OPTIONAL(host_method_request_inferred_session(r, &got)); }
const char *request_session(Request r) { RETURN_OPTIONAL(host_method_request_session(r, &got)); }

const char *request_header(Request r, const char *name) {
    RETURN_OPTIONAL(host_method_request_header(r, LEND(name), &got));
}

const char *request_field(Request r, const char *pointer) {
    RETURN_OPTIONAL(host_method_request_field(r, LEND(pointer), &got));
}

const char *request_long_field(Request r, const char *pointer, uint32_t limit) {
    RETURN_OPTIONAL(host_method_request_long_field(r, LEND(pointer), limit, &got));
}

const char *request_text(Request r, uint32_t limit, size_t *bytes) {
    RETURN_LIST_AND_LENGTH(String, host_method_request_text(r, limit, &got), bytes);
}

const uint32_t *request_tokens(Request r, uint32_t limit, size_t *count) {
    RETURN_LIST_AND_LENGTH(bindings_list_u32_t, host_method_request_tokens(r, limit, &got), count);
}

COLUMN(weights)
COLUMN(in_flight)
COLUMN(prefill_tokens)
COLUMN(active_tokens)
COLUMN(prefill_rate)
COLUMN(prefill_wait_ms)
COLUMN(context_length)
COLUMN(cached_tokens)
COLUMN(sessions)
COLUMN(kv_capacity)
COLUMN(resident_sessions)
COLUMN(resident_tokens)
COLUMN(yielding_tokens)
COLUMN(leaving_tokens)
COLUMN(own_tokens)

double *workers_waiting_tokens(Workers w, size_t *count) {
    RETURN_LIST_AND_LENGTH(bindings_list_f64_t, host_method_workers_waiting_tokens(w, &got), count);
}

double *workers_waiting_ms(Workers w, size_t *count) {
    RETURN_LIST_AND_LENGTH(bindings_list_f64_t, host_method_workers_waiting_ms(w, &got), count);
}

const uint32_t *workers_waiting_workers(Workers w, size_t *count) {
    RETURN_LIST_AND_LENGTH(bindings_list_u32_t, host_method_workers_waiting_workers(w, &got), count);
}

const char *workers_worker_type(Workers w) { RETURN_LIST(String, host_method_workers_worker_type(w, &got)); }
const uint64_t *workers_ids(Workers w) { RETURN_LIST(bindings_list_u64_t, host_method_workers_ids(w, &got)); }

double *workers_gauge(Workers w, const char *name, double unknown) {
    RETURN_LIST(bindings_list_f64_t, host_method_workers_gauge(w, LEND(name), unknown, &got));
}

double workers_highest_gauge(Workers w, const char *name) { return host_method_workers_highest_gauge(w, LEND(name)); }

const bool *workers_adapter_loaded(Workers w) {
    RETURN_LIST(bindings_list_bool_t, host_method_workers_adapter_loaded(w, &got));
}

const char *workers_prefill_worker_label(Workers w, const char *name) {
    RETURN_OPTIONAL(host_method_workers_prefill_worker_label(w, LEND(name), &got));
}

const char **workers_label(Workers w, const char *name) {
    bindings_list_option_string_t got;
    host_method_workers_label(w, LEND(name), &got);
    const char **labels = scratch(got.len, sizeof *labels);
    for (size_t i = 0; i < got.len; i++) {
        if (got.ptr[i].is_some) labels[i] = ADOPT(got.ptr[i].val);
    }
    free(got.ptr);
    return labels;
}

void workers_annotate(Workers w, const char *name, const double *values) {
    host_method_workers_annotate(w, LEND(name), &(bindings_list_f64_t){(double *)values, workers_count(w)});
}

void workers_penalize(Workers w, const double *ms) {
    host_method_workers_penalize(w, &(bindings_list_f64_t){(double *)ms, workers_count(w)});
}

double *workers_penalty_ms(Workers w) {
    bindings_list_f64_t got;
    return host_method_workers_penalty_ms(w, &got) ? ADOPT(got) : NULL;
}

bool *workers_label_is(Workers w, const char *name, const char *value) {
    RETURN_LIST(bindings_list_bool_t, host_method_workers_label_is(w, LEND(name), LEND(value), &got));
}

bool *workers_label_equals(Workers w, const char *name, const char *value) {
    RETURN_LIST(bindings_list_bool_t, host_method_workers_label_equals(w, LEND(name), LEND(value), &got));
}

void request_wait_in_line(Request r, const char *name, double at_most_ms) {
    host_method_request_wait_in_line(r, LEND(name), at_most_ms);
}

void request_explain(Request r, const char *reason) { host_method_request_explain(r, LEND(reason)); }
double request_media(Request r, const char *kind) { return host_method_request_media(r, LEND(kind)); }
bool request_may_use_model(Request r, const char *name) { return host_method_request_may_use_model(r, LEND(name)); }
void request_remove_field(Request r, const char *pointer) { host_method_request_remove_field(r, LEND(pointer)); }
void request_remove_header(Request r, const char *name) { host_method_request_remove_header(r, LEND(name)); }
void request_send_to_model(Request r, const char *name) { host_method_request_send_to_model(r, LEND(name)); }

bool request_tenant_limit(Request r, const char *name, double *limit) {
    return host_method_request_tenant_limit(r, LEND(name), limit);
}

void request_set_field(Request r, const char *pointer, const char *json) {
    host_method_request_set_field(r, LEND(pointer), LEND(json));
}

void request_set_header(Request r, const char *name, const char *value) {
    host_method_request_set_header(r, LEND(name), LEND(value));
}

void request_set_reply_header(Request r, const char *name, const char *value) {
    host_method_request_set_reply_header(r, LEND(name), LEND(value));
}

double request_counter(Request r, const char *name, const char *key, double window_ms) {
    return host_method_request_counter(r, LEND(name), LEND(key), window_ms);
}

double request_counter_wait_ms(Request r, const char *name, const char *key, double window_ms, double at_most) {
    return host_method_request_counter_wait_ms(r, LEND(name), LEND(key), window_ms, at_most);
}

double request_counter_unheard(Request r, const char *name, const char *key, double window_ms) {
    return host_method_request_counter_unheard(r, LEND(name), LEND(key), window_ms);
}

void request_count(Request r, const char *name, const char *key, double window_ms, double amount) {
    host_method_request_count(r, LEND(name), LEND(key), window_ms, amount);
}

void request_count_usage(Request r, const char *name, const char *key, double window_ms, double prompt, double cached,
                         double output) {
    host_method_request_count_usage(r, LEND(name), LEND(key), window_ms, prompt, cached, output);
}

void declare(const char *kind) { host_declare(LEND(kind)); }
const char *rule_id(void) { RETURN_LIST(String, host_rule_id(&got)); }
const char *check_header(const char *name) { RETURN_OPTIONAL(host_check_header(LEND(name), &got)); }
const char *check_pointer(const char *pointer) { RETURN_OPTIONAL(host_check_pointer(LEND(pointer), &got)); }
void log_message(host_level_t level, const char *message) { host_log(level, LEND(message)); }

static bindings_list_tuple2_string_string_t pairs(const char *const *labels) {
    bindings_list_tuple2_string_string_t all = {0};
    while (labels && labels[2 * all.len] && labels[2 * all.len + 1]) all.len++;
    all.ptr = scratch(all.len, sizeof *all.ptr);
    for (size_t i = 0; i < all.len; i++) {
        all.ptr[i].f0 = *LEND(labels[2 * i]);
        all.ptr[i].f1 = *LEND(labels[2 * i + 1]);
    }
    return all;
}

void add_metric(const char *name, const char *const *labels, double amount) {
    bindings_list_tuple2_string_string_t all = pairs(labels);
    host_add_metric(LEND(name), &all, amount);
}

void set_metric(const char *name, const char *const *labels, double value) {
    bindings_list_tuple2_string_string_t all = pairs(labels);
    host_set_metric(LEND(name), &all, value);
}

const char *outcome_end(Outcome o) { RETURN_LIST(String, host_method_outcome_end(o, &got)); }

bool outcome_usage(Outcome o, const char *name, double *tokens) {
    return host_method_outcome_usage(o, LEND(name), tokens);
}

size_t least(const double *values, size_t count) {
    size_t first = 0;
    size_t ties = 1;
    for (size_t i = 1; i < count; i++) {
        if (values[i] < values[first]) {
            first = i;
            ties = 1;
        } else if (values[i] == values[first]) {
            ties++;
        }
    }

    size_t winner = first;
    size_t to_skip = host_random() * ties;
    while (to_skip > 0) {
        winner++;
        if (values[winner] == values[first]) to_skip--;
    }
    return winner;
}

bool read_number(const char *value, double low, double high, double *number) {
    char *end;
    *number = strtod(value, &end);
    return end != value && !*end && low <= *number && *number <= high;
}

// Copies the JSON string at `at` to `out`, without its quotes and escapes. Returns where the string ends.
// The gateway escapes only ASCII, so the last two digits of a \u escape are enough.
static const char *copy_string(const char *at, char *out) {
    static const char letters[] = "bfnrt";
    static const char controls[] = "\b\f\n\r\t";

    for (at++; *at && *at != '"'; at++) {
        if (*at != '\\') {
            *out++ = *at;
            continue;
        }
        at++;
        if (*at == 'u') {
            *out++ = strtol((char[]){at[3], at[4], 0}, NULL, 16);
            at += 4;
        } else {
            const char *letter = strchr(letters, *at);
            *out++ = letter ? controls[letter - letters] : *at;
        }
    }
    return *at ? at + 1 : at;
}

// Copies any other JSON value at `at` to `out`, as it is. Returns where the value ends.
static const char *copy_json(const char *at, char *out) {
    bool quoted = false;
    int depth = 0;

    for (; *at && (quoted || depth > 0 || !strchr(":,}", *at)); at++) {
        *out++ = *at;
        if (*at == '\\') {
            *out++ = *++at;
        } else if (*at == '"') {
            quoted = !quoted;
        } else if (!quoted && strchr("[{", *at)) {
            depth++;
        } else if (!quoted && strchr("]}", *at)) {
            depth--;
        }
    }
    return at;
}

// Reads a key or a value of the settings, and steps past the `:`, `,` or `}` after it. The gateway writes compact
// JSON, so there are no spaces to skip.
static const char *next_item(const char **json) {
    char *item = scratch(strlen(*json) + 1, 1);
    const char *end = **json == '"' ? copy_string(*json, item) : copy_json(*json, item);
    *json = *end ? end + 1 : end;
    return item;
}

bool configure(String *settings, String *error, const char *(*set)(const char *, const char *)) {
    // The first key comes after the `{`.
    const char *json = (char *)ADOPT(*settings) + 1;
    const char *refusal = NULL;

    while (*json == '"' && !refusal) {
        const char *key = next_item(&json);
        const char *value = next_item(&json);
        refusal = set(key, value);
        if (refusal) {
            size_t size = strlen(key) + strlen(refusal) + sizeof "setting ``: ";
            char *message = scratch(size, 1);
            snprintf(message, size, "setting `%s`: %s", key, refusal);
            bindings_string_dup(error, message);
        }
    }

    end_call();
    return !refusal;
}
