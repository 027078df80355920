/*
 * A mixture-of-experts layer with <ferry/ep.h>: dispatch the tokens, run the experts, and combine their
 * results. Run it alone, or with: mpirun -np 4 experts
 */
#include <ferry/ep.h>

#include "example.h"

enum { MAX_RANKS = 16, LOCAL_EXPERTS = 2, TOKENS = 8, HIDDEN = 128, TOP_K = 2, THREADS = 128 };
enum { MAX_ROWS = LOCAL_EXPERTS * MAX_RANKS * TOKENS };

struct layer {
    uint16_t tokens[TOKENS][HIDDEN], rows[MAX_ROWS][HIDDEN], sums[TOKENS][HIDDEN]; /* bf16 */
    int64_t ranges[LOCAL_EXPERTS * MAX_RANKS];
    int32_t indices[TOKENS][TOP_K], counts[LOCAL_EXPERTS], source_tokens[MAX_ROWS];
    float weights[TOKENS][TOP_K];
};

static uint16_t bf16_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof(bits));
    return (uint16_t)(bits >> 16);
}

/* Each rank's first expert returns its rows as they are, and its second negates them. */
KERNEL run_experts(struct layer *layer, int rows_of_an_expert)
{
    const ferry_crew block = ferry_block();
    for (int row = 0; row < layer->counts[1]; row++)
        for (unsigned i = block.member; i < HIDDEN; i += block.size)
            layer->rows[rows_of_an_expert + row][i] ^= 0x8000;
}

int main(void)
{
    static struct layer host;
    ferry_comm *comm = create_comm();
    const int rank = ferry_comm_rank(comm), size = ferry_comm_size(comm);
    const ferry_ep_shape shape = {TOKENS, HIDDEN, LOCAL_EXPERTS * size, TOP_K};
    require(size <= MAX_RANKS, "this example has room for 16 ranks");

    struct layer *layer;
    ferry_ep *ep;
    size_t scratch_bytes;
    check(ferry_alloc(comm, FERRY_MEMORY_AUTO, sizeof(*layer), (void **)&layer));
    check(ferry_ep_scratch_bytes(shape, size, &scratch_bytes));
    check(ferry_ep_create(comm, scratch_bytes, NULL, &ep));

    /* A token goes to a first expert with the weight 3, and to a second with 1, so its sum is twice it. */
    for (int token = 0; token < TOKENS; token++) {
        for (int i = 0; i < HIDDEN; i++)
            host.tokens[token][i] = bf16_of((float)(rank * TOKENS + token + i));
        for (int k = 0; k < TOP_K; k++) {
            host.indices[token][k] = (token + k) % size * LOCAL_EXPERTS + k;
            host.weights[token][k] = k == 0 ? 3 : 1;
        }
    }
    copy(layer, &host, sizeof(host));

    const ferry_ep_dispatch_args dispatch = {.shape = shape,
                                             .tokens = TOKENS,
                                             .index_type = FERRY_I32,
                                             .format = FERRY_EP_BF16,
                                             .input = layer->tokens,
                                             .indices = layer->indices,
                                             .output = layer->rows,
                                             .scales = NULL,
                                             .counts = layer->counts,
                                             .source_tokens = layer->source_tokens,
                                             .ranges = layer->ranges,
                                             .total_counts = NULL,
                                             .wait_ns = NULL};
    const ferry_ep_combine_args combine = {.shape = shape,
                                           .tokens = TOKENS,
                                           .index_type = FERRY_I32,
                                           .input = layer->rows,
                                           .source_tokens = layer->source_tokens,
                                           .ranges = layer->ranges,
                                           .indices = layer->indices,
                                           .weights = layer->weights[0],
                                           .output = layer->sums,
                                           .wait_ns = NULL};
    check(ferry_ep_dispatch(ep, &dispatch, NULL));
    RUN(run_experts, THREADS, layer, size * TOKENS);
    check(ferry_ep_combine(ep, &combine, NULL));
    copy(&host, layer, sizeof(host));
    check(ferry_ep_status(ep)); /* on a GPU, the calls above were only queued */

    for (int token = 0; token < TOKENS; token++)
        for (int i = 0; i < HIDDEN; i++)
            require(host.sums[token][i] == bf16_of(2 * (float)(rank * TOKENS + token + i)), "a sum is wrong");
    printf("rank %d: right, and its experts got %d and %d tokens\n", rank, host.counts[0], host.counts[1]);

    check(ferry_ep_destroy(ep));
    check(ferry_comm_destroy(comm));
    check(ferry_free(layer));
    return 0;
}
