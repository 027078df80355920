/* UCP endpoints, and the messages and RMA that go over them. */
#include "base/shortage.h"
#include "transport/net/ucx/worker.h"

/* UCX calls it from its progress. */
static void on_error(void *argument, ucp_ep_h handle, ucs_status_t status)
{
    struct ferry_am_ep *ep = argument;
    (void)handle;
    ferry_ucx_set_error(status, "the connection to rank %d over %s has failed", ep->rank, ep->ctx->nic);
    ferry_am_ep_fail(ep, FERRY_ERR_PEER_GONE);
}

int ferry_ucx_open_ep(struct ferry_am_ep *ep)
{
    const ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                                  UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                                  UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                    .address = ep->address,
                                    .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                    .err_handler = {on_error, ep}};
    const ucs_status_t status = ferry_ucp.ep_create(((struct ferry_ucx_worker *)ep->ctx)->handle, &params,
                                                    &((struct ferry_ucx_ep *)ep)->handle);
    return status == UCS_OK
               ? FERRY_OK
               : ferry_ucx_fail(status, "cannot reach rank %d over %s (FERRY_NIC chooses the device)",
                                ep->rank, ep->ctx->nic);
}

/* By force, which needs no peer. Whatever had to arrive has been flushed. */
void ferry_ucx_close_ep(struct ferry_am_ep *ep)
{
    const struct ferry_ucx_ep *own = (struct ferry_ucx_ep *)ep;
    const ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                        .flags = UCP_EP_CLOSE_FLAG_FORCE};
    void *request = ferry_ucp.ep_close_nbx(own->handle, &params);
    if (UCS_PTR_IS_PTR(request))
        ferry_ucp.request_free(request);
    if (own->connecting)
        ferry_ucp.request_free(own->connecting);
}

/* ---- Requests ---- */

static int status_of(ucs_status_t status)
{
    return status == UCS_OK ? FERRY_OK : ferry_ucx_fail(status, "UCX says");
}

static int status_of_call(ucs_status_ptr_t result)
{
    return UCS_PTR_IS_PTR(result) ? FERRY_IN_FLIGHT : status_of(UCS_PTR_STATUS(result));
}

static void complete(void *ucp_request, ucs_status_t status, void *request)
{
    ferry_am_complete(request, status_of(status));
    ferry_ucp.request_free(ucp_request);
}

static void free_header(void *ucp_request, ucs_status_t status, void *header)
{
    (void)status;
    ferry_emergency_free(header);
    ferry_ucp.request_free(ucp_request);
}

static ucp_request_param_t params_for(ucp_send_nbx_callback_t callback, void *argument, bool is_on_gpu)
{
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                                                 UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                 .cb.send = callback,
                                 .user_data = argument,
                                 .memory_type = is_on_gpu ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST};
}

/* ---- Messages ---- */

/*
 * An endpoint's first message makes UCX send a handshake. UCX fails an assertion if it has had to queue that,
 * and the peer has died by the time it is written. So the message waits until TCP has connected.
 */
static bool is_connected(struct ferry_ucx_ep *own)
{
    static const ucp_request_param_t plain = {.op_attr_mask = 0};
    if (own->is_connected)
        return true;
    void *flush = own->connecting ? own->connecting : ferry_ucp.ep_flush_nbx(own->handle, &plain);
    const ucs_status_t status =
        UCS_PTR_IS_PTR(flush) ? ferry_ucp.request_check_status(flush) : UCS_PTR_STATUS(flush);
    own->connecting = status == UCS_INPROGRESS ? flush : NULL;
    if (UCS_PTR_IS_PTR(flush) && !own->connecting)
        ferry_ucp.request_free(flush);
    if (UCS_STATUS_IS_ERR(status))
        on_error(own, own->handle, status);
    own->is_connected = status == UCS_OK;
    return own->is_connected;
}

/* With the reply flag, UCX pairs the two endpoints, and drops a message whose receiver has closed its own. */
int ferry_ucx_send(struct ferry_am_ep *ep, const struct ferry_am_header *header,
                   struct ferry_am_segment payload, struct ferry_am_request *request)
{
    struct ferry_ucx_ep *own = (struct ferry_ucx_ep *)ep;
    struct ferry_am_header *copy = request ? NULL : ferry_emergency_alloc(sizeof(*copy));
    if (request ? !is_connected(own) : !copy)
        return FERRY_AGAIN;
    if (copy)
        *copy = *header;
    ucp_request_param_t params =
        copy ? params_for(free_header, copy, false) : params_for(complete, request, false);
    params.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    params.flags = UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_REPLY;
    void *result = ferry_ucp.am_send_nbx(own->handle, FERRY_UCX_AM_ID, copy ? copy : header, sizeof(*header),
                                         payload.local, payload.bytes, &params);
    if (copy && !UCS_PTR_IS_PTR(result))
        ferry_emergency_free(copy);
    return status_of_call(result);
}

/* ---- RMA. A put's completion says only that its source has been read, so a flush follows. ---- */

int ferry_ucx_rma(struct ferry_am_ep *ep, const struct ferry_am_rma *rma, struct ferry_am_request *request)
{
    ucp_ep_h handle = ((struct ferry_ucx_ep *)ep)->handle;
    const struct ferry_am_segment *segment = &rma->segments[0];
    ucp_request_param_t params = params_for(complete, request, rma->is_on_gpu);
    if (rma->kind == FERRY_RMA_FLUSH) {
        params.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
        return status_of_call(ferry_ucp.ep_flush_nbx(handle, &params));
    }
    ucp_rkey_h rkey = rma->rkey->uses[ep->ctx->side].handle;
    const ucs_status_t status = rkey ? UCS_OK : ferry_ucp.ep_rkey_unpack(handle, rma->rkey->packed, &rkey);
    if (status != UCS_OK)
        return status_of(status);
    rma->rkey->uses[ep->ctx->side].handle = rkey;
    params.op_attr_mask |= segment->local_handle ? UCP_OP_ATTR_FIELD_MEMH : 0;
    params.memh = segment->local_handle;
    if (rma->kind == FERRY_RMA_GET)
        return status_of_call(
            ferry_ucp.get_nbx(handle, segment->local, segment->bytes, segment->remote, rkey, &params));
    if (rma->kind == FERRY_RMA_PUT)
        return status_of_call(
            ferry_ucp.put_nbx(handle, segment->local, segment->bytes, segment->remote, rkey, &params));
    params.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    params.datatype = ucp_dt_make_contig(sizeof(uint64_t));
    return status_of_call(ferry_ucp.atomic_op_nbx(handle, UCP_ATOMIC_OP_ADD, segment->local, 1,
                                                  segment->remote, rkey, &params));
}
