/*
 * Chooses the pairs to check. Every rank goes through the same list and keeps its own pairs, so no two can
 * wait for each other in a cycle. Consecutive pairs mostly have no rank in common, and so run at the same
 * time.
 */
#include <stdlib.h>

#include "harness/launch.h"
#include "tools/check/check.h"

struct group {
    int *ranks;
    int size;
};

static void add_pair(struct check *check, int a, int b)
{
    if (a == check->rank || b == check->rank)
        check->peers[check->peer_count++].rank = a == check->rank ? b : a;
}

/* The links of a ring, each from a member to the next. Two members have just one. */
static int ring_links(int members)
{
    return members > 2 ? members : members - 1;
}

static void add_all_pairs(struct check *check, struct group group)
{
    for (int round = 0; round < group.size; round++)
        for (int a = 0; a < group.size; a++) {
            const int b = (round + group.size - a) % group.size;
            if (a < b)
                add_pair(check, group.ranks[a], group.ranks[b]);
        }
}

static void add_ring(struct check *check, struct group group)
{
    for (int parity = 0; parity < 2; parity++)
        for (int a = parity; a < ring_links(group.size); a += 2)
            add_pair(check, group.ranks[a], group.ranks[(a + 1) % group.size]);
}

/* Every rank of either node takes part, and so does every NIC in use. */
static void add_neighbours(struct check *check, struct group here, struct group next)
{
    for (int i = 0; i < here.size || i < next.size; i++)
        add_pair(check, here.ranks[i % here.size], next.ranks[i % next.size]);
}

static void add_by_nodes(struct check *check)
{
    struct group *nodes = harness_alloc((size_t)check->size, sizeof(*nodes));
    int count = 0;
    for (int rank = 0; rank < check->size; rank++) {
        const ferry_rank_info *info = &check->ranks[rank];
        struct group *node = &nodes[info->node];
        if (!node->ranks) {
            node->ranks = harness_alloc((size_t)info->local_size, sizeof(int));
            count++;
        }
        node->ranks[node->size++] = rank;
    }
    const struct group own = nodes[check->ranks[check->rank].node];
    (own.size <= MOST_FOR_ALL_PAIRS ? add_all_pairs : add_ring)(check, own);
    for (int parity = 0; parity < 2; parity++)
        for (int node = parity; node < ring_links(count); node += 2)
            add_neighbours(check, nodes[node], nodes[(node + 1) % count]);
    for (int node = 0; node < count; node++)
        free(nodes[node].ranks);
    free(nodes);
}

void schedule_pairs(struct check *check)
{
    int ranks[MOST_FOR_ALL_PAIRS];
    for (int rank = 0; rank < MOST_FOR_ALL_PAIRS; rank++)
        ranks[rank] = rank;
    check->peers = harness_alloc((size_t)check->size, sizeof(*check->peers));
    if (check->size == 1)
        add_pair(check, 0, 0);
    else if (check->size <= MOST_FOR_ALL_PAIRS)
        add_all_pairs(check, (struct group){ranks, check->size});
    else
        add_by_nodes(check);
}

const char *schedule_describe(const struct check *check)
{
    if (check->size <= MOST_FOR_ALL_PAIRS)
        return check->size == 1 ? "the one rank with itself" : "every pair of ranks";
    return "every pair within a node (a ring, on a node of over 32 ranks), and each rank with its "
           "counterparts on the nodes before and after its own";
}
