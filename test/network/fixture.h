/* A rank of a job whose ranks put to each other over a network. */
#ifndef FERRY_TEST_NETWORK_FIXTURE_H
#define FERRY_TEST_NETWORK_FIXTURE_H

#include "test/startup/nodes.h"

enum { SMALL = 4096, LARGE = 32 << 20, BRIEF_MS = 300 };

struct end {
    int rank;
    ferry_comm *comm;
    unsigned char *memory; /* a source, and then a destination, of LARGE bytes each */
    ferry_region *region;
};

struct end join(int rank);
void leave(const struct end *end);

/* As join(), under nodes_run(). The second gives the data a wire of its own. */
struct end join_on_node(int rank);
struct end join_with_data_wire(int rank);

ferry_channel *open_to(const struct end *end, int peer);
int send_to(const struct end *end, ferry_channel *channel, uint64_t offset, uint64_t bytes);
void exchange(const struct end *end, ferry_channel *channel, int peer);

/* Starts a put that cannot land for now. */
ferry_ticket send_in_vain(const struct end *end, ferry_channel *channel);

/* Every rank calls it. */
pid_t process_of(int rank, int wanted);

#endif
