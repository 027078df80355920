/* Making and reading ids. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/fork.h"
#include "base/interface.h"
#include "base/settings.h"
#include "core/bootstrap/rendezvous.h"
#include "core/bootstrap/root_listener.h"

struct id_content {
    struct ferry_address_list addresses;
    uint32_t has_bootstrap_root;
    struct ferry_token key;
    struct ferry_token mac; /* over the rest, to tell an id from other bytes */
};

static_assert(sizeof(struct id_content) <= sizeof(ferry_id), "an id must hold its content");

/* The listeners of ids whose rank 0 has yet to start. */
struct id_listener {
    struct ferry_token key;
    struct ferry_listeners listeners;
    struct id_listener *next;
};

static pthread_mutex_t id_listeners_lock = PTHREAD_MUTEX_INITIALIZER;
static struct id_listener *id_listeners;

/* The fork has closed the listeners. The list stays reachable, for leak checkers in the child. */
FERRY_IN_FORKED_CHILD(forget_ids)
{
    pthread_mutex_init(&id_listeners_lock, NULL);
    for (struct id_listener *entry = id_listeners; entry; entry = entry->next)
        entry->key = (struct ferry_token){{0, 0}};
}

static struct ferry_token mac_of(const struct id_content *content)
{
    return ferry_token_mac(content->key, content, offsetof(struct id_content, key));
}

static int listen_as_rank_0(struct ferry_token key, const ferry_options *options,
                            struct ferry_address_list *addresses)
{
    struct ferry_listeners listeners = {0};
    struct id_listener *entry = malloc(sizeof(*entry));
    int status = entry ? ferry_interface_addresses(options->socket_ifname, NULL, addresses)
                       : ferry_fail_memory("an id");
    if (status == FERRY_OK)
        status = ferry_listeners_open(&listeners, addresses);
    if (status != FERRY_OK) {
        free(entry);
        return status;
    }
    pthread_mutex_lock(&id_listeners_lock);
    *entry = (struct id_listener){key, listeners, id_listeners};
    id_listeners = entry;
    pthread_mutex_unlock(&id_listeners_lock);
    return FERRY_OK;
}

static int make_id(const ferry_options *options, bool has_bootstrap_root, ferry_id *id)
{
    ferry_options resolved;
    struct id_content content = {.has_bootstrap_root = has_bootstrap_root};
    int status = id ? ferry_options_resolve(options, &resolved) : ferry_fail_null("id");
    if (status == FERRY_OK) {
        ferry_log_set_level((enum ferry_log_level)resolved.log); /* the process may make no communicator */
        status = ferry_token_random(&content.key);
    }
    if (status == FERRY_OK)
        status = has_bootstrap_root ? ferry_bootstrap_root_start(content.key, &resolved, &content.addresses)
                                    : listen_as_rank_0(content.key, &resolved, &content.addresses);
    if (status != FERRY_OK)
        return status;
    content.mac = mac_of(&content);
    memset(id, 0, sizeof(*id));
    memcpy(id, &content, sizeof(content));
    return FERRY_OK;
}

int ferry_id_create(const ferry_options *options, ferry_id *id)
{
    return make_id(options, false, id);
}

int ferry_id_create_anywhere(const ferry_options *options, ferry_id *id)
{
    return make_id(options, true, id);
}

static int take_listeners(struct ferry_token key, struct ferry_listeners *listeners)
{
    pthread_mutex_lock(&id_listeners_lock);
    struct id_listener **link = &id_listeners;
    while (*link && !ferry_token_equal((*link)->key, key))
        link = &(*link)->next;
    struct id_listener *entry = *link;
    if (entry)
        *link = entry->next;
    pthread_mutex_unlock(&id_listeners_lock);
    if (!entry)
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "rank 0 needs an id that its own process made and has not used yet; to fork ranks "
                          "after making the id, use ferry_id_create_anywhere()");
    *listeners = entry->listeners;
    free(entry);
    return FERRY_OK;
}

static int read_id(const ferry_id *id, struct id_content *content)
{
    if (!id)
        return ferry_fail_null("id");
    memcpy(content, id, sizeof(*content));
    if (!ferry_token_equal(content->mac, mac_of(content)) ||
        ferry_token_equal(content->key, (struct ferry_token){{0, 0}}))
        return ferry_fail(FERRY_ERR_ARGUMENT, "the id is damaged, or is not from ferry_id_create()");
    return FERRY_OK;
}

int ferry_id_check(const ferry_id *id)
{
    struct id_content content;
    return read_id(id, &content);
}

int ferry_id_abort(const ferry_id *id)
{
    struct id_content content;
    struct ferry_listeners listeners = {0};
    const int status = read_id(id, &content);
    if (status != FERRY_OK)
        return status;
    take_listeners(content.key, &listeners);
    ferry_listeners_close(&listeners);
    ferry_oob_abort_by_key(content.key);
    ferry_root_listener_end_by_key(content.key);
    return FERRY_OK;
}

int ferry_rendezvous_of_id(const ferry_id *id, int rank, int size, struct ferry_rendezvous *rendezvous)
{
    struct id_content content;
    int status = id ? ferry_check_rank(rank, size) : ferry_fail_null("id");
    if (status == FERRY_OK)
        status = read_id(id, &content);
    if (status != FERRY_OK)
        return status;
    *rendezvous = (struct ferry_rendezvous){.self = {rank, size, content.key},
                                            .id_addresses = content.addresses,
                                            .abort_key = content.key,
                                            .has_bootstrap_root = content.has_bootstrap_root != 0};
    return rank == 0 && !rendezvous->has_bootstrap_root ? take_listeners(content.key, &rendezvous->listeners)
                                                        : FERRY_OK;
}
