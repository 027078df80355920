#include "core/bootstrap/missing_ranks.h"

#include "base/status.h"
#include "base/text.h"

void ferry_absentees_add(struct ferry_absentees *absentees, int rank)
{
    if (absentees->count++ < FERRY_MOST_NAMED)
        ferry_append(absentees->names, sizeof(absentees->names), "%s%d", absentees->count > 1 ? ", " : "",
                     rank);
}

int ferry_absentees_check(const struct ferry_absentees *absentees)
{
    if (absentees->count == 0)
        return FERRY_OK;
    return ferry_fail(FERRY_ERR_TIMEOUT, "rank%s %s%s did not arrive before the deadline (FERRY_TIMEOUT_MS)",
                      absentees->count > 1 ? "s" : "", absentees->names,
                      absentees->count > FERRY_MOST_NAMED ? " and others" : "");
}
