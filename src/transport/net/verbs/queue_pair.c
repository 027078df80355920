#include "transport/net/verbs/queue_pair.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"

enum {
    INLINE_BYTES = 64, /* more would make every entry of the send queue longer */
    MAX_READS = 16,
    RETRIES = 6, /* Soft-RoCE takes 7 to mean for ever */
    HOPS = 255,
    RNR_TIMER = 12, /* required, though nothing here needs a receive */
    PACKET_NUMBERS = 1 << 24,
    SUBNET_BYTES = 8,
};

static int initialise(const struct ferry_verbs_nic *nic, struct ibv_qp *qp, bool accepts)
{
    const unsigned adds = nic->limits.atomic_cap == IBV_ATOMIC_NONE ? 0 : IBV_ACCESS_REMOTE_ATOMIC;
    struct ibv_qp_attr attributes = {
        .qp_state = IBV_QPS_INIT,
        .pkey_index = nic->port.pkey_index,
        .port_num = nic->port.number,
        .qp_access_flags = accepts ? IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | adds : 0};
    return ferry_ibv.modify_qp(qp, &attributes,
                               IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
}

int ferry_verbs_create_qp(const struct ferry_verbs_nic *nic, struct ibv_cq *cq, uint32_t depth,
                          struct ibv_qp **qp, uint32_t *inline_bytes)
{
    struct ibv_qp_init_attr attributes;
    /* No query tells how much inline room a NIC has. */
    for (uint32_t room = depth > 0 ? INLINE_BYTES : 0;; room = room > sizeof(uint64_t) ? room / 2 : 0) {
        attributes = (struct ibv_qp_init_attr){.send_cq = cq,
                                               .recv_cq = cq,
                                               .qp_type = IBV_QPT_RC,
                                               .cap = {.max_send_wr = depth > 0 ? depth : 1,
                                                       .max_recv_wr = 1,
                                                       .max_send_sge = 1,
                                                       .max_recv_sge = 1,
                                                       .max_inline_data = room}};
        *qp = ferry_ibv.create_qp(nic->pd, &attributes);
        if (*qp)
            break;
        if (room == 0)
            return ferry_ibv_fail(nic->port.name, "make a queue pair", errno);
    }
    *inline_bytes = attributes.cap.max_inline_data;
    const int error = initialise(nic, *qp, depth == 0);
    return error == 0 ? FERRY_OK : ferry_ibv_fail(nic->port.name, "initialise a queue pair", error);
}

static struct ibv_ah_attr address_of(const struct ferry_verbs_nic *nic, const struct ferry_verbs_port *remote,
                                     int family)
{
    const struct ferry_gid *own = &nic->port.gids[family];
    const struct ferry_gid *remote_gid = &remote->gids[family];
    struct ibv_ah_attr address = {
        .dlid = remote->lid, .sl = (uint8_t)nic->options.ib_service_level, .port_num = nic->port.number};
    if (!nic->port.needs_gid && !remote->needs_gid && memcmp(own->raw, remote_gid->raw, SUBNET_BYTES) == 0)
        return address;
    address.is_global = 1;
    address.grh.sgid_index = own->index;
    address.grh.hop_limit = HOPS;
    address.grh.traffic_class = (uint8_t)nic->options.ib_traffic_class;
    memcpy(address.grh.dgid.raw, remote_gid->raw, sizeof(remote_gid->raw));
    return address;
}

static int make_ready(const struct ferry_verbs_nic *nic, struct ibv_qp *qp, uint32_t first_psn,
                      const struct ferry_verbs_conn_info *remote, int family)
{
    struct ibv_qp_attr receiving = {.qp_state = IBV_QPS_RTR,
                                    .ah_attr = address_of(nic, &remote->port, family),
                                    .path_mtu = (uint8_t)MIN(nic->port.mtu, remote->port.mtu),
                                    .dest_qp_num = remote->queue_pair,
                                    .rq_psn = remote->first_psn,
                                    .max_dest_rd_atomic = (uint8_t)MIN(nic->limits.max_qp_rd_atom, MAX_READS),
                                    .min_rnr_timer = RNR_TIMER};
    struct ibv_qp_attr sending = {.qp_state = IBV_QPS_RTS,
                                  .sq_psn = first_psn,
                                  .max_rd_atomic =
                                      (uint8_t)MIN(nic->limits.max_qp_init_rd_atom, remote->max_reads),
                                  .retry_cnt = RETRIES,
                                  .rnr_retry = RETRIES,
                                  .timeout = (uint8_t)nic->options.ib_timeout};
    const int error =
        ferry_ibv.modify_qp(qp, &receiving,
                            IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (error != 0)
        return error;
    return ferry_ibv.modify_qp(qp, &sending,
                               IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT |
                                   IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT);
}

int ferry_verbs_connect_qp(const struct ferry_verbs_nic *nic, struct ibv_qp *qp, uint32_t first_psn,
                           const struct ferry_verbs_conn_info *remote, int peer)
{
    char path[FERRY_PATH_BYTES];
    const int family = ferry_verbs_match_ports(&nic->port, &remote->port, peer);
    const int error = family < 0 ? 0 : make_ready(nic, qp, first_psn, remote, family);
    if (error == 0)
        return family;
    /* On RoCE this is where the kernel looks for the peer's Ethernet address. */
    ferry_verbs_show_path(&nic->port, &remote->port, peer, family, path, sizeof(path));
    errno = error;
    const int status = ferry_fail_errno("there is no path %s", path);
    return ferry_fail(status, "%s; check the network, FERRY_NIC and FERRY_IB_GID_INDEX", ferry_last_error());
}

void ferry_verbs_halt_qp(struct ibv_qp *qp)
{
    struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_ERR};
    ferry_ibv.modify_qp(qp, &attributes, IBV_QP_STATE);
}

void ferry_verbs_write_conn_info(const struct ferry_verbs_nic *nic, const struct ibv_qp *qp,
                                 struct ferry_verbs_conn_info *info)
{
    memset(info, 0, sizeof(*info)); /* the padding is sent too */
    info->port = nic->port;
    info->queue_pair = qp->qp_num;
    info->first_psn = (uint32_t)(ferry_now_ns() % PACKET_NUMBERS);
    info->scratch = (uintptr_t)nic->scratch;
    info->scratch_key = nic->scratch_mr->rkey;
    info->max_reads = (uint8_t)MIN(nic->limits.max_qp_rd_atom, MAX_READS);
    info->has_gpu = nic->has_dmabuf || nic->has_peermem;
}

int ferry_verbs_read_conn_info(const struct ferry_blob *blob, int peer, struct ferry_verbs_conn_info *info)
{
    memcpy(info, blob->data, sizeof(*info));
    info->port.name[sizeof(info->port.name) - 1] = '\0';
    if (blob->bytes != sizeof(*info) || info->port.max_bytes < sizeof(uint64_t))
        return ferry_fail(FERRY_ERR_REMOTE, "rank %d sent something that is no address of verbs", peer);
    return FERRY_OK;
}

void ferry_verbs_show_path(const struct ferry_verbs_port *own, const struct ferry_verbs_port *remote,
                           int peer, int family, char *text, size_t capacity)
{
    snprintf(text, capacity, "from %s, ", own->name);
    ferry_verbs_show_gid(&own->gids[family], text, capacity);
    ferry_append(text, capacity, ", to rank %d at %s, ", peer, remote->name);
    ferry_verbs_show_gid(&remote->gids[family], text, capacity);
}
