/* Tests which pairs of ranks ferry-check chooses, in jobs too large to start here. */
#include <stdlib.h>

#include "test/support/check.h"
#include "tools/check/check.h"

enum { MAX_RANKS = 256 };

static ferry_rank_info ranks[MAX_RANKS];
static struct check checks[MAX_RANKS];
static bool is_paired[MAX_RANKS][MAX_RANKS];

/* Ranks are assigned to the nodes in turn, so the nodes may differ in size. */
static void schedule(int size, int nodes)
{
    for (int rank = 0; rank < size; rank++)
        ranks[rank] = (ferry_rank_info){.node = rank % nodes,
                                        .local_rank = rank / nodes,
                                        .local_size = size / nodes + (rank % nodes < size % nodes)};
    for (int rank = 0; rank < size; rank++) {
        checks[rank] = (struct check){.rank = rank, .size = size, .ranks = ranks};
        schedule_pairs(&checks[rank]);
        for (int other = 0; other < size; other++)
            is_paired[rank][other] = false;
    }
}

static int next_peer(int rank, const int *done)
{
    return done[rank] < checks[rank].peer_count ? checks[rank].peers[done[rank]].rank : -1;
}

/* A pair runs when each rank is the other's next peer. No rank may be left waiting. Returns the number of
 * pairs. */
static int simulate(int size, int nodes)
{
    int done[MAX_RANKS] = {0};
    int pairs = 0;
    schedule(size, nodes);
    for (int before = -1; before < pairs;) {
        before = pairs;
        for (int rank = 0; rank < size; rank++) {
            const int peer = next_peer(rank, done);
            if (peer <= rank || next_peer(peer, done) != rank)
                continue;
            CHECK(!is_paired[rank][peer]);
            is_paired[rank][peer] = is_paired[peer][rank] = true;
            done[rank]++;
            done[peer]++;
            pairs++;
        }
    }
    for (int rank = 0; rank < size; rank++) {
        CHECK(done[rank] > 0 && done[rank] == checks[rank].peer_count);
        free(checks[rank].peers);
    }
    return pairs;
}

TEST(a_small_job_has_every_pair)
{
    for (int size = 2; size <= MOST_FOR_ALL_PAIRS; size++)
        CHECK_EQUAL(simulate(size, 2), size * (size - 1) / 2);
}

TEST(a_large_job_covers_every_rank_and_all_neighbouring_nodes)
{
    CHECK_EQUAL(simulate(256, 32), 32 * (28 + 8));
    CHECK_EQUAL(simulate(33, 1), 33);
    for (int size = 33; size <= 100; size++)
        for (int nodes = 2; nodes <= size; nodes++) {
            simulate(size, nodes);
            for (int node = 0; node < nodes; node++)
                CHECK(is_paired[node][(node + 1) % nodes]);
        }
}
