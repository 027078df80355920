#include "core/bootstrap/missing_ranks.h"

#include "base/status.h"
#include "base/text.h"

void ferry_missing_ranks_add(struct ferry_missing_ranks *missing, int rank)
{
    if (missing->count++ < FERRY_MOST_NAMED)
        ferry_append(missing->names, sizeof(missing->names), "%s%d", missing->count > 1 ? ", " : "", rank);
}

int ferry_missing_ranks_check(const struct ferry_missing_ranks *missing)
{
    if (missing->count == 0)
        return FERRY_OK;
    return ferry_fail(FERRY_ERR_TIMEOUT, "rank%s %s%s did not arrive before the deadline (FERRY_TIMEOUT_MS)",
                      missing->count > 1 ? "s" : "", missing->names,
                      missing->count > FERRY_MOST_NAMED ? " and others" : "");
}
