/*
 * The structs that may grow end without padding. A new member would fall into it, and older programs leave it
 * unset.
 */
#include <ferry/collective.h>

#include "test/support/check.h"

#define CHECK_ENDS_WITH(type, member) \
    CHECK_EQUAL(offsetof(type, member) + sizeof(__typeof__(((type *)0)->member)), sizeof(type))

TEST(the_structs_that_callers_fill_in_end_without_padding)
{
    CHECK_ENDS_WITH(ferry_options, p2p_level);
    CHECK_ENDS_WITH(ferry_channel_options, path);
    CHECK_ENDS_WITH(ferry_memory_channel_options, transport);
    CHECK_ENDS_WITH(ferry_team_options, pointer);
    CHECK_ENDS_WITH(ferry_coll_options, flags);
    CHECK_ENDS_WITH(ferry_collective, reproducible);
}
