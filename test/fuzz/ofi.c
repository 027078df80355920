/*
 * What the libfabric transport reads, on the library's mock: the blobs of its handshake and its keys, and
 * the parcels and acks of a link. Only a parcel with the key may touch memory, and ASan guards the edges.
 */
#include <stdlib.h>
#include <string.h>

#include "test/fuzz/fuzz.h"
#include "test/libfabric/mock/mock.h"
#include "transport/net/ofi/keys.h"

enum { BYTES = 64, KEPT = 0xa5, MOST_ITEMS = 4 };

static const struct ferry_transport *const transport = &ferry_libfabric_transport;
static struct ferry_ofi_iface *iface;
static struct ferry_ofi_own_key *keys[2]; /* the second is read-only */
static bool has_key;

static struct ferry_token take_key(struct input *input)
{
    const uint8_t which = take_byte(input) % 4;
    struct ferry_token key = keys[which == 1]->published.grant;
    key.word[1] ^= which == 3 ? 1U + take_byte(input) : 0;
    has_key |= which % 2 == 0;
    return key;
}

static uint64_t take_address(struct input *input)
{
    const uintptr_t base = (uintptr_t)keys[take_byte(input) % 4 == 3]->grant.base;
    return base + take_number(input);
}

/* Returns its bytes. */
static size_t take_message(struct input *input, struct ferry_ofi_message *message)
{
    size_t bytes = 0;
    message->letter.kind = take_byte(input) % 2 ? FERRY_OFI_PARCEL : take_byte(input) % 6;
    message->letter.serial = take_number(input) & FERRY_OFI_SERIALS;
    message->letter.word = take_byte(input) % 2 ? take_address(input) : 0;
    message->words_key = take_key(input);
    for (int count = take_byte(input) % (MOST_ITEMS + 1); count > 0; count--) {
        struct ferry_label label = {.item = take_byte(input) % 4};
        const bool is_key = label.item == FERRY_ITEM_KEY;
        const struct ferry_token key = is_key ? take_key(input) : (struct ferry_token){{1, 1}};
        label.to = take_address(input);
        label.bytes = (uint16_t)(take_number(input) + (is_key ? sizeof(key) : 0));
        memcpy(message->items + bytes, &label, sizeof(label));
        memcpy(message->items + bytes + sizeof(label), &key, sizeof(key));
        bytes += sizeof(label) + label.bytes % 32;
    }
    return take_byte(input) % 4 == 3 ? sizeof(message->letter) + take_byte(input)
                                     : offsetof(struct ferry_ofi_message, items) + bytes;
}

static bool is_kept(const struct ferry_ofi_own_key *key)
{
    size_t bytes = BYTES;
    while (bytes > 0 && key->grant.base[bytes - 1] == (char)KEPT)
        bytes--;
    return bytes == 0;
}

/* On the worker. Every mailbox gets each message: the lane's, and the passive endpoint's. */
static int deliver(void *input)
{
    static struct ferry_ofi_message message;
    struct ferry_directory *directory = &iface->office.directory;
    memset(&message, 0, sizeof(message));
    const size_t bytes = take_message(input, &message);
    for (size_t i = 0; i < FERRY_PIGEONHOLES; i++)
        for (struct ferry_addressee *next = directory->pigeonholes[i]; next; next = next->next)
            if (next->kind == FERRY_OFI_MAILBOX)
                ((struct ferry_ofi_mailbox *)next)
                    ->receive((struct ferry_ofi_mailbox *)next, &message, bytes);
    REQUIRE(is_kept(keys[1]) && (has_key || is_kept(keys[0])));
    return FERRY_OK;
}

static void set_up(void)
{
    static ferry_options options;
    static const struct ferry_backoff_config backoff_config = {
        .spin_ns = 0, .sleep_ns = FERRY_MS, .numa_node = FERRY_NONE};
    setenv("FABRIC_PROVIDERS", "tcp", 1);
    REQUIRE_OK(ferry_options_init(&options));
    REQUIRE_OK(ferry_options_set(&options, "FERRY_SOCKET_IFNAME", "lo"));
    ferry_log_set_level(FERRY_LOG_ERROR);
    const struct ferry_transport_host host = {.gpu = FERRY_NONE,
                                              .backoff_config = &backoff_config,
                                              .timeout_ns = FERRY_FOREVER,
                                              .options = &options};
    REQUIRE_OK(transport->start(&host, (void **)&iface));
    for (size_t i = 0; i < COUNT(keys); i++) {
        const struct ferry_memory memory = {.base = malloc(BYTES), .bytes = BYTES, .read_only = i == 1};
        REQUIRE_OK(transport->network->register_memory(iface, &memory, (void **)&keys[i]));
    }
    REQUIRE(fabric_mock_counts().exposed_regions > COUNT(keys));
}

static void edit(struct input *input, struct ferry_blob *blob)
{
    for (int count = take_byte(input) % 8; count > 4; count--)
        apply_edit(take_edit(input), blob, sizeof(blob->bytes) + 400);
}

void fuzz(struct input *input)
{
    static struct ferry_blob greeting, answer;
    const struct ferry_network *network = transport->network;
    const struct ferry_locality locality = {.rank = 1};
    struct ferry_memory memory = {.key = NULL};
    struct ferry_link *link = NULL;
    void *passive_ep = NULL;
    if (!iface)
        set_up();
    memset(keys[0]->grant.base, KEPT, BYTES);
    memset(keys[1]->grant.base, KEPT, BYTES);
    has_key = false;
    REQUIRE_OK(transport->connect(iface, &locality, &locality, &link));
    REQUIRE_OK(network->greet(link, &greeting));
    edit(input, &greeting);
    if (network->accept(iface, 1, &greeting, &answer, &passive_ep) == FERRY_OK) {
        edit(input, &answer);
        network->establish(link, &answer,
                           &(struct ferry_wait_limit){.deadline = ferry_deadline(2 * FERRY_MS)});
    }
    REQUIRE_OK(network->publish(iface, keys[0], &greeting));
    edit(input, &greeting);
    if (network->attach(link, &greeting, &memory) == FERRY_OK)
        network->detach(link, memory.key);
    while (input->left > 0)
        ferry_progress_call(&iface->worker, deliver, input);
    transport->disconnect(link);
    if (passive_ep)
        network->dismiss(iface, passive_ep, false);
}
