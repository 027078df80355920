/* Fuzzes the requests and notices of every kind, sent to a rank with regions, channels and a team. */
#include <string.h>

#include "core/connection/wireup.h"
#include "test/fuzz/pair.h"

enum { LONG_TIMEOUT_MS = 60000, SHORT_TIMEOUT_MS = 50, MOST_REQUESTS = 64 };

static size_t request_bytes(const ferry_comm *comm, int kind)
{
    return kind >= 0 && kind < FERRY_REQUEST_KINDS ? comm->handlers[kind]->bytes : 0;
}

/* Ids are small numbers, so a body is a row of numbers with a few edits. */
static void post_request(struct input *input, ferry_comm *from)
{
    static uint32_t body[FERRY_MAX_REQUEST / sizeof(uint32_t)];
    const uint8_t form = take_byte(input);
    const int kind = take_byte(input) % (FERRY_REQUEST_KINDS + 2) - 1;
    const size_t bytes = form >= 248 ? take_number(input) % sizeof(body) : request_bytes(from, kind);
    memset(body, 0, sizeof(body));
    for (size_t i = 0; i < 6 && i * sizeof(body[0]) < bytes; i++)
        body[i] = (uint32_t)take_number(input);
    if (form & 2)
        memcpy(body, transport_names[BY_NETWORK], strlen(transport_names[BY_NETWORK]) + 1);
    for (int edits = form / 4 % 4; edits > 0; edits--)
        apply_edit(take_edit(input), body, bytes);
    const struct ferry_header header = {form & 1 ? FERRY_MESSAGE_NOTICE : FERRY_MESSAGE_REQUEST, kind, 0,
                                        bytes};
    ferry_oob_post(from->oob, 0, header, body, -1);
}

void fuzz(struct input *input)
{
    struct pair_rank ranks[2];
    const unsigned long resources = pair_count_resources();
    pair_join(ranks, LONG_TIMEOUT_MS);
    pair_run(ranks, step_set_up);
    for (int rank = 0; rank < 2; rank++)
        REQUIRE_OK(ferry_error_raise(&ranks[rank].error));
    for (int i = 0; i < MOST_REQUESTS && input->left > 0; i++)
        post_request(input, ranks[1].comm);
    /* It still answers, and by then has seen them all. */
    REQUIRE_OK(ferry_request_end(ranks[1].comm, 0, FERRY_REQUEST_CLOSE, 0, FERRY_FOREVER, NULL));
    ferry_service_await(ranks[0].comm, 1, NULL);
    pair_set_timeout(ranks, SHORT_TIMEOUT_MS);
    pair_run(ranks, step_transfer);
    pair_run(ranks, step_leave);
    REQUIRE(pair_count_resources() == resources);
}
