/* Reliable connections, and what their ends tell each other. */
#ifndef FERRY_TRANSPORT_NET_VERBS_QUEUE_PAIR_H
#define FERRY_TRANSPORT_NET_VERBS_QUEUE_PAIR_H

#include "transport/net/verbs/nic.h"

/* Both blobs of the handshake are this. */
struct ferry_verbs_conn_info {
    struct ferry_verbs_port port;
    uint32_t queue_pair, first_psn;
    uint64_t scratch;
    uint32_t scratch_key;
    uint8_t max_reads; /* that this end serves at once */
    uint8_t has_gpu;   /* it may register GPU memory */
};

/* For `depth` requests; with 0, a passive endpoint's. `inline_bytes` gets the room that the NIC grants. */
int ferry_verbs_create_qp(const struct ferry_verbs_nic *nic, struct ibv_cq *cq, uint32_t depth,
                          struct ibv_qp **qp, uint32_t *inline_bytes);

/* Makes the queue pair ready to receive and to send. Returns the GID family that it uses, or a failure. */
int ferry_verbs_connect_qp(const struct ferry_verbs_nic *nic, struct ibv_qp *qp, uint32_t first_psn,
                           const struct ferry_verbs_conn_info *remote, int peer);

/* Afterwards the NIC does nothing more for the queue pair. */
void ferry_verbs_halt_qp(struct ibv_qp *qp);

/* The first packet number is new each time, so that an old connection's packets are dropped. */
void ferry_verbs_write_conn_info(const struct ferry_verbs_nic *nic, const struct ibv_qp *qp,
                                 struct ferry_verbs_conn_info *info);
int ferry_verbs_read_conn_info(const struct ferry_blob *blob, int peer, struct ferry_verbs_conn_info *info);

/* "from mlx5_0 port 1, GID 3 (...), to rank 2 at mlx5_1 port 1, GID 3 (...)" */
void ferry_verbs_show_path(const struct ferry_verbs_port *own, const struct ferry_verbs_port *remote,
                           int peer, int family, char *text, size_t capacity);

enum { FERRY_PATH_BYTES = 256 };

#endif
