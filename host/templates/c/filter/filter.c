// Keeps one region's requests on that region's workers.

#include <string.h>
#include <strings.h>

#include "pointsman.h"

static const char *region = "eu";

const char *filter_set(const char *key, const char *value) {
    if (strcmp(key, "region") != 0) return "unknown; the only setting is region";
    region = strdup(value);
    return NULL;
}

Verdict filter_apply(Request request, Workers workers) {
    const char *wanted = request_header(request, "x-region");
    if (!wanted || strcasecmp(wanted, region) != 0) return keep_all();
    return keep(workers, workers_label_equals(workers, "region", region));
}
