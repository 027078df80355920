/*
 * Fuzzes ids, address blobs and region blobs. A changed one must be refused. With its MAC computed anew, it
 * must do no harm.
 */
#include <string.h>

#include <ferry/device.h>

#include "test/fuzz/fuzz.h"
#include "test/fuzz/mac.h"

enum { TIMEOUT_MS = 2, SETUP_TIMEOUT_MS = 60000, BYTES = 64 };

union blob {
    ferry_id id;
    ferry_address_blob address;
    ferry_region_blob region;
};

static ferry_options short_timeout;
static ferry_comm *host, *added_peer, *unrelated, *short_timeout_comm;
static ferry_channel *channels[2]; /* of the host: to itself, and to its added peer */
static char memory[2][BYTES];

static int use_id(const union blob *blob)
{
    ferry_comm *comm = NULL;
    const int status = ferry_comm_create_id(&blob->id, 1, 2, &short_timeout, &comm);
    REQUIRE(status != FERRY_OK);
    return status == FERRY_ERR_ARGUMENT ? status : FERRY_OK;
}

static int use_address(const union blob *blob)
{
    ferry_rank_info info;
    ferry_channel *channel = NULL;
    int peer = 0;
    const int status = ferry_peer_add(short_timeout_comm, &blob->address, &peer);
    if (status != FERRY_OK)
        return status;
    REQUIRE_OK(ferry_rank_query(short_timeout_comm, peer, &info));
    REQUIRE(memchr(info.host, 0, sizeof(info.host)) && memchr(info.nic, 0, sizeof(info.nic)));
    REQUIRE(ferry_channel_open(short_timeout_comm, peer, NULL, &channel) != FERRY_OK);
    int dropped;
    while ((dropped = ferry_peer_drop(short_timeout_comm, peer)) == FERRY_ERR_TIMEOUT)
        continue;
    REQUIRE_OK(dropped);
    return FERRY_OK;
}

static int use_region(const union blob *blob)
{
    ferry_region *region = NULL;
    const int status = ferry_region_import(host, &blob->region, &region);
    for (size_t i = 0; i < COUNT_OF(channels) && status == FERRY_OK; i++) {
        ferry_region_info peers;
        REQUIRE_OK(ferry_region_query(region, channels[i], NULL, &peers));
        REQUIRE(peers.bytes == 0 || peers.bytes == BYTES);
    }
    REQUIRE_OK(ferry_region_release(region));
    return status;
}

static struct sample {
    int (*use)(const union blob *blob); /* FERRY_OK if it passed the check of the MAC */
    size_t bytes, used_bytes;           /* the rest is padding */
    unsigned nth_mac;
    union blob genuine;
    size_t mac_at;
} samples[] = {
    {.use = use_id, .bytes = sizeof(ferry_id), .used_bytes = sizeof(ferry_id)},
    {.use = use_address, .bytes = sizeof(ferry_address_blob), .used_bytes = 768},
    {.use = use_region, .bytes = sizeof(ferry_region_blob), .used_bytes = 24},
    {.use = use_region,
     .bytes = sizeof(ferry_region_blob),
     .used_bytes = 40,
     .nth_mac = 1}, /* the added peer's */
};

static void set_up(void)
{
    ferry_options long_timeout;
    ferry_address_blob addresses[2];
    ferry_region *regions[2];
    int peer = 0;
    REQUIRE_OK(ferry_options_init(&long_timeout));
    long_timeout.timeout_ms = SETUP_TIMEOUT_MS;
    long_timeout.sleep_us = 1000;
    short_timeout = long_timeout;
    short_timeout.timeout_ms = TIMEOUT_MS;
    REQUIRE_OK(ferry_comm_create(&long_timeout, &host));
    REQUIRE_OK(ferry_comm_create(&long_timeout, &added_peer));
    REQUIRE_OK(ferry_comm_create(&long_timeout, &unrelated));
    REQUIRE_OK(ferry_comm_create(&short_timeout, &short_timeout_comm));
    REQUIRE_OK(ferry_id_create(&long_timeout, &samples[0].genuine.id));
    REQUIRE_OK(ferry_address_export(unrelated, &samples[1].genuine.address));
    ferry_comm *both[2] = {host, added_peer};
    for (int i = 0; i < 2; i++) {
        REQUIRE_OK(ferry_address_export(both[i], &addresses[i]));
        REQUIRE_OK(ferry_peer_add(both[1 - i], &addresses[i], &peer));
        REQUIRE_OK(ferry_region_register(both[i], memory[i], BYTES, &regions[i]));
        REQUIRE_OK(ferry_region_export(regions[i], &samples[2 + i].genuine.region));
    }
    for (int i = 0; i < 2; i++)
        REQUIRE_OK(ferry_channel_open(host, i, NULL, &channels[i]));
    for (struct sample *sample = samples; sample < samples + COUNT_OF(samples); sample++) {
        mac_forget();
        REQUIRE_OK(sample->use(&sample->genuine));
        sample->mac_at = mac_find(sample->nth_mac, &sample->genuine, sample->bytes);
    }
}

void fuzz(struct input *input)
{
    if (!host)
        set_up();
    const struct sample *sample = &samples[take_byte(input) % COUNT_OF(samples)];
    union blob blob = sample->genuine;
    char *mac = (char *)&blob + sample->mac_at;
    do
        apply_edit(take_edit(input), &blob, take_byte(input) % 8 ? sample->used_bytes : sample->bytes);
    while (input->left > 0);
    /* In every kind of blob, the MAC covers at least the first bytes. */
    const bool is_forged = memcmp(&blob, &sample->genuine, 8) != 0 ||
                           (sample->nth_mac == 0 && memcmp(&blob, &sample->genuine, sample->mac_at) != 0);
    mac_forget();
    const int status = sample->use(&blob);
    REQUIRE(status == FERRY_ERR_ARGUMENT || status == FERRY_ERR_DENIED || (status == FERRY_OK && !is_forged));
    if (status == FERRY_OK)
        return;
    mac_put(sample->nth_mac, mac);
    sample->use(&blob);
}
