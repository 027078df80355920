/* The poster's end of a connection: set-up (link.c), building chains (chain.c) and posting them
 * (data_path.c). */
#ifndef FERRY_TRANSPORT_NET_VERBS_LINK_H
#define FERRY_TRANSPORT_NET_VERBS_LINK_H

#include "transport/net/verbs/queue_pair.h"
#include "transport/net/verbs/ranges.h"

enum { FERRY_CHAIN_REQUESTS = 128, FERRY_MAX_CHAINS = 64 };

/* A chain: work requests that are posted with one doorbell. Only the last one reports its completion. */
struct ferry_verbs_chain {
    struct ferry_op_queue ops; /* those whose last request is in the chain */
    uint32_t requests;
};

struct ferry_verbs_request {
    struct ibv_send_wr work;
    struct ibv_sge piece;
};

/* An address, with the local or remote key of its memory. */
struct ferry_verbs_addr {
    uint64_t address;
    uint32_t key;
};

struct ferry_verbs_link {
    struct ferry_link link;
    struct ibv_qp *qp;
    struct ibv_cq *cq;

    /* Ops that are in no chain yet. */
    struct ferry_op_queue waiting;
    uint32_t waiting_count;           /* each piece of a run counts */
    uint64_t taken;                   /* the bytes or pieces of the first op that are in chains already */
    uint64_t bytes_taken, bytes_done; /* an op's `mark` is `bytes_taken` after its submit */

    /* The send queue. */
    uint32_t depth, credits;
    uint32_t reserve; /* for the flushes at the end of a chain */
    uint32_t max_bytes, inline_bytes;
    uint64_t chains_made, chains_done;
    uint64_t drain_deadline;      /* after a failure */
    struct ibv_send_wr *unposted; /* what the NIC has not yet taken of the newest chain */

    /* What may not have arrived yet. */
    uint32_t hazards;
    uint64_t gets_end; /* the value of `chains_done` at which every get is complete */
    struct ferry_verbs_addr remote_gpu_addr, local_gpu_addr; /* last written, so a flush reads them */
    struct ferry_verbs_ranges written;

    /* Without inline room, a value stays in this ring of `depth` words until it has been sent. */
    uint64_t *values;
    struct ibv_mr *values_mr;
    uint32_t next_value;

    struct ferry_verbs_nic *nic;
    struct ferry_verbs_link *next, **place;
    int peer;
    bool loops_back, peer_has_gpu, avoids_fences;
    struct ferry_verbs_conn_info conn_info;
    uint64_t remote_scratch;
    uint32_t remote_scratch_key;
    char path[FERRY_PATH_BYTES];

    struct ferry_verbs_chain chains[FERRY_MAX_CHAINS];
    struct ferry_verbs_request requests[]; /* of the newest chain, linked in order */
};

int ferry_verbs_connect(void *state, const struct ferry_locality *here, const struct ferry_locality *there,
                        struct ferry_link **link);
int ferry_verbs_establish(struct ferry_link *link, const struct ferry_blob *reply,
                          const struct ferry_wait_limit *limit);
void ferry_verbs_disconnect(struct ferry_link *link);
void ferry_verbs_stop(void *state);

int ferry_verbs_accept(void *state, int peer, const struct ferry_blob *request, struct ferry_blob *reply,
                       void **passive_ep);
void ferry_verbs_dismiss(void *state, void *passive_ep, bool by_force);

/* Turns waiting ops into at most `room` requests, which is more than the reserve. There may be none. */
void ferry_verbs_make_chain(struct ferry_verbs_link *verbs, uint32_t room, struct ferry_verbs_chain *chain);

int ferry_verbs_submit(struct ferry_link *link, struct ferry_op *op);
bool ferry_verbs_progress(struct ferry_link *link, struct ferry_op_queue *completed);
void ferry_verbs_abort_link(struct ferry_link *link);

/* Sets the error for a failed completion, and returns its status. */
int ferry_verbs_fail_request(const struct ferry_verbs_link *verbs, const struct ibv_wc *completion);

#endif
