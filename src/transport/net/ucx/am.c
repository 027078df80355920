#include "transport/net/ucx/am.h"

#include <string.h>

#include "base/shortage.h"

enum { OUTBOX = FERRY_GRANT + 1, OLDEST_DEBT = 8 };

struct reply {
    struct ferry_ucx_letter letter;
    uint64_t word;
};

/* ---- Sending ---- */

static void free_reply(void *request, ucs_status_t status, void *reply)
{
    (void)status;
    ferry_emergency_free(reply);
    ferry_ucp.request_free(request);
}

/* Naming the endpoint for a reply also makes the receiver drop the message once its end is closed. */
static ucs_status_ptr_t post(ucp_ep_h endpoint, const struct ferry_ucx_letter *letter, const void *data,
                             size_t bytes, struct reply *to_free)
{
    const ucp_request_param_t params = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE |
                        (to_free ? UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA : 0),
        .flags = UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_REPLY,
        .cb.send = free_reply,
        .user_data = to_free,
        .memory_type = UCS_MEMORY_TYPE_HOST};
    return ferry_ucp.am_send_nbx(endpoint, FERRY_UCX_MESSAGE_ID, letter, sizeof(*letter), data, bytes,
                                 &params);
}

void ferry_ucx_outbox_open(struct ferry_ucx_post_office *office, struct ferry_ucx_outbox *outbox,
                           struct ferry_token key)
{
    outbox->addressee = (struct ferry_addressee){.key = key, .kind = OUTBOX};
    outbox->count = outbox->awaited = 0;
    outbox->is_refused = false;
    ferry_directory_list(&office->directory, &outbox->addressee);
}

ucs_status_ptr_t ferry_ucx_mail_send(struct ferry_ucx_outbox *outbox, struct ferry_ucx_letter letter,
                                     char *local, ucp_ep_h endpoint)
{
    const bool gets = letter.kind == FERRY_UCX_GET;
    struct ferry_ucx_sent *sent = &outbox->sent[outbox->count];
    letter.index = (uint16_t)outbox->count++;
    letter.outbox = outbox->addressee.key;
    *sent = (struct ferry_ucx_sent){letter, gets ? local : NULL};
    outbox->awaited++;
    return post(endpoint, &sent->letter, local, gets ? 0 : letter.bytes, NULL);
}

/* ---- Answering ---- */

/* If it cannot be sent, the endpoint's failure or the poster's deadline tells. Only a get's has `data`. */
static void answer(struct ferry_ucx_letter letter, const void *data, ucp_ep_h endpoint)
{
    const size_t bytes = data ? letter.bytes : 0;
    struct reply *reply = ferry_emergency_alloc(sizeof(*reply));
    if (!reply)
        return;
    reply->letter = letter;
    if (data && ferry_is_word(data, bytes)) {
        reply->word = __atomic_load_n((const uint64_t *)data, __ATOMIC_ACQUIRE); /* [word] */
        data = &reply->word;
    }
    void *request = post(endpoint, &reply->letter, data, bytes, reply);
    if (!UCS_PTR_IS_PTR(request))
        ferry_emergency_free(reply);
}

void ferry_ucx_mail_settle(struct ferry_ucx_debt *debt, bool is_idle)
{
    if (debt->letters == 0 || (!is_idle && ++debt->age < OLDEST_DEBT))
        return;
    const struct ferry_ucx_debt due = *debt;
    debt->letters = 0;
    answer((struct ferry_ucx_letter){.kind = FERRY_UCX_RECEIPT, .bytes = due.letters, .outbox = due.outbox},
           NULL, due.endpoint);
}

static void owe(struct ferry_ucx_debt *debt, struct ferry_token outbox, ucp_ep_h endpoint)
{
    if (!ferry_token_equal(debt->outbox, outbox) || debt->endpoint != endpoint)
        ferry_ucx_mail_settle(debt, true);
    *debt = (struct ferry_ucx_debt){endpoint, outbox, debt->letters + 1, 0};
}

/* ---- Receiving. What returns a bool says whether the letter was sound. ---- */

static bool carry_out(struct ferry_ucx_post_office *office, struct ferry_ucx_letter letter, const void *data,
                      size_t bytes, ucp_ep_h endpoint)
{
    const bool gets = letter.kind == FERRY_UCX_GET;
    if (bytes != (gets ? 0 : letter.bytes))
        return false;
    if (letter.kind == FERRY_UCX_PARCEL) {
        if (!ferry_parcel_unpack(&office->directory, data, bytes))
            return false;
        owe(&office->debt, letter.outbox, endpoint);
        return true;
    }
    char *memory = ferry_grant_reach(ferry_directory_find(&office->directory, letter.key, FERRY_GRANT),
                                     letter.remote, letter.bytes, !gets);
    if (memory && gets) {
        letter.kind = FERRY_UCX_DATA;
        answer(letter, memory, endpoint);
    } else if (memory) {
        ferry_land(memory, data, bytes);
        owe(&office->debt, letter.outbox, endpoint);
    }
    return memory != NULL;
}

static bool take_reply(struct ferry_ucx_post_office *office, const struct ferry_ucx_letter *reply,
                       const void *data, size_t bytes)
{
    struct ferry_ucx_outbox *outbox = ferry_directory_find(&office->directory, reply->outbox, OUTBOX);
    const uint32_t letters = reply->kind == FERRY_UCX_RECEIPT ? reply->bytes : 1;
    if (!outbox || reply->kind > FERRY_UCX_REFUSAL || letters > outbox->awaited)
        return false;
    if (reply->kind == FERRY_UCX_DATA) {
        struct ferry_ucx_sent *get = reply->index < outbox->count ? &outbox->sent[reply->index] : NULL;
        if (!get || !get->lands_at || bytes != get->letter.bytes)
            return false;
        ferry_land(get->lands_at, data, bytes);
        get->lands_at = NULL;
    }
    outbox->is_refused |= reply->kind == FERRY_UCX_REFUSAL;
    outbox->awaited -= letters;
    return true;
}

static bool open_letter(struct ferry_ucx_post_office *office, const void *header, const void *data,
                        size_t bytes, ucp_ep_h endpoint)
{
    struct ferry_ucx_letter letter;
    memcpy(&letter, header, sizeof(letter));
    if (letter.kind > FERRY_UCX_PARCEL)
        return take_reply(office, &letter, data, bytes);
    if (carry_out(office, letter, data, bytes, endpoint))
        return true;
    answer((struct ferry_ucx_letter){.kind = FERRY_UCX_REFUSAL, .outbox = letter.outbox}, NULL, endpoint);
    return false;
}

static ucs_status_t receive(void *argument, const void *header, size_t header_bytes, void *data, size_t bytes,
                            const ucp_am_recv_param_t *details)
{
    struct ferry_ucx_post_office *office = argument;
    const bool is_letter = header_bytes == sizeof(struct ferry_ucx_letter) &&
                           !(details->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) &&
                           details->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP;
    if ((!is_letter || !open_letter(office, header, data, bytes, details->reply_ep)) &&
        office->refused++ == 0)
        ferry_log(FERRY_LOG_WARN,
                  "refusing messages over UCX that are malformed, or have no key to the memory");
    return UCS_OK;
}

ucs_status_t ferry_ucx_mail_expect(ucp_worker_h worker, struct ferry_ucx_post_office *office)
{
    const ucp_am_handler_param_t params = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = FERRY_UCX_MESSAGE_ID,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = receive,
        .arg = office};
    return ferry_ucp.worker_set_am_recv_handler(worker, &params);
}
