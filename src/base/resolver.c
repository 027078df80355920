/* Host names. getaddrinfo() has no deadline, so it runs on a thread that can be left behind. */
#include <arpa/inet.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/shortage.h"
#include "base/socket.h"
#include "base/status.h"
#include "base/text.h"
#include "base/thread.h"

#define FIRST_PAUSE_NS (50 * FERRY_MS)
#define LONGEST_PAUSE_NS FERRY_SECOND
#define WARN_AFTER_NS (3 * FERRY_SECOND)

enum { HOST_BYTES = 256 };

struct lookup {
    char host[HOST_BYTES];
    struct ferry_address address;
    struct ferry_error error;

    pthread_mutex_t lock;
    pthread_cond_t finished;
    bool is_finished;
    bool is_abandoned; /* and so the thread's to free */
};

static void free_lookup(struct lookup *lookup)
{
    pthread_cond_destroy(&lookup->finished);
    pthread_mutex_destroy(&lookup->lock);
    free(lookup);
}

static int look_up(const char *host, struct ferry_address *address)
{
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM};
    struct addrinfo *found = NULL;
    ferry_descriptors_reserve_standard();
    int error = getaddrinfo(host, NULL, &hints, &found);
    if (error == EAI_SYSTEM)
        return ferry_fail_errno("cannot resolve the host \"%s\"", host);
    if (error != 0 || !found)
        return ferry_fail(error == EAI_MEMORY ? FERRY_ERR_MEMORY : FERRY_ERR_ARGUMENT,
                          "cannot resolve the host \"%s\": %s", host, gai_strerror(error));
    /* Resolvers order the families differently, and all ranks must pick the same: IPv4 if there is one. */
    const struct addrinfo *best = found;
    for (const struct addrinfo *entry = found; entry && best->ai_family != AF_INET; entry = entry->ai_next)
        if (entry->ai_family == AF_INET)
            best = entry;
    *address = ferry_address_of_sockaddr(best->ai_addr);
    freeaddrinfo(found);
    return FERRY_OK;
}

static void *run(void *argument)
{
    struct lookup *lookup = argument;
    ferry_error_keep(&lookup->error, look_up(lookup->host, &lookup->address));
    pthread_mutex_lock(&lookup->lock);
    const bool is_abandoned = lookup->is_abandoned;
    lookup->is_finished = true;
    pthread_cond_broadcast(&lookup->finished);
    pthread_mutex_unlock(&lookup->lock);
    if (is_abandoned)
        free_lookup(lookup);
    return NULL;
}

/* Returns false if it has left the lookup to the thread. */
static bool await_or_abandon(struct lookup *lookup, uint64_t deadline)
{
    pthread_mutex_lock(&lookup->lock);
    while (!lookup->is_finished && ferry_cond_wait(&lookup->finished, &lookup->lock, deadline))
        continue;
    const bool is_finished = lookup->is_finished;
    lookup->is_abandoned = !is_finished;
    pthread_mutex_unlock(&lookup->lock);
    return is_finished;
}

static int look_up_within(const char *host, uint64_t deadline, struct ferry_address *address)
{
    struct lookup *lookup = malloc(sizeof(*lookup));
    if (!lookup)
        return ferry_fail_memory("the lookup of a host");
    *lookup = (struct lookup){.lock = PTHREAD_MUTEX_INITIALIZER};
    ferry_cond_init(&lookup->finished);
    snprintf(lookup->host, sizeof(lookup->host), "%s", host);

    pthread_t thread;
    int status = ferry_thread_start(&thread, "ferry-resolver", run, lookup);
    if (status == FERRY_OK && !await_or_abandon(lookup, deadline)) {
        pthread_detach(thread);
        return ferry_fail(FERRY_ERR_TIMEOUT,
                          "the resolver had not found the host \"%.100s\" by the deadline (FERRY_TIMEOUT_MS)",
                          host);
    }
    if (status == FERRY_OK) {
        pthread_join(thread, NULL);
        status = ferry_error_raise(&lookup->error);
        *address = lookup->address;
    }
    free_lookup(lookup);
    return status;
}

/* No name service is asked about such a host. */
static bool is_numeric(const char *host)
{
    struct in6_addr unused;
    return inet_pton(AF_INET, host, &unused) == 1 || inet_pton(AF_INET6, host, &unused) == 1;
}

static int try_look_up(const char *host, uint64_t deadline, struct ferry_address *address)
{
    int status = FERRY_OK;
    FERRY_RETRY(status, is_numeric(host) ? look_up(host, address) : look_up_within(host, deadline, address));
    return status;
}

/* A container's name often enters the name service only after its peers have started. */
static int await_name(const char *host, uint64_t deadline, struct ferry_address *address)
{
    uint64_t warn_at = ferry_deadline(WARN_AFTER_NS);
    uint64_t pause_ns = FIRST_PAUSE_NS;
    int status = try_look_up(host, deadline, address);
    while (status == FERRY_ERR_ARGUMENT && !ferry_expired(deadline)) {
        struct ferry_error unknown = {FERRY_OK, ""};
        ferry_error_keep(&unknown, status);
        if (ferry_expired(warn_at)) {
            ferry_log(FERRY_LOG_WARN, "%s; trying again until the deadline (FERRY_TIMEOUT_MS)",
                      unknown.reason);
            warn_at = FERRY_FOREVER;
        }
        const uint64_t left_ns = (uint64_t)ferry_ms_until(deadline) * FERRY_MS;
        ferry_sleep(MIN(pause_ns, left_ns));
        pause_ns = MIN(2 * pause_ns, LONGEST_PAUSE_NS);
        status = ferry_expired(deadline) ? FERRY_ERR_TIMEOUT : try_look_up(host, deadline, address);
        if (status == FERRY_ERR_TIMEOUT)
            return ferry_error_raise(&unknown);
    }
    return status;
}

int ferry_address_resolve(const char *text, uint64_t deadline, struct ferry_address *address)
{
    char host[HOST_BYTES];
    uint64_t port = 0;
    const char *colon = strrchr(text, ':');
    if (!colon || colon == text || !ferry_parse_number(colon + 1, &port) || port < 1 || port > 65535)
        return ferry_fail(
            FERRY_ERR_ARGUMENT,
            "the address \"%.100s\" is not host:port or [ipv6]:port, with a port from 1 to 65535", text);
    const int brackets = text[0] == '[' && colon[-1] == ']';
    snprintf(host, sizeof(host), "%.*s", (int)(colon - text) - 2 * brackets, text + brackets);
    const int status = await_name(host, deadline, address);
    *address = ferry_address_with_port(*address, (unsigned)port);
    return status;
}
