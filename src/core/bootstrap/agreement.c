#include "core/bootstrap/agreement.h"

#include <string.h>

#include "base/text.h"

int ferry_agreement_send(struct ferry_oob *oob, int peer, struct ferry_header header, const void *data,
                         const struct ferry_error *error, uint64_t deadline)
{
    const bool is_good = error->status == FERRY_OK;
    header.code = error->status;
    header.bytes = is_good ? header.bytes : strlen(error->reason);
    return ferry_oob_send(oob, peer, header, is_good ? data : error->reason, deadline);
}

static int take(struct ferry_agreement *agreement, int index, int rank, int status, const void *data,
                size_t bytes)
{
    if (status != FERRY_OK)
        return agreement->fail_remote(rank, status, data);
    if (agreement->own.status != FERRY_OK)
        return FERRY_OK;
    if (bytes != agreement->bytes)
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "rank %d brought %zu bytes to a collective call, and rank %d brought %zu", rank,
                          bytes, agreement->rank, agreement->bytes);
    if (bytes > 0)
        memmove((char *)agreement->all + (size_t)index * bytes, data, bytes);
    return FERRY_OK;
}

void ferry_agreement_add(struct ferry_agreement *agreement, int index, int rank, int received,
                         struct ferry_message *message)
{
    /* An exit is reported first, since the other failures may be its effects. */
    if (received == FERRY_ERR_PEER_GONE && agreement->receiving.status != received) {
        agreement->receiving.status = FERRY_OK;
        agreement->deadline = 0;
    }
    if (received == FERRY_OK)
        ferry_error_keep(&agreement->contributed, take(agreement, index, rank, message->header.code,
                                                       message->data, message->header.bytes));
    else if (received != FERRY_ERR_TIMEOUT)
        ferry_error_keep(&agreement->receiving, received);
    else if (agreement->missing_count++ < FERRY_MOST_NAMED)
        ferry_append(agreement->missing, sizeof(agreement->missing), "%s%d",
                     agreement->missing_count > 1 ? ", " : "", rank);
    ferry_message_destroy(message);
}

void ferry_agreement_add_own(struct ferry_agreement *agreement, int index)
{
    const struct ferry_error *own = &agreement->own;
    const void *data = own->status == FERRY_OK ? agreement->mine : own->reason;
    ferry_error_keep(&agreement->contributed,
                     take(agreement, index, agreement->rank, own->status, data, agreement->bytes));
}

int ferry_agreement_check_complete(const struct ferry_agreement *agreement)
{
    const int count = agreement->missing_count;
    if (agreement->receiving.status != FERRY_OK || count == 0)
        return ferry_error_raise(&agreement->receiving);
    return ferry_fail(FERRY_ERR_TIMEOUT, "rank%s %s%s did not arrive before the deadline (FERRY_TIMEOUT_MS)",
                      count > 1 ? "s" : "", agreement->missing,
                      count > FERRY_MOST_NAMED ? " and others" : "");
}

int ferry_agreement_result(const struct ferry_agreement *agreement)
{
    if (agreement->receiving.status == FERRY_OK && agreement->contributed.status != FERRY_OK)
        return ferry_error_raise(&agreement->contributed);
    return ferry_agreement_check_complete(agreement);
}
