/* The fixture of the network tests: a rank with one region, from and to which it puts over a network. */
#ifndef FERRY_TEST_NETWORK_FIXTURE_H
#define FERRY_TEST_NETWORK_FIXTURE_H

#include "test/startup/nodes.h"

enum { SMALL = 4096, LARGE = 32 << 20, BRIEF_MS = 300 };

struct rank_state {
    int rank;
    ferry_comm *comm;
    unsigned char *memory; /* a source, and then a destination, of LARGE bytes each */
    ferry_region *region;
};

struct rank_state join(int rank);
void leave(const struct rank_state *self);

/* As join(), under nodes_run(). The second gives the data a link of its own. */
struct rank_state join_on_node(int rank);
struct rank_state join_with_data_link(int rank);

ferry_channel *open_to(const struct rank_state *self, int peer);
int send_to(const struct rank_state *self, ferry_channel *channel, uint64_t offset, uint64_t bytes);
void exchange(const struct rank_state *self, ferry_channel *channel, int peer);

/* Starts a put that cannot arrive for now, and checks that its flush times out. */
ferry_ticket start_stalled_put(const struct rank_state *self, ferry_channel *channel);

#endif
