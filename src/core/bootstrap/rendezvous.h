/* How ranks find rank 0 at start-up when the caller has no allgather of its own. */
#ifndef FERRY_CORE_BOOTSTRAP_RENDEZVOUS_H
#define FERRY_CORE_BOOTSTRAP_RENDEZVOUS_H

#include "core/bootstrap/oob.h"

struct ferry_rendezvous {
    struct ferry_identity self;
    struct ferry_address address;           /* of rank 0, unless there is an id */
    struct ferry_address_list id_addresses; /* of rank 0, if there is */
    struct ferry_address_list listen_on;    /* for rank 0, unless it has listeners already */
    struct ferry_listeners listeners;
    struct ferry_token abort_key; /* an id's key, without FERRY_SECRET; or zero */
    bool has_bootstrap_root;      /* `id_addresses` are the bootstrap root's, not yet rank 0's */

    /* Unless it is empty, rank 0 is at one of these, on a port that follows from the job's name. */
    struct ferry_address_list hosts;
    unsigned probed_ports;       /* that rank 0 has found in use by something else */
    struct ferry_token job_name; /* no secret: rank 0's hello shows it to anyone */
    char key_advice[220];        /* the cure for a wrong key, if it is not just FERRY_SECRET */
};

/* For every job that is given an address, which its ranks may spell differently. */
#define FERRY_ANY_JOB_NAME ferry_token_of_text("a job with an address")

int ferry_check_rank(int rank, int size);

/* Fails if the id is NULL or damaged. */
int ferry_id_check(const ferry_id *id);

/* These fill in a rendezvous from an address, from an id, or from a launcher's environment. */
int ferry_rendezvous_at(const char *address, const char *secret, int rank, int size,
                        const ferry_options *options, struct ferry_rendezvous *rendezvous);
int ferry_rendezvous_of_id(const ferry_id *id, int rank, int size, struct ferry_rendezvous *rendezvous);
int ferry_rendezvous_of_launcher(const ferry_options *options, struct ferry_rendezvous *rendezvous);

/* Fills in `address` and `listen_on` from "host:port". */
int ferry_rendezvous_resolve(const char *address, const ferry_options *options, uint64_t deadline,
                             struct ferry_rendezvous *rendezvous);

/* In ports.c, for rank 0, and for other ranks that have `hosts`. Both set the port of `address`. */
int ferry_rendezvous_listen(struct ferry_rendezvous *rendezvous, struct ferry_listeners *listeners);
int ferry_rendezvous_find(struct ferry_rendezvous *rendezvous, uint64_t deadline);

/* Also in ports.c: whether a rank 0 of the job's name listens at `address`. Takes up to a second. */
bool ferry_rendezvous_has_rank_0(const struct ferry_rendezvous *rendezvous);

/* Opens temporary control sockets that know only rank 0's address, and so serve only for allgathers. */
int ferry_rendezvous_open(struct ferry_rendezvous *rendezvous, uint64_t timeout_ns, uint64_t keepalive_ns,
                          struct ferry_oob **oob);

/* Returns `status`. If rank 0 has refused this rank's key, it adds the cure to the reason. */
int ferry_rendezvous_explain(const struct ferry_rendezvous *rendezvous, int status);

/* After an exit, rank 0 first waits a moment for late ranks, which would otherwise wait for it. */
void ferry_rendezvous_close(struct ferry_oob *oob, int status);

/* The first collective call. In a large job every rank listens, since results are forwarded down a tree. */
int ferry_rendezvous_prepare_tree(const struct ferry_rendezvous *rendezvous, const char *interface,
                                  struct ferry_oob *oob);

/* In root.c. `addresses` gets where the root listens. */
int ferry_bootstrap_root_start(struct ferry_token key, const ferry_options *options,
                               struct ferry_address_list *addresses);

/* Replaces the root's addresses in the rendezvous with rank 0's. On rank 0 it also opens the listeners. */
int ferry_bootstrap_root_ask(struct ferry_rendezvous *rendezvous, const ferry_options *options);

#endif
