/* The fault injection scenario for expert parallelism. The mock driver runs no kernel, so a GPU only sets up.
 */
#include <ferry/ep.h>

#include "test/faults/data.h"
#include "test/faults/scenarios.h"

enum { HIDDEN = 128, MOST_ROWS = 4, ONE_IN_BF16 = 0x3f80 };

/* Each rank's one token goes to the next rank's one expert, which returns it. */
static void pass_a_token(struct rank *rank, ferry_ep *ep, ferry_ep_shape shape)
{
    _Alignas(16) uint16_t token[HIDDEN], rows[MOST_ROWS][HIDDEN], sum[HIDDEN] = {0};
    int32_t count = 0, source_tokens[MOST_ROWS];
    int64_t ranges[MOST_ROWS];
    const float weight = 1;
    const ferry_ep_dispatch_args dispatch = {shape,
                                             1,
                                             FERRY_I32,
                                             FERRY_EP_BF16,
                                             token,
                                             &rank->next,
                                             rows,
                                             .counts = &count,
                                             .source_tokens = source_tokens,
                                             .ranges = ranges};
    const ferry_ep_combine_args combine = {shape,  1,           FERRY_I32, rows,         source_tokens,
                                           ranges, &rank->next, &weight,   .output = sum};
    if (has_gpu(rank))
        return;
    for (int i = 0; i < HIDDEN; i++)
        token[i] = (uint16_t)(ONE_IN_BF16 + rank->id + i);
    STEP(rank, ferry_ep_dispatch(ep, &dispatch, NULL));
    STEP(rank, ferry_ep_combine(ep, &combine, NULL));
    for (int i = 0; i < HIDDEN && !rank->has_failed; i++)
        CHECK(count == 1 && rows[0][i] == ONE_IN_BF16 + rank->previous + i && sum[i] == token[i]);
}

void use_experts(struct rank *rank)
{
    const ferry_ep_shape shape = {1, HIDDEN, rank->size, 1};
    size_t scratch_bytes = 0;
    ferry_comm *successor = NULL;
    ferry_ep *ep = NULL;
    STEP(rank, ferry_ep_scratch_bytes(shape, rank->size, &scratch_bytes));
    TOGETHER(rank, ferry_ep_create(rank->comm, scratch_bytes, NULL, &ep));
    pass_a_token(rank, ep, shape);
    TOGETHER(rank, ferry_comm_split(rank->comm, 0, rank->id, NULL, &successor));
    TOGETHER(rank, ferry_ep_reconnect(ep, successor));
    pass_a_token(rank, ep, shape);
    UNDO(rank, ferry_ep_destroy(ep));
    UNDO(rank, ferry_comm_destroy(successor));
}
