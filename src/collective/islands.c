/* Finding which ranks can map each other's memory, by trying: all ranks, then a node's, then one. */
#include <stdlib.h>

#include "collective/coll.h"

/* Each block has a channel to every other island. */
enum { MOST_BLOCKS_WITH_RAILS = 16, MOST_RAIL_CHANNELS = 4096 };

enum reach { ALL_RANKS, OWN_NODE, OWN_RANK };

ferry_team_options ferry_island_team(const ferry_coll *coll, const void *pointer)
{
    return (ferry_team_options){coll->island_ranks, (int)coll->ground.scratch.size, coll->side,
                                (void *)pointer};
}

int ferry_island_rank(const ferry_coll *coll, uint32_t island, uint32_t member)
{
    uint32_t rank = 0;
    while (rank + 1 < coll->ground.size &&
           (coll->homes[rank].island != island || coll->homes[rank].member != member))
        rank++;
    return (int)rank;
}

/* Returns how many there are, or 0 if they are too many. */
static uint32_t list_ranks(ferry_coll *coll, enum reach reach)
{
    const int most = (int)coll->options.island_size;
    const int own_rank = (int)coll->ground.rank;
    ferry_rank_info own, other;
    uint32_t count = 0;
    if (reach == ALL_RANKS && (int)coll->ground.size > most)
        return 0;
    ferry_rank_query(coll->comm, own_rank, &own);
    for (int rank = 0; rank < (int)coll->ground.size; rank++) {
        ferry_rank_query(coll->comm, rank, &other);
        const bool is_near = other.node == own.node && other.local_rank / most == own.local_rank / most;
        if (reach == ALL_RANKS || (reach == OWN_NODE && is_near) || rank == own_rank)
            coll->island_ranks[count++] = rank;
    }
    return count;
}

/* Leaves no team if it is not mapped. */
static int try_team(ferry_coll *coll, uint32_t members)
{
    const ferry_team_options options = {coll->island_ranks, (int)members, coll->side, NULL};
    ferry_team_info info;
    if (members < coll->ground.size)
        coll->blocks = (uint32_t)ferry_clamp(coll->blocks, 1, MOST_BLOCKS_WITH_RAILS);
    int status = ferry_team_create(coll->comm, ferry_layout_scratch(coll, members), &options, &coll->scratch);
    if (status == FERRY_OK)
        status = ferry_team_query(coll->scratch, &info);
    if (status != FERRY_OK)
        return status;
    coll->ground.report->lost_members = info.lost_members;
    if (info.is_mapped)
        return FERRY_OK;
    ferry_log(FERRY_LOG_INFO, "rank %u cannot form an island of %u ranks: %s", coll->ground.rank, members,
              info.reason);
    status = ferry_team_destroy(coll->scratch);
    coll->scratch = NULL;
    return status == FERRY_OK && members == 1 ? ferry_fail(FERRY_ERR_UNSUPPORTED, "%s", info.reason) : status;
}

static int make_scratch(ferry_coll *coll)
{
    int status = FERRY_OK;
    uint32_t tried = 0;
    for (enum reach reach = ALL_RANKS; reach <= OWN_RANK && status == FERRY_OK && !coll->scratch; reach++) {
        const uint32_t members = list_ranks(coll, reach);
        if (members > 0 && members != tried)
            status = try_team(coll, members);
        tried = members;
    }
    if (status == FERRY_OK)
        coll->ground.scratch = ferry_team_port_of(coll->scratch);
    return status;
}

/* The homes come with an island's first rank in place of its number. `sizes` has a zero for each rank. */
static void number_islands(ferry_coll *coll, uint32_t *sizes)
{
    struct ferry_coll_ground *ground = &coll->ground;
    for (uint32_t rank = 0; rank < ground->size; rank++) {
        struct ferry_coll_home *home = &coll->homes[rank];
        home->island = home->member == 0 ? ground->islands++ : coll->homes[home->island].island;
        sizes[home->island]++;
    }
    ground->island = coll->homes[ground->rank].island;
    ground->owners = FERRY_MAX_ISLAND;
    for (uint32_t island = 0; island < ground->islands; island++) {
        ground->owners = sizes[island] < ground->owners ? sizes[island] : ground->owners;
        coll->largest_island = sizes[island] > coll->largest_island ? sizes[island] : coll->largest_island;
    }
    if (ground->islands > 1)
        coll->blocks = (uint32_t)ferry_clamp(MOST_RAIL_CHANNELS / ground->islands, 1, coll->blocks);
}

int ferry_islands_form(ferry_coll *coll)
{
    int status = make_scratch(coll);
    const struct ferry_coll_home home = {(uint32_t)coll->island_ranks[0], coll->ground.scratch.member};
    uint32_t *sizes = calloc(coll->ground.size, sizeof(*sizes));
    coll->homes = calloc(coll->ground.size, sizeof(*coll->homes));
    if (status == FERRY_OK && (!sizes || !coll->homes))
        status = ferry_fail_memory("collectives");
    status = ferry_coll_agree(coll->comm, status, &home, coll->homes, sizeof(home));
    if (status == FERRY_OK && sizes && coll->homes)
        number_islands(coll, sizes);
    free(sizes);
    return status;
}
