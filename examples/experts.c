/*
 * Mixture-of-experts dispatch and combine, with one expert on each rank. Every token goes to two experts, and
 * comes back as the sum of their outputs. No rank knows in advance how many tokens it will get, so the count
 * travels as the signal that follows them. Run it alone, or with: mpirun -np 4 experts
 */
#include "example.h"

enum { MAX_RANKS = 16, MAX_TOKENS = 48, WIDTH = 128, CHOICES = 2, LAYERS = 6, THREADS = 128 };
enum { SLOTS = CHOICES * MAX_TOKENS };

struct token {
    uint32_t value[WIDTH];
};

struct layer {
    struct token own[MAX_TOKENS];
    struct token received[MAX_RANKS][SLOTS]; /* by sender, packed */
    struct token computed[MAX_RANKS][SLOTS]; /* this expert's outputs for those */
    struct token results[MAX_RANKS][SLOTS];  /* by expert, in the order in which they were sent */
    uint64_t arrived[MAX_RANKS];  /* a sender adds its count plus 1, so that 0 tokens also signals */
    uint64_t consumed[MAX_RANKS]; /* the value of `arrived` after the last layer */
    unsigned count[MAX_RANKS], slot[MAX_TOKENS][CHOICES];
};

/* The router: rank 1 has no tokens at all, and low ranks are the popular experts. */
KERNEL_FN unsigned tokens_of(int rank)
{
    return rank == 1 ? 0 : MAX_TOKENS - 3 * (unsigned)rank;
}

KERNEL_FN int expert_for(int rank, int size, int depth, unsigned token, unsigned choice)
{
    const uint32_t hash =
        (token * CHOICES + choice + 977U * (unsigned)(rank * LAYERS + depth)) * 2654435761U >> 24;
    return (int)(hash * hash * (unsigned)size >> 16);
}

KERNEL_FN uint32_t expert_output(int expert, uint32_t value)
{
    return value * (2 * (uint32_t)expert + 3) + 1;
}

/* Puts each token that is routed to `expert`, and then signals their count. One thread serves each peer. */
KERNEL_FN int dispatch(const ferry_port *port, ferry_ref ref, struct layer *layer, int rank, int size,
                       int depth, int expert)
{
    unsigned sent = 0;
    int status = FERRY_OK;
    for (unsigned token = 0; token < tokens_of(rank); token++) {
        for (unsigned choice = 0; choice < CHOICES && status == FERRY_OK; choice++) {
            if (expert_for(rank, size, depth, token, choice) != expert)
                continue;
            layer->slot[token][choice] = sent;
            status = ferry_put(port, ref, ferry_offset(layer, &layer->received[rank][sent++]), ref,
                               ferry_offset(layer, &layer->own[token]), sizeof(struct token));
        }
    }
    const uint64_t word = ferry_offset(layer, &layer->arrived[rank]);
    return status == FERRY_OK ? ferry_signal_word(port, ref, word, sent + 1) : status;
}

/* Waits for a sender's tokens, and takes their count from its signal. */
KERNEL_FN int receive(const ferry_port *port, struct layer *layer, int sender)
{
    const uint64_t before = layer->consumed[sender];
    const int status = ferry_word_wait(port, &layer->arrived[sender], before + 1, &layer->consumed[sender]);
    layer->count[sender] = (unsigned)(layer->consumed[sender] - before - 1);
    return status;
}

/* Returns the outputs for all of a sender's tokens in one put. */
KERNEL_FN int send_results(const ferry_port *port, ferry_ref ref, const struct layer *layer, int rank,
                           int sender)
{
    return ferry_put_signal(port, ref, ferry_offset(layer, layer->results[rank]), ref,
                            ferry_offset(layer, layer->computed[sender]),
                            layer->count[sender] * sizeof(struct token));
}

KERNEL_FN void run_expert(struct layer *layer, ferry_crew block, int rank, int size)
{
    for (int sender = 0; sender < size; sender++)
        for (unsigned slot = 0; slot < layer->count[sender]; slot++)
            for (unsigned i = block.member; i < WIDTH; i += block.size)
                layer->computed[sender][slot].value[i] =
                    expert_output(rank, layer->received[sender][slot].value[i]);
}

KERNEL_FN void combine(struct layer *layer, ferry_crew block, int rank, int size, int depth)
{
    for (unsigned token = 0; token < tokens_of(rank); token++) {
        for (unsigned i = block.member; i < WIDTH; i += block.size) {
            uint32_t sum = 0;
            for (unsigned choice = 0; choice < CHOICES; choice++)
                sum +=
                    layer->results[expert_for(rank, size, depth, token, choice)][layer->slot[token][choice]]
                        .value[i];
            layer->own[token].value[i] = sum;
        }
    }
}

/*
 * No flush is needed: a peer's results show that it has the tokens, and its next tokens that it has the
 * results.
 */
KERNEL forward(ferry_port_table ports, ferry_ref ref, struct layer *layer, int rank, int size,
               int *kernel_status)
{
    const ferry_crew block = ferry_block();
    const int first = (int)block.member, stride = (int)block.size;
    int status = FERRY_OK;
    for (int depth = 0; depth < LAYERS && !sync_failed(status); depth++) {
        for (int peer = first; peer < size && status == FERRY_OK; peer += stride)
            status = dispatch(ferry_port_find(&ports, peer, 0), ref, layer, rank, size, depth, peer);
        for (int peer = first; peer < size && status == FERRY_OK; peer += stride)
            status = receive(ferry_port_find(&ports, peer, 0), layer, peer);
        if (sync_failed(status))
            break;
        run_expert(layer, block, rank, size);
        (void)sync_failed(status); /* all outputs are written before one is sent */
        for (int peer = first; peer < size && status == FERRY_OK; peer += stride)
            status = send_results(ferry_port_find(&ports, peer, 0), ref, layer, rank, peer);
        for (int peer = first; peer < size && status == FERRY_OK; peer += stride)
            status = ferry_wait(ferry_port_find(&ports, peer, 0), 1);
        if (!sync_failed(status))
            combine(layer, block, rank, size, depth);
    }
    if (status != FERRY_OK)
        *kernel_status = status;
}

/* The value of a token's element `i` after `layers` layers. */
static uint32_t expected(int rank, int size, unsigned token, unsigned i, int layers)
{
    uint32_t value = ((uint32_t)rank * MAX_TOKENS + token) * WIDTH + i;
    for (int depth = 0; depth < layers; depth++) {
        uint32_t sum = 0;
        for (unsigned choice = 0; choice < CHOICES; choice++)
            sum += expert_output(expert_for(rank, size, depth, token, choice), value);
        value = sum;
    }
    return value;
}

int main(void)
{
    static struct token tokens[MAX_TOKENS];
    ferry_comm *comm = create_comm();
    const int rank = ferry_comm_rank(comm), size = ferry_comm_size(comm);
    require(size <= MAX_RANKS, "this example has room for 16 ranks");

    struct layer *layer;
    int *kernel_status;
    ferry_region *region;
    ferry_channel *channels[MAX_RANKS];
    ferry_port_table ports;
    check(ferry_alloc(comm, FERRY_MEMORY_AUTO, sizeof(*layer), (void **)&layer));
    check(ferry_alloc(comm, FERRY_MEMORY_HOST, sizeof(*kernel_status), (void **)&kernel_status));
    check(ferry_region_share(comm, layer, sizeof(*layer), &region));
    for (int peer = 0; peer < size; peer++)
        check(ferry_channel_open(comm, peer, NULL, &channels[peer]));
    check(ferry_port_table_create(comm, channels, (size_t)size, FERRY_SIDE_AUTO, &ports));

    for (unsigned token = 0; token < tokens_of(rank); token++)
        for (unsigned i = 0; i < WIDTH; i++)
            tokens[token].value[i] = expected(rank, size, token, i, 0);
    copy(layer->own, tokens, sizeof(tokens));
    RUN(forward, THREADS, ports, ferry_region_ref(region), layer, rank, size, kernel_status);
    check_port(*kernel_status);
    copy(tokens, layer->own, sizeof(tokens));
    for (unsigned token = 0; token < tokens_of(rank); token++)
        for (unsigned i = 0; i < WIDTH; i++)
            require(tokens[token].value[i] == expected(rank, size, token, i, LAYERS), "a token is wrong");
    printf("rank %d: right, with %u tokens\n", rank, tokens_of(rank));

    check(ferry_comm_destroy(comm));
    check(ferry_free(layer));
    check(ferry_free(kernel_status));
    return 0;
}
