/* Where ranks meet at start-up when the caller has no allgather of its own. */
#ifndef FERRY_CORE_BOOTSTRAP_RENDEZVOUS_H
#define FERRY_CORE_BOOTSTRAP_RENDEZVOUS_H

#include "core/bootstrap/oob.h"

enum { FERRY_MAX_RANKS = 16384 };

struct ferry_rendezvous {
    struct ferry_identity self;
    struct ferry_address address;   /* of rank 0 */
    struct ferry_address listen_on; /* for rank 0, unless it has a listener already */
    int listener;                   /* or -1 */
    struct ferry_token abort_key;   /* without FERRY_SECRET; or zero */
    bool has_bootstrap_root;        /* `address` is still that of the id's maker */
};

int ferry_check_rank(int rank, int size);

/* Each of these finds out the place in its own way. */
int ferry_rendezvous_at(const char *address, const char *secret, int rank, int size,
                        const ferry_options *options, struct ferry_rendezvous *rendezvous);
int ferry_rendezvous_of_id(const ferry_id *id, int rank, int size, struct ferry_rendezvous *rendezvous);
int ferry_rendezvous_of_launcher(const ferry_options *options, struct ferry_rendezvous *rendezvous);

/* A OOB layer in which everyone dials rank 0: good for ferry_oob_allgather() and nothing else. */
int ferry_rendezvous_open(const struct ferry_rendezvous *rendezvous, uint64_t timeout_ns,
                          uint64_t keepalive_ns, struct ferry_oob **oob);

/* Ends it. After a loss, rank 0 stays a moment for latecomers, who would otherwise wait for it. */
void ferry_rendezvous_close(struct ferry_oob *oob, int status);

/* Collective, and first. In a large job the ranks listen too, since they hand the results on. */
int ferry_rendezvous_prepare_tree(const struct ferry_rendezvous *rendezvous, const char *interface,
                                  struct ferry_oob *oob);

#endif
