#include "transport/ucx/mail.h"

#include <stdlib.h>
#include <string.h>

enum { MESSAGE_ID = 1, OLDEST_DEBT = 8 };

/* Ahead of each op's bytes in a parcel. Neither is aligned. */
struct __attribute__((packed)) label {
    uint64_t to;
    uint16_t bytes;
    uint8_t adds;
};

struct reply {
    struct ferry_ucx_letter letter;
    uint64_t word;
};

bool ferry_ucx_parcel_add(struct ferry_ucx_parcel *parcel, uint64_t to, const void *from, uint64_t bytes,
                          bool adds)
{
    const struct label label = {to, (uint16_t)bytes, adds};
    if (bytes > FERRY_UCX_SMALL_PUT || sizeof(label) + bytes > sizeof(parcel->data) - parcel->bytes)
        return false;
    memcpy(parcel->data + parcel->bytes, &label, sizeof(label));
    memcpy(parcel->data + parcel->bytes + sizeof(label), from, bytes);
    parcel->bytes += (uint32_t)(sizeof(label) + bytes);
    return true;
}

static void free_reply(void *request, ucs_status_t status, void *reply)
{
    (void)status;
    free(reply);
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
    return ferry_ucp.am_send_nbx(endpoint, MESSAGE_ID, letter, sizeof(*letter), data, bytes, &params);
}

ucs_status_ptr_t ferry_ucx_mail_send(const struct ferry_ucx_letter *letter, ucp_ep_h endpoint)
{
    ++*letter->awaited;
    return post(endpoint, letter, letter->local, letter->kind == FERRY_UCX_GET ? 0 : letter->bytes, NULL);
}

static bool is_word(const void *address, size_t bytes)
{
    return bytes == sizeof(uint64_t) && (uintptr_t)address % sizeof(uint64_t) == 0;
}

static void land(void *to, const void *from, size_t bytes, bool adds)
{
    uint64_t word;
    if (!is_word(to, bytes)) {
        memcpy(to, from, bytes);
        return;
    }
    memcpy(&word, from, sizeof(word));
    if (adds)
        __atomic_fetch_add((uint64_t *)to, word, __ATOMIC_RELEASE); /* [add] */
    else
        __atomic_store_n((uint64_t *)to, word, __ATOMIC_RELEASE); /* [signal] It may be one. */
}

static void unpack(const char *parcel, size_t bytes)
{
    struct label label;
    for (size_t at = sizeof(label); at <= bytes; at += label.bytes + sizeof(label)) {
        memcpy(&label, parcel + at - sizeof(label), sizeof(label));
        if (label.bytes <= bytes - at)
            land((void *)(uintptr_t)label.to, parcel + at, label.bytes, label.adds);
    }
}

/* If it cannot be sent, the endpoint's failure or the poster's deadline tells. */
static void answer(const struct ferry_ucx_letter *letter, uint32_t letters, ucp_ep_h endpoint)
{
    const size_t bytes = letter->kind == FERRY_UCX_GET ? letter->bytes : 0;
    const void *data = letter->remote;
    struct reply *reply = malloc(sizeof(*reply));
    if (!reply)
        return;
    reply->letter = *letter;
    reply->letter.kind = FERRY_UCX_REPLY;
    reply->letter.bytes = letters;
    if (is_word(data, bytes)) {
        reply->word = __atomic_load_n((const uint64_t *)data, __ATOMIC_ACQUIRE); /* [word] */
        data = &reply->word;
    }
    void *request = post(endpoint, &reply->letter, data, bytes, reply);
    if (!UCS_PTR_IS_PTR(request))
        free(reply);
}

void ferry_ucx_mail_settle(struct ferry_ucx_debt *debt, bool is_idle)
{
    if (debt->letters == 0 || (!is_idle && ++debt->age < OLDEST_DEBT))
        return;
    const struct ferry_ucx_debt due = *debt;
    debt->letters = 0;
    answer(&(struct ferry_ucx_letter){.kind = FERRY_UCX_PUT, .awaited = due.awaited}, due.letters,
           due.endpoint);
}

static void owe(struct ferry_ucx_debt *debt, unsigned *awaited, ucp_ep_h endpoint)
{
    if (debt->awaited != awaited || debt->endpoint != endpoint)
        ferry_ucx_mail_settle(debt, true);
    *debt = (struct ferry_ucx_debt){endpoint, awaited, debt->letters + 1, 0};
}

static ucs_status_t receive(void *debt, const void *header, size_t header_bytes, void *data, size_t bytes,
                            const ucp_am_recv_param_t *details)
{
    struct ferry_ucx_letter letter;
    if (header_bytes != sizeof(letter) || details->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV ||
        !(details->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP))
        return UCS_OK;
    memcpy(&letter, header, sizeof(letter));
    if (letter.kind == FERRY_UCX_PARCEL)
        unpack(data, bytes);
    else if (bytes > 0)
        land(letter.kind == FERRY_UCX_REPLY ? letter.local : letter.remote, data, bytes, false);
    if (letter.kind == FERRY_UCX_REPLY)
        *letter.awaited -= letter.bytes;
    else if (letter.kind == FERRY_UCX_PUT)
        owe(debt, letter.awaited, details->reply_ep);
    else
        answer(&letter, 1, details->reply_ep);
    return UCS_OK;
}

ucs_status_t ferry_ucx_mail_expect(ucp_worker_h worker, struct ferry_ucx_debt *debt)
{
    const ucp_am_handler_param_t params = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = MESSAGE_ID,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = receive,
        .arg = debt};
    return ferry_ucp.worker_set_am_recv_handler(worker, &params);
}
