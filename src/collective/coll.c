/* Making a ferry_coll, describing it, and ending it. */
#include "collective/coll.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <ferry/ep.h>

#include "base/range.h"
#include "base/settings.h"
#include "base/sized.h"
#include "device/memory.h"

/* What the ranks exchange at creation, to agree on the coll's parameters. */
struct params {
    uint32_t side, blocks, island_size, check_calls;
    uint64_t gpu_ranks, serial;
};

enum { SERIALS = (FERRY_EP_TAGS - FERRY_COLL_TAGS) / FERRY_TAGS_OF_A_COLL };

enum { ALL_FLAGS = FERRY_COLL_ORDERS_REPLAYS | FERRY_COLL_HOLDS_STREAMS | FERRY_COLL_SURVIVES_EXITS };

/* Above that of every coll that this process has taken part in. */
static _Atomic uint64_t next_serial;

/* Blocks wait for other ranks' blocks, so those of all ranks on a GPU must be resident together. */
static int prepare_gpu(ferry_coll *coll, int gpu_ranks)
{
    coll->gpu_ranks = (uint32_t)gpu_ranks;
    coll->blocks = (uint32_t)ferry_clamp(ferry_gpu_processors(coll->gpu) / (unsigned)gpu_ranks, 1,
                                         (uint64_t)coll->options.coll_blocks);
    return ferry_coll_load_kernels(coll->gpu, &coll->kernels);
}

static int prepare(ferry_coll *coll, const ferry_coll_options *options)
{
    ferry_rank_info self;
    void *report = NULL;
    coll->dev.rank = (uint32_t)ferry_comm_rank(coll->comm);
    coll->dev.size = (uint32_t)ferry_comm_size(coll->comm);
    ferry_comm_options(coll->comm, &coll->options);
    ferry_rank_query(coll->comm, (int)coll->dev.rank, &self);
    coll->ranks_on_node = self.local_size;
    coll->dev.first_flag = (uint32_t)coll->options.counter_start;
    coll->dev.first_count = 2 * coll->options.counter_start;
    coll->blocks = 1;
    coll->order.include_replays = options->flags & FERRY_COLL_ORDERS_REPLAYS;
    coll->order.is_enabled = options->orders_streams != 0 || coll->order.include_replays;
    coll->holds_streams = options->flags & FERRY_COLL_HOLDS_STREAMS;
    coll->dev.survives_exits = options->flags & FERRY_COLL_SURVIVES_EXITS;
    snprintf(coll->inter.transport, sizeof(coll->inter.transport), "%s",
             options->transport ? options->transport : coll->options.transport);
    int status = ferry_alloc(coll->comm, FERRY_MEMORY_HOST, sizeof(struct ferry_coll_report), &report);
    coll->dev.report = report;
    coll->gpu = ferry_memory_pinned_through(report); /* which is the communicator's context */
    if (status == FERRY_OK) {
        coll->side = options->side;
        status = ferry_side_resolve(coll->gpu, "side", &coll->side);
    }
    if (status == FERRY_OK && (options->flags & ~(uint64_t)ALL_FLAGS))
        status = ferry_fail(FERRY_ERR_ARGUMENT, "flags is %#" PRIx64 "; allowed: a sum of ferry_coll_flag",
                            options->flags);
    if (status == FERRY_OK && ferry_coll_is_on_gpu(coll))
        status = prepare_gpu(coll, self.gpu_ranks);
    return status;
}

static int merge_params(ferry_coll *coll, const struct params *all)
{
    uint64_t serial = 0;
    for (uint32_t rank = 0; rank < coll->dev.size; rank++) {
        const struct params *params = &all[rank];
        if (params->side != all[0].side)
            return ferry_fail(FERRY_ERR_MISMATCH,
                              "rank %u runs its collectives on the %s, and rank 0 does not", rank,
                              params->side == FERRY_SIDE_KERNEL ? "GPU" : "host");
        coll->blocks = (uint32_t)ferry_clamp(coll->blocks, 1, params->blocks);
        coll->options.island_size =
            (int64_t)ferry_clamp((uint64_t)coll->options.island_size, 1, params->island_size);
        coll->gpu_ranks = params->gpu_ranks > coll->gpu_ranks ? (uint32_t)params->gpu_ranks : coll->gpu_ranks;
        coll->options.check_calls |= params->check_calls;
        serial = MAX(params->serial, serial);
    }
    for (uint64_t next = next_serial;
         next <= serial && !atomic_compare_exchange_weak(&next_serial, &next, serial + 1);)
        continue;
    coll->first_tag = FERRY_COLL_TAGS + (uint32_t)(serial % SERIALS) * FERRY_TAGS_OF_A_COLL;
    return FERRY_OK;
}

static int agree_on_params(ferry_coll *coll, int status)
{
    const struct params own = {coll->side,
                               coll->blocks,
                               (uint32_t)coll->options.island_size,
                               (uint32_t)coll->options.check_calls,
                               coll->gpu_ranks,
                               next_serial};
    struct params *all = calloc(coll->dev.size, sizeof(*all));
    status =
        ferry_coll_agree(coll->comm, all ? status : ferry_fail_memory("collectives"), &own, all, sizeof(own));
    if (status == FERRY_OK && all)
        status = merge_params(coll, all);
    free(all);
    return status;
}

static int end_traffic(ferry_coll *coll)
{
    const int status = ferry_inter_close(coll);
    return status == FERRY_OK ? ferry_team_destroy(coll->scratch) : status;
}

/* Whatever could not be closed is freed with the communicator. */
static void free_coll(ferry_coll *coll)
{
    if (coll->order.captured)
        ferry_gpu_destroy_event(coll->gpu, coll->order.captured);
    if (coll->order.latest)
        ferry_gpu_destroy_event(coll->gpu, coll->order.latest);
    ferry_inter_free(coll);
    for (int i = 0; i < FERRY_LIST_SIZES; i++)
        ferry_free(coll->lists[i]);
    ferry_free(coll->local);
    ferry_free(coll->dev.report);
    free(coll->coords);
    free(coll);
}

int ferry_coll_create_sized(ferry_comm *comm, const ferry_coll_options *options, size_t size,
                            ferry_coll **coll)
{
    FERRY_RANGE(comm, "ferry_coll_create");
    ferry_coll_options given;
    if (coll)
        *coll = NULL;
    if (!comm)
        return ferry_fail_null("comm");
    ferry_coll *made = coll ? calloc(1, sizeof(*made)) : NULL;
    if (!made)
        return ferry_coll_agree(comm, coll ? ferry_fail_memory("collectives") : ferry_fail_null("coll"), NULL,
                                NULL, 0);
    ferry_copy_sized(&given, sizeof(given), options, size);
    made->comm = comm;
    int status = agree_on_params(made, prepare(made, &given));
    if (status == FERRY_OK)
        status = ferry_islands_form(made);
    if (status == FERRY_OK && made->dev.islands > 1)
        status = ferry_inter_open(made);
    if (status == FERRY_OK) {
        *coll = made;
        return FERRY_OK;
    }
    struct ferry_error error = {FERRY_OK, ""};
    ferry_error_keep(&error, status);
    end_traffic(made);
    free_coll(made);
    return ferry_error_raise(&error);
}

int ferry_coll_destroy(ferry_coll *coll)
{
    if (!coll)
        return FERRY_OK;
    int status = ferry_coll_check_caller(coll);
    if (status != FERRY_OK)
        return status;
    ferry_coll_abort_all(coll);
    status = end_traffic(coll);
    /* Otherwise a stopped peer would keep the coll alive for ever. */
    if (status == FERRY_ERR_TIMEOUT && ferry_comm_status(coll->comm) != FERRY_OK)
        status = ferry_fail(FERRY_ERR_ABORTED, "a peer has not stopped writing since the abort");
    if (status != FERRY_ERR_TIMEOUT)
        free_coll(coll);
    return status;
}

int ferry_coll_query_sized(const ferry_coll *coll, ferry_coll_info *info, size_t size)
{
    ferry_team_info team;
    int status =
        !coll || !info ? ferry_fail_null(coll ? "info" : "coll") : ferry_team_query(coll->scratch, &team);
    if (status != FERRY_OK)
        return status;
    const struct ferry_dev_comm *dev = &coll->dev;
    const uint64_t grain = team.granularity > 0 ? team.granularity : 1;
    const ferry_extension extension = ferry_team_extension(coll->scratch);
    ferry_coll_info full = {.islands = (int)dev->islands,
                            .island_size = team.size,
                            .blocks = (int)coll->blocks,
                            .has_multicast = team.multicast != NULL,
                            .host_islands = (int)coll->host_islands,
                            .scratch_bytes = extension.offset + extension.bytes +
                                             ferry_round_up(coll->inter.buffer_bytes, grain) +
                                             ferry_round_up(coll->inter.table_bytes, grain)};

    if (dev->islands > 1)
        snprintf(full.transport, sizeof(full.transport), "%s",
                 dev->rails ? ferry_channel_transport(coll->inter.rails[dev->island == 0])
                            : coll->inter.transport);
    full.scratch_bytes += coll->local ? coll->local_bytes : 0;
    memcpy(full.reason, team.reason, sizeof(full.reason));
    ferry_copy_sized(info, size, &full, sizeof(full));
    return FERRY_OK;
}

int ferry_coll_register(ferry_coll *coll, void *pointer, size_t bytes, ferry_team **team)
{
    if (!coll)
        return ferry_fail_null("coll");
    const ferry_team_options options = ferry_island_team(coll, pointer);
    ferry_team *made = NULL;
    struct ferry_error error = {FERRY_OK, ""};
    int status = ferry_team_create(coll->comm, bytes, &options, team ? &made : NULL);
    ferry_error_keep(&error, ferry_coll_agree(coll->comm, status, NULL, NULL, 0));
    if (error.status != FERRY_OK)
        ferry_team_destroy(made);
    if (team)
        *team = error.status == FERRY_OK ? made : NULL;
    return ferry_error_raise(&error);
}
