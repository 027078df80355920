/*
 * Mixture-of-experts layers, with an expert on each rank. Every token goes to two experts, and comes back as
 * the sum of their answers. No rank knows how many it will get: the count comes as the signal, behind the
 * tokens. Run it alone, or with: mpirun -np 4 experts
 */
#include "example.h"

enum { MOST_RANKS = 16, MOST_TOKENS = 48, WIDTH = 128, CHOICES = 2, LAYERS = 6, THREADS = 128 };
enum { SLOTS = CHOICES * MOST_TOKENS };

struct token {
    uint32_t value[WIDTH];
};

struct layer {
    struct token own[MOST_TOKENS];
    struct token inbox[MOST_RANKS][SLOTS];   /* by sender, packed */
    struct token outbox[MOST_RANKS][SLOTS];  /* the expert's answers to those */
    struct token answers[MOST_RANKS][SLOTS]; /* by expert, in the order in which they were sent */
    uint64_t announced[MOST_RANKS]; /* a sender adds its count and 1, so that no tokens is news too */
    uint64_t taken[MOST_RANKS];
    unsigned count[MOST_RANKS], slot[MOST_TOKENS][CHOICES];
};

/* The router: rank 1 has no tokens at all, and low ranks are the popular experts. */
KERNEL_FN unsigned tokens_of(int rank)
{
    return rank == 1 ? 0 : MOST_TOKENS - 3 * (unsigned)rank;
}

KERNEL_FN int expert_for(int rank, int size, int depth, unsigned token, unsigned choice)
{
    const uint32_t dice =
        (token * CHOICES + choice + 977U * (unsigned)(rank * LAYERS + depth)) * 2654435761U >> 24;
    return (int)(dice * dice * (unsigned)size >> 16);
}

KERNEL_FN uint32_t expert_answer(int expert, uint32_t value)
{
    return value * (2 * (uint32_t)expert + 3) + 1;
}

/* In these three, one thread deals with one peer. */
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
            status = ferry_put(port, ref, ferry_offset(layer, &layer->inbox[rank][sent++]), ref,
                               ferry_offset(layer, &layer->own[token]), sizeof(struct token));
        }
    }
    const uint64_t word = ferry_offset(layer, &layer->announced[rank]);
    return status == FERRY_OK ? ferry_signal_word(port, ref, word, sent + 1) : status;
}

KERNEL_FN int receive(const ferry_port *port, struct layer *layer, int sender)
{
    const uint64_t before = layer->taken[sender];
    const int status = ferry_word_wait(port, &layer->announced[sender], before + 1, &layer->taken[sender]);
    layer->count[sender] = (unsigned)(layer->taken[sender] - before - 1);
    return status;
}

KERNEL_FN int answer(const ferry_port *port, ferry_ref ref, const struct layer *layer, int rank, int sender)
{
    return ferry_put_signal(port, ref, ferry_offset(layer, layer->answers[rank]), ref,
                            ferry_offset(layer, layer->outbox[sender]),
                            layer->count[sender] * sizeof(struct token));
}

KERNEL_FN void run_expert(struct layer *layer, ferry_crew block, int rank, int size)
{
    for (int sender = 0; sender < size; sender++)
        for (unsigned slot = 0; slot < layer->count[sender]; slot++)
            for (unsigned i = block.member; i < WIDTH; i += block.size)
                layer->outbox[sender][slot].value[i] =
                    expert_answer(rank, layer->inbox[sender][slot].value[i]);
}

KERNEL_FN void combine(struct layer *layer, ferry_crew block, int rank, int size, int depth)
{
    for (unsigned token = 0; token < tokens_of(rank); token++) {
        for (unsigned i = block.member; i < WIDTH; i += block.size) {
            uint32_t sum = 0;
            for (unsigned choice = 0; choice < CHOICES; choice++)
                sum +=
                    layer->answers[expert_for(rank, size, depth, token, choice)][layer->slot[token][choice]]
                        .value[i];
            layer->own[token].value[i] = sum;
        }
    }
}

/* No flush: an answer shows that the tokens have landed, and the next tokens that the answer has. */
KERNEL forward(ferry_port_table ports, ferry_ref ref, struct layer *layer, int rank, int size, int *outcome)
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
        (void)sync_failed(status); /* all answers are written before one is sent */
        for (int peer = first; peer < size && status == FERRY_OK; peer += stride)
            status = answer(ferry_port_find(&ports, peer, 0), ref, layer, rank, peer);
        for (int peer = first; peer < size && status == FERRY_OK; peer += stride)
            status = ferry_wait(ferry_port_find(&ports, peer, 0), 1);
        if (!sync_failed(status))
            combine(layer, block, rank, size, depth);
    }
    if (status != FERRY_OK)
        *outcome = status;
}

/* What element `i` of a token is after so many layers. */
static uint32_t expected(int rank, int size, unsigned token, unsigned i, int layers)
{
    uint32_t value = ((uint32_t)rank * MOST_TOKENS + token) * WIDTH + i;
    for (int depth = 0; depth < layers; depth++) {
        uint32_t sum = 0;
        for (unsigned choice = 0; choice < CHOICES; choice++)
            sum += expert_answer(expert_for(rank, size, depth, token, choice), value);
        value = sum;
    }
    return value;
}

int main(void)
{
    static struct token tokens[MOST_TOKENS];
    ferry_comm *comm = start();
    const int rank = ferry_comm_rank(comm), size = ferry_comm_size(comm);
    insist(size <= MOST_RANKS, "this example has room for 16 ranks");

    struct layer *layer;
    int *outcome;
    ferry_region *region;
    ferry_channel *channels[MOST_RANKS];
    ferry_port_table ports;
    check(ferry_alloc(comm, FERRY_MEMORY_AUTO, sizeof(*layer), (void **)&layer));
    check(ferry_alloc(comm, FERRY_MEMORY_HOST, sizeof(*outcome), (void **)&outcome));
    check(ferry_region_share(comm, layer, sizeof(*layer), &region));
    for (int peer = 0; peer < size; peer++)
        check(ferry_channel_open(comm, peer, NULL, &channels[peer]));
    check(ferry_port_table_create(comm, channels, (size_t)size, FERRY_SIDE_AUTO, &ports));

    for (unsigned token = 0; token < tokens_of(rank); token++)
        for (unsigned i = 0; i < WIDTH; i++)
            tokens[token].value[i] = expected(rank, size, token, i, 0);
    copy(layer->own, tokens, sizeof(tokens));
    RUN(forward, THREADS, ports, ferry_region_ref(region), layer, rank, size, outcome);
    check_port(*outcome);
    copy(tokens, layer->own, sizeof(tokens));
    for (unsigned token = 0; token < tokens_of(rank); token++)
        for (unsigned i = 0; i < WIDTH; i++)
            insist(tokens[token].value[i] == expected(rank, size, token, i, LAYERS), "a token is wrong");
    printf("rank %d: right, with %u tokens\n", rank, tokens_of(rank));

    check(ferry_comm_destroy(comm));
    check(ferry_free(layer));
    check(ferry_free(outcome));
    return 0;
}
