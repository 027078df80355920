/* Sets up the channels and memory for a bandwidth pattern, and runs and verifies one cell at a time. */
#include "bench/bandwidth/transfers.h"

#include <stdlib.h>

enum { SOURCE_SLACK = SOURCE_STEPS * SOURCE_STEP };

static void open_channels(struct transfers *transfers)
{
    struct bench *bench = transfers->bench;
    transfers->channels = harness_alloc((size_t)bench->size * CHANNELS_A_PEER + 1, sizeof(ferry_channel *));
    for (int peer = 0; peer < bench->size; peer++)
        for (uint32_t tag = 0; tag < CHANNELS_A_PEER; tag++)
            transfers->channels[transfers->channel_count++] = bench_open(bench, peer, tag);
    transfers->arguments.ports = bench_port_table(bench, transfers->channels, transfers->channel_count);
}

static void share_region(struct transfers *transfers, uint64_t bytes)
{
    struct bench *bench = transfers->bench;
    transfers->base = bench_alloc_data(bench, bytes);
    bench_must(bench, ferry_region_share(bench->comm, transfers->base, bytes, &transfers->region),
               "sharing memory");
    transfers->arguments.data = ferry_region_ref(transfers->region);
}

static void make_team(struct transfers *transfers, uint64_t bytes)
{
    struct bench *bench = transfers->bench;
    const enum ferry_side side = bench->on_gpu ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST;
    const ferry_team_options memory = {.side =
                                           bench_data_is_on_gpu(bench) ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST};
    const ferry_channel_options sides = {.poster = side, .waiter = side};
    ferry_channel **channel = &transfers->channels[transfers->channel_count++];
    bench_must(bench, ferry_team_create(bench->comm, bytes, &memory, &transfers->team), "making a team");
    bench_must(bench, ferry_team_channel_open(transfers->team, &sides, channel), "opening a team's channel");
    transfers->base = (unsigned char *)ferry_team_port_of(transfers->team).own;
    transfers->arguments.data = ferry_team_ref(transfers->team);
    transfers->arguments.to_team = ferry_channel_port(*channel);
}

const char *transfers_team_transport(const struct transfers *transfers)
{
    return transfers->team ? ferry_channel_transport(transfers->channels[transfers->channel_count - 1])
                           : NULL;
}

struct transfers transfers_open(struct bench *bench, const struct cell *first, uint64_t most_bytes)
{
    const unsigned copies = cell_count(first);
    struct transfers transfers = {.bench = bench};
    struct run_transfers_arguments *in = &transfers.arguments;
    open_channels(&transfers);
    in->part_bytes = (most_bytes + SOURCE_SLACK + 4095) / 4096 * 4096;
    const uint64_t bytes =
        destination_offset(in->part_bytes, cell_copy_at(first, copies - 1).destination + 1);
    if (first->pattern == PATTERN_MULTICAST)
        make_team(&transfers, bytes);
    else
        share_region(&transfers, bytes);
    transfers.verifiers = verifiers_create(bench, bench_data_is_on_gpu(bench), 1);
    in->results = bench_alloc_results(bench, copies * sizeof(*in->results));
    in->statuses = bench_alloc_results(bench, copies * sizeof(*in->statuses));
    return transfers;
}

void transfers_close(struct transfers *transfers)
{
    const struct bench *bench = transfers->bench;
    bench_must(bench, ferry_barrier(bench->comm), "ending the runs");
    bench_must(bench, ferry_port_table_destroy(bench->comm, transfers->arguments.ports),
               "freeing a port table");
    for (size_t i = 0; i < transfers->channel_count; i++)
        bench_must(bench, ferry_channel_close(transfers->channels[i]), "closing a channel");
    bench_must(bench, ferry_region_release(transfers->region), "releasing memory");
    verifiers_destroy(&transfers->verifiers);
    ferry_free(transfers->team ? NULL : transfers->base);
    bench_must(bench, ferry_team_destroy(transfers->team), "destroying a team");
    ferry_free(transfers->arguments.results);
    ferry_free(transfers->arguments.statuses);
    free(transfers->channels);
}

/* Fills the copy's source, or clears its destination, or checks that against the source from `offset` on. */
static void run_verifiers(const struct transfers *transfers, enum span_step step, struct cell_copy copy,
                          uint64_t offset)
{
    const struct run_transfers_arguments *in = &transfers->arguments;
    const bool is_source = step == SPAN_FILL;
    const struct span_verifier_arguments span = {
        .step = step,
        .words = (void *)(transfers->base +
                          (is_source ? 0 : destination_offset(in->part_bytes, copy.destination))),
        .bytes = in->bytes + (is_source ? SOURCE_SLACK : 0),
        .offset = offset,
        .seed = transfers->runs * (uint64_t)in->cell.ranks + (uint64_t)copy.from,
        .wrong = transfers->verifiers.wrong};
    launch_run(&span_verifier_kernel, transfers->verifiers.shape, &span);
}

static void prepare(struct transfers *transfers)
{
    const struct cell *cell = &transfers->arguments.cell;
    bool filled = false;
    transfers->runs++;
    for (unsigned index = 0; index < cell_count(cell); index++) {
        const struct cell_copy copy = cell_copy_at(cell, index);
        if (copy.from == transfers->bench->rank && !filled) {
            run_verifiers(transfers, SPAN_FILL, copy, 0);
            filled = true;
        }
        if (transfers->team || copy.to == transfers->bench->rank)
            run_verifiers(transfers, SPAN_CLEAR, copy, 0);
    }
}

/* One kernel for all the copies that this rank posts, which are neighbours in the cell. */
static void produce(struct transfers *transfers)
{
    const struct bench *bench = transfers->bench;
    struct run_transfers_arguments *in = &transfers->arguments;
    /* A block each: within a warp, one's waiting would slow another's clock readings. */
    struct shape shape = {bench->on_gpu, 0, 1};
    for (unsigned index = 0; index < cell_count(&in->cell); index++)
        if (cell_copy_at(&in->cell, index).producer == bench->rank && shape.blocks++ == 0)
            in->first = index;
    if (shape.blocks == 0)
        return;
    launch_run(&run_transfers_kernel, shape, in);
    bench_check_workers(bench, in->statuses, shape.blocks, transfers->channels, transfers->channel_count);
}

/* Also tells the receivers that all data has arrived. */
static void share_results(struct transfers *transfers)
{
    const struct bench *bench = transfers->bench;
    struct run_transfers_arguments *in = &transfers->arguments;
    const size_t count = cell_count(&in->cell);
    struct transfer_result *all = harness_alloc((size_t)bench->size * count, sizeof(*all));
    bench_must(bench, ferry_allgather(bench->comm, in->results, all, count * sizeof(*all)), "ending a run");
    for (unsigned index = 0; index < count; index++)
        in->results[index] = all[(size_t)cell_copy_at(&in->cell, index).producer * count + index];
    free(all);
}

static void verify(const struct transfers *transfers, unsigned index)
{
    const struct run_transfers_arguments *in = &transfers->arguments;
    const struct cell_copy copy = cell_copy_at(&in->cell, index);
    char what[64];
    if (!transfers->team && copy.to != transfers->bench->rank)
        return;
    run_verifiers(transfers, SPAN_CHECK, copy, source_offset(in->results[index].repeats - 1));
    snprintf(what, sizeof(what), "rank %d's %s copies", copy.from, pattern_names[in->cell.pattern]);
    verifiers_require_correct(transfers->bench, &transfers->verifiers, what, in->bytes);
}

uint64_t transfers_run(void *context, uint64_t iters)
{
    struct transfers *transfers = context;
    struct run_transfers_arguments *in = &transfers->arguments;
    uint64_t slowest_ns = 0;
    in->iters = iters;
    prepare(transfers);
    bench_must(transfers->bench, ferry_barrier(transfers->bench->comm), "starting a run");
    produce(transfers);
    share_results(transfers);
    for (unsigned index = 0; index < cell_count(&in->cell); index++) {
        verify(transfers, index);
        slowest_ns = in->results[index].took_ns > slowest_ns ? in->results[index].took_ns : slowest_ns;
    }
    return slowest_ns;
}
