/*
 * What the ucx transport reads, with stubs in UCX's place: letters, parcels and replies, and the blobs of its
 * handshake and its keys. Only a letter with the key may touch memory, and ASan guards the edges.
 */
#include <stdlib.h>
#include <string.h>

#include "test/fuzz/fuzz.h"
#include "transport/net/ucx/link.h"

enum { BYTES = 64, GET_BYTES = 16, KEPT = 0xa5, MOST_BYTES = 256 };

static struct ferry_ucx_worker worker = {.thread.lock = PTHREAD_MUTEX_INITIALIZER};
static ucp_am_recv_callback_t receive;
static struct ferry_grant grants[2]; /* the second is read-only */
static struct ferry_ucx_outbox outbox;
static char *landing; /* of the outbox's get */
static bool has_key, has_outboxes_key;

static ucs_status_t set_handler(ucp_worker_h handle, const ucp_am_handler_param_t *params)
{
    (void)handle;
    receive = params->cb;
    return UCS_OK;
}

static ucs_status_ptr_t send_message(ucp_ep_h endpoint, unsigned id, const void *header, size_t header_bytes,
                                     const void *data, size_t bytes, const ucp_request_param_t *params)
{
    static char sink[MOST_BYTES];
    (void)endpoint, (void)id, (void)params, (void)header_bytes;
    if (((const struct ferry_ucx_letter *)header)->kind == FERRY_UCX_DATA) {
        REQUIRE(has_key && bytes <= BYTES);
        memcpy(sink, data, bytes);
    }
    return NULL;
}

static struct ferry_token take_key(struct input *input)
{
    const uint8_t which = take_byte(input) % 8;
    struct ferry_token key = which % 4 == 3 ? outbox.addressee.key : grants[which % 4 == 2].addressee.key;
    key.word[1] ^= which < 6 ? 0 : 1U + take_byte(input);
    has_key |= which < 6 && which != 3;
    has_outboxes_key |= which == 3;
    return key;
}

static uint64_t take_address(struct input *input)
{
    const uintptr_t base = (uintptr_t)grants[take_byte(input) % 4 == 3].base;
    return base + take_number(input);
}

static size_t take_parcel(struct input *input, char data[MOST_BYTES])
{
    size_t bytes = 0;
    for (int count = take_byte(input) % 5; count > 0; count--) {
        struct ferry_label label = {.item = take_byte(input) % 4};
        const bool is_key = label.item == FERRY_ITEM_KEY;
        const struct ferry_token key = is_key ? take_key(input) : (struct ferry_token){{1, 1}};
        label.to = take_address(input);
        label.bytes = (uint16_t)(take_number(input) + (is_key ? sizeof(key) : 0));
        memcpy(data + bytes, &label, sizeof(label));
        memcpy(data + bytes + sizeof(label), &key, sizeof(key));
        bytes += sizeof(label) + label.bytes % 32;
    }
    return bytes;
}

static void deliver(struct input *input)
{
    char data[MOST_BYTES] = "";
    const uint8_t flaws = take_byte(input);
    struct ferry_ucx_letter letter = {.kind = take_byte(input) % 7};
    letter.index = (uint16_t)take_number(input);
    letter.remote = take_address(input);
    letter.key = take_key(input);
    letter.outbox = take_key(input);
    size_t bytes =
        letter.kind == FERRY_UCX_PARCEL ? take_parcel(input, data) : take_number(input) % MOST_BYTES;
    letter.bytes = flaws & 1 ? (uint32_t)take_number(input) : (uint32_t)bytes;
    bytes = flaws & 2 ? take_number(input) % MOST_BYTES : bytes;
    const size_t header_bytes = flaws >= 248 ? flaws % sizeof(letter) : sizeof(letter);
    const ucp_am_recv_param_t details = {.recv_attr = flaws / 8 == 30 ? take_number(input)
                                                                      : UCP_AM_RECV_ATTR_FIELD_REPLY_EP};
    /* Copies of just that size, so that reading too far shows. */
    char *header = malloc(header_bytes + 1);
    char *body = malloc(bytes + 1);
    REQUIRE(header && body);
    receive(&worker.office, memcpy(header + 1, &letter, header_bytes), header_bytes,
            memcpy(body + 1, data, bytes), bytes, &details);
    ferry_ucx_mail_settle(&worker.office.debt, flaws & 4);
    free(header);
    free(body);
}

static bool is_kept(const char *memory, size_t bytes)
{
    while (bytes > 0 && memory[bytes - 1] == (char)KEPT)
        bytes--;
    return bytes == 0;
}

static void read_mail(struct input *input)
{
    memset(grants[0].base, KEPT, BYTES);
    memset(grants[1].base, KEPT, BYTES);
    memset(landing, KEPT, GET_BYTES);
    has_key = has_outboxes_key = false;
    ferry_ucx_outbox_open(&worker.office, &outbox, (struct ferry_token){{5, 0x3000}});
    ferry_ucx_mail_send(&outbox, (struct ferry_ucx_letter){.kind = FERRY_UCX_PUT, .bytes = BYTES},
                        grants[1].base, NULL);
    ferry_ucx_mail_send(&outbox, (struct ferry_ucx_letter){.kind = FERRY_UCX_GET, .bytes = GET_BYTES},
                        landing, NULL);
    while (input->left > 0) {
        deliver(input);
        REQUIRE(is_kept(grants[1].base, BYTES) && (has_key || is_kept(grants[0].base, BYTES)));
        REQUIRE(outbox.awaited <= 2);
        REQUIRE(has_outboxes_key ||
                (is_kept(landing, GET_BYTES) && outbox.awaited == 2 && !outbox.is_refused));
    }
    ferry_directory_unlist(&worker.office.directory, &outbox.addressee);
}

/* With no endpoint, there is none to close. */
static ucs_status_t make_nothing(ucp_worker_h handle, const ucp_ep_params_t *params, ucp_ep_h *endpoint)
{
    (void)handle, (void)params;
    *endpoint = NULL;
    return UCS_OK;
}

static void read_blobs(struct input *input)
{
    static const ferry_options options;
    static struct ferry_ucx_own_key beacon = {.worker = &worker, .packed = "key", .packed_bytes = 3};
    static struct ferry_ucx ucx = {.host.options = &options, .workers = {&worker}, .beacon_key = &beacon};
    struct ferry_blob *blobs = calloc(2, sizeof(*blobs)); /* the input is the last */
    struct ferry_ucx_peer_key *key = NULL;
    struct ferry_link *link = NULL;
    void *passive_ep = NULL;
    worker.host = &ucx.host;
    REQUIRE(blobs);
    REQUIRE_OK(ferry_ucx_connect(&ucx, NULL, &(struct ferry_locality){.rank = 1}, &link));
    REQUIRE_OK(ferry_ucx_greet(link, &blobs[1]));
    while (input->left > 0)
        apply_edit(take_edit(input), &blobs[1], 96);
    if (ferry_ucx_peer_key_create(&blobs[1], &key) == FERRY_OK)
        ferry_ucx_detach(link, key);
    if (ferry_ucx_accept(&ucx, 1, &blobs[1], &blobs[0], &passive_ep) == FERRY_OK)
        ferry_ucx_dismiss(&ucx, passive_ep, false);
    ferry_ucx_disconnect(link);
    for (struct ferry_deferred_call *chore; (chore = worker.thread.first_call);) {
        worker.thread.first_call = chore->next;
        chore->run(chore);
    }
    free(blobs);
}

static void set_up(void)
{
    ferry_log_set_level(FERRY_LOG_ERROR);
    ferry_ucp.worker_set_am_recv_handler = set_handler;
    ferry_ucp.am_send_nbx = send_message;
    ferry_ucp.ep_create = make_nothing;
    ferry_ucx_mail_expect(NULL, &worker.office);
    worker.address = (ucp_address_t *)"address";
    worker.address_bytes = 8;
    worker.context.segment_bytes = 64 << 10;
    landing = malloc(GET_BYTES);
    for (uint64_t i = 0; i < COUNT(grants); i++) {
        grants[i] = (struct ferry_grant){{.key = {{5, (i + 1) << 12}}}, malloc(BYTES), BYTES, i == 1};
        ferry_directory_list(&worker.office.directory, &grants[i].addressee);
    }
}

void fuzz(struct input *input)
{
    if (!receive)
        set_up();
    if (take_byte(input) % 4 == 3)
        read_blobs(input);
    else
        read_mail(input);
}
