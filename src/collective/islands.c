/*
 * Finding which ranks can share memory, by trying. They map each other's: all ranks, then those of an NVLink
 * domain, then a node's. Failing that a node's ranks share host memory, or else each is alone.
 */
#include <stdlib.h>

#include "collective/coll.h"
#include "device/backing.h"

enum { MOST_BLOCKS_WITH_RAILS = 16 };

/* Each lies within the one before, so that the ranks which go on to it have all failed together. */
enum scope { ALL_RANKS, OWN_DOMAIN, OWN_NODE, OWN_RANK };

ferry_team_options ferry_island_team(const ferry_coll *coll, const void *pointer)
{
    return (ferry_team_options){coll->island_ranks, (int)coll->dev.scratch.size, coll->side, (void *)pointer};
}

int ferry_island_rank(const ferry_coll *coll, uint32_t island, uint32_t member)
{
    uint32_t rank = 0;
    while (rank + 1 < coll->dev.size &&
           (coll->coords[rank].island != island || coll->coords[rank].member != member))
        rank++;
    return (int)rank;
}

int ferry_coll_island(const ferry_coll *coll, int rank)
{
    if (!coll)
        return ferry_fail_null("coll");
    if ((unsigned)rank >= coll->dev.size)
        return ferry_fail(FERRY_ERR_ARGUMENT, "rank is %d; allowed: 0 to %u", rank, coll->dev.size - 1);
    return (int)coll->coords[rank].island;
}

/* The rank's number among those of its NVLink domain. */
static int index_in_domain(const ferry_coll *coll, int rank, uint32_t domain)
{
    ferry_rank_info other;
    int index = 0;
    for (int lower = 0; lower < rank; lower++) {
        ferry_rank_query(coll->comm, lower, &other);
        index += other.nvlink_domain == domain;
    }
    return index;
}

/* Lists the scope's ranks in `island_ranks`. Returns their number, or 0 if they cannot be an island. */
static uint32_t list_ranks(ferry_coll *coll, enum scope scope)
{
    const int most = (int)coll->options.island_size;
    const int own_rank = (int)coll->dev.rank;
    ferry_rank_info own, other;
    uint32_t count = 0;
    if (scope == ALL_RANKS && (int)coll->dev.size > most)
        return 0;
    ferry_rank_query(coll->comm, own_rank, &own);
    const bool has_domains = ferry_coll_is_on_gpu(coll);
    const int own_part = index_in_domain(coll, own_rank, own.nvlink_domain) / most;
    if (scope == OWN_DOMAIN && (!has_domains || own.nvlink_domain == 0))
        return 0;
    for (int rank = 0, index = 0; rank < (int)coll->dev.size; rank++) {
        ferry_rank_query(coll->comm, rank, &other);
        if (scope != ALL_RANKS && has_domains &&
            (other.nvlink_domain != own.nvlink_domain ||
             (own.nvlink_domain != 0 && index++ / most != own_part)))
            continue;
        const bool is_local = other.node == own.node && other.local_rank / most == own.local_rank / most;
        if (scope <= OWN_DOMAIN || (scope == OWN_NODE && is_local) || rank == own_rank)
            coll->island_ranks[count++] = rank;
    }
    return count;
}

/* Leaves no team if it is not mapped. */
static int try_team(ferry_coll *coll, uint32_t members, bool is_on_host)
{
    const ferry_team_options options = {coll->island_ranks, (int)members, coll->side, NULL};
    ferry_team_info info;
    if (members < coll->dev.size)
        coll->blocks = (uint32_t)ferry_clamp(coll->blocks, 1, MOST_BLOCKS_WITH_RAILS);
    coll->dev.is_on_host = is_on_host;
    const uint64_t bytes = ferry_layout_scratch(coll, members);
    const uint64_t more = coll->scratch_bufs_bytes;
    int status = is_on_host ? ferry_team_create_on_host(coll->comm, bytes, more, &options, &coll->scratch)
                            : ferry_team_create_extensible(coll->comm, bytes, more, &options, &coll->scratch);
    if (status == FERRY_OK)
        status = ferry_team_query(coll->scratch, &info);
    if (status != FERRY_OK)
        return status;
    ferry_buffer_assign_around(info.buffer, coll->comm);
    coll->dev.scratch_bufs.offset = (uint32_t)ferry_team_extension(coll->scratch).offset;
    coll->dense.offset += coll->dev.scratch_bufs.offset;
    coll->dev.report->lost_members = info.lost_members;
    if (info.is_mapped && is_on_host)
        ferry_log(FERRY_LOG_INFO, "the %u ranks of the island of rank %u exchange through host memory",
                  members, coll->dev.rank);
    if (info.is_mapped)
        return FERRY_OK;
    ferry_log(FERRY_LOG_INFO, "rank %u cannot form an island of %u ranks%s: %s", coll->dev.rank, members,
              is_on_host ? " in host memory" : "", info.reason);
    status = ferry_team_destroy(coll->scratch);
    coll->scratch = NULL;
    return status == FERRY_OK && members == 1 ? ferry_fail(FERRY_ERR_UNSUPPORTED, "%s", info.reason) : status;
}

/* `avoiders` says by rank who avoids peer access. */
static bool is_mapping_avoided(const ferry_coll *coll, uint32_t members, const bool *avoiders)
{
    for (uint32_t member = 0; member < members && members > 1; member++)
        if (avoiders[coll->island_ranks[member]])
            return true;
    return false;
}

static int try_scopes(ferry_coll *coll, const bool *avoiders)
{
    int status = FERRY_OK;
    uint32_t tried = 0;
    for (enum scope scope = ALL_RANKS; scope <= OWN_RANK && status == FERRY_OK && !coll->scratch; scope++) {
        const uint32_t members = list_ranks(coll, scope);
        const bool is_avoided = is_mapping_avoided(coll, members, avoiders);
        if (members > 0 && members != tried && !is_avoided)
            status = try_team(coll, members, false);
        tried = members > 0 ? members : tried;
        if (status != FERRY_OK || coll->scratch || scope != OWN_NODE || members == 1)
            continue;
        /* The memory of CPU ranks was on the host in that try too. */
        if (is_avoided || ferry_coll_is_on_gpu(coll))
            status = try_team(coll, members, true);
        /* A far mapping is better than none. If FERRY_P2P_LEVEL forbids it, the team is not mapped. */
        if (status == FERRY_OK && !coll->scratch && is_avoided)
            status = try_team(coll, members, false);
    }
    return status;
}

static int make_scratch(ferry_coll *coll)
{
    const bool avoids = ferry_island_avoids_peer_access(coll, list_ranks(coll, OWN_NODE));
    bool *avoiders = calloc(coll->dev.size, sizeof(*avoiders));
    int status = ferry_coll_agree(coll->comm, avoiders ? FERRY_OK : ferry_fail_memory("collectives"), &avoids,
                                  avoiders, sizeof(avoids));
    if (status == FERRY_OK && avoiders)
        status = try_scopes(coll, avoiders);
    free(avoiders);
    if (status != FERRY_OK)
        return status;
    coll->dev.scratch = ferry_team_port_of(coll->scratch);
    return ferry_island_place_local(coll);
}

/* `coords` comes with each island's first rank in place of its number. `sizes` has a zero for each rank. */
static void number_islands(ferry_coll *coll, uint32_t *sizes)
{
    struct ferry_dev_comm *dev = &coll->dev;
    for (uint32_t rank = 0; rank < dev->size; rank++) {
        struct ferry_island_coords *coords = &coll->coords[rank];
        coords->island = coords->member == 0 ? dev->islands++ : coll->coords[coords->island].island;
        sizes[coords->island]++;
        coll->host_islands += coords->member == 0 && coords->is_on_host;
    }
    dev->island = coll->coords[dev->rank].island;
    dev->owners = FERRY_MAX_ISLAND;
    for (uint32_t island = 0; island < dev->islands; island++) {
        dev->owners = MIN(sizes[island], dev->owners);
        coll->largest_island = MAX(sizes[island], coll->largest_island);
    }
}

int ferry_islands_form(ferry_coll *coll)
{
    int status = make_scratch(coll);
    const struct ferry_island_coords coords = {(uint32_t)coll->island_ranks[0], coll->dev.scratch.member,
                                               coll->dev.is_on_host};
    uint32_t *sizes = calloc(coll->dev.size, sizeof(*sizes));
    coll->coords = calloc(coll->dev.size, sizeof(*coll->coords));
    if (status == FERRY_OK && (!sizes || !coll->coords))
        status = ferry_fail_memory("collectives");
    status = ferry_coll_agree(coll->comm, status, &coords, coll->coords, sizeof(coords));
    if (status == FERRY_OK && sizes && coll->coords)
        number_islands(coll, sizes);
    free(sizes);
    return status;
}

/* A kernel touches them only once it has had every member's header, so after all have been here. */
int ferry_island_take_scratch_bufs(ferry_coll *coll)
{
    if (coll->has_scratch_bufs)
        return FERRY_OK;
    const int status = ferry_team_extend(coll->scratch);
    coll->has_scratch_bufs = status == FERRY_OK;
    if (status == FERRY_OK || status == FERRY_ERR_PEER_GONE || status == FERRY_ERR_ABORTED)
        return status;
    /* With this status, the other ranks are told. */
    return ferry_fail(status == FERRY_ERR_TIMEOUT ? status : FERRY_ERR_MEMORY,
                      "the first large call takes %u MiB of scratch memory on each rank: %s",
                      (unsigned)ferry_divide_up(coll->scratch_bufs_bytes, 1 << 20), ferry_last_error());
}
