#include "transport/ucx/parcel.h"

#include <string.h>

enum { MESSAGE_ID = 1 };

/* Ahead of each put's bytes. Neither is aligned. */
struct __attribute__((packed)) label {
    uint64_t to;
    uint16_t bytes;
};

bool ferry_ucx_parcel_add(struct ferry_ucx_parcel *parcel, uint64_t to, const void *from, uint64_t bytes)
{
    const struct label label = {to, (uint16_t)bytes};
    if (bytes > FERRY_UCX_SMALL_PUT || sizeof(label) + bytes > sizeof(parcel->data) - parcel->bytes)
        return false;
    memcpy(parcel->data + parcel->bytes, &label, sizeof(label));
    memcpy(parcel->data + parcel->bytes + sizeof(label), from, bytes);
    parcel->bytes += sizeof(label) + bytes;
    return true;
}

ucs_status_ptr_t ferry_ucx_parcel_send(const struct ferry_ucx_parcel *parcel, ucp_ep_h endpoint)
{
    /* Naming the endpoint for a reply makes the target drop it, as it does a put, once that is closed. */
    const ucp_request_param_t params = {.op_attr_mask =
                                            UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                        .flags = UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_REPLY,
                                        .memory_type = UCS_MEMORY_TYPE_HOST};
    return ferry_ucp.am_send_nbx(endpoint, MESSAGE_ID, NULL, 0, parcel->data, parcel->bytes, &params);
}

static void land(struct label label, const unsigned char *from)
{
    uint64_t word;
    if (label.bytes != sizeof(word) || label.to % sizeof(word) != 0) {
        memcpy((void *)(uintptr_t)label.to, from, label.bytes);
        return;
    }
    memcpy(&word, from, sizeof(word));
    __atomic_store_n((uint64_t *)(uintptr_t)label.to, word, __ATOMIC_RELEASE); /* [signal] It may be one. */
}

static ucs_status_t unpack(void *argument, const void *header, size_t header_bytes, void *data, size_t bytes,
                           const ucp_am_recv_param_t *details)
{
    const unsigned char *parcel = data;
    struct label label;
    (void)argument;
    (void)header;
    (void)header_bytes;
    if (details->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV)
        return UCS_ERR_UNSUPPORTED;
    for (size_t at = sizeof(label); at <= bytes; at += label.bytes + sizeof(label)) {
        memcpy(&label, parcel + at - sizeof(label), sizeof(label));
        if (label.bytes <= bytes - at)
            land(label, parcel + at);
    }
    return UCS_OK;
}

ucs_status_t ferry_ucx_parcel_expect(ucp_worker_h worker)
{
    const ucp_am_handler_param_t params = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                         UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                                                         UCP_AM_HANDLER_PARAM_FIELD_CB,
                                           .id = MESSAGE_ID,
                                           .flags = UCP_AM_FLAG_WHOLE_MSG,
                                           .cb = unpack};
    return ferry_ucp.worker_set_am_recv_handler(worker, &params);
}
