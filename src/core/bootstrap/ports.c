/*
 * Rank 0's port. Where the user names none, a few follow from the job's name: rank 0 listens on the first
 * that is free, and the others look for the listener whose hello shows that name. They send nothing to any
 * other.
 */
#include <errno.h>

#include "base/handshake.h"
#include "base/text.h"
#include "core/bootstrap/rendezvous.h"

/* Below the ephemeral ports, and those that torchrun takes by default. */
enum { LOWEST_PORT = 20000, PORT_RANGE = 9000, PORTS = 4 };

#define PROBE_NS FERRY_SECOND
#define FIRST_PAUSE_NS (5 * FERRY_MS)
#define LONGEST_PAUSE_NS (160 * FERRY_MS)

static unsigned port_of(const struct ferry_rendezvous *rendezvous, unsigned index)
{
    return LOWEST_PORT +
           (unsigned)((rendezvous->job_name.word[0] + index * (PORT_RANGE / PORTS + 1)) % PORT_RANGE);
}

static int host_count(const struct ferry_rendezvous *rendezvous)
{
    return ferry_address_list_count(&rendezvous->hosts);
}

/* A port that the user has named stays. */
static struct ferry_address at_port(const struct ferry_rendezvous *rendezvous, struct ferry_address address,
                                    unsigned index)
{
    return host_count(rendezvous) > 0 ? ferry_address_with_port(address, port_of(rendezvous, index))
                                      : address;
}

static struct ferry_address_list all_at_port(const struct ferry_rendezvous *rendezvous,
                                             const struct ferry_address_list *list, unsigned index)
{
    struct ferry_address_list moved = {{0}};
    for (int entry = 0; entry < ferry_address_list_count(list); entry++)
        ferry_address_list_add(&moved, at_port(rendezvous, ferry_address_list_at(list, entry), index));
    return moved;
}

/* Returns FERRY_OK if this job's rank 0 answers, and FERRY_ERR_PEER_GONE if nothing listens. */
static int probe(const struct ferry_rendezvous *rendezvous, uint64_t deadline)
{
    struct ferry_hello hello;
    int fd = -1;
    int status = ferry_socket_connect(&rendezvous->address, deadline, &fd);
    if (status == FERRY_OK)
        status = ferry_socket_receive_all(fd, &hello, sizeof(hello), deadline);
    ferry_close(&fd);
    return status == FERRY_OK && !ferry_hello_shows(&hello, rendezvous->job_name) ? FERRY_ERR_DENIED : status;
}

bool ferry_rendezvous_has_rank_0(const struct ferry_rendezvous *rendezvous)
{
    return probe(rendezvous, ferry_deadline(PROBE_NS)) == FERRY_OK;
}

static int fail_taken(const struct ferry_rendezvous *rendezvous)
{
    return ferry_fail(FERRY_ERR_DENIED, "rank 0 is taken: another process already listens as rank 0 at %s",
                      ferry_address_show(&rendezvous->address).text);
}

/* An address that is in use and refuses connections may be a rival's, between its bind() and its listen(). */
static int listen_at_port(struct ferry_rendezvous *rendezvous, unsigned index,
                          struct ferry_listeners *listeners)
{
    struct ferry_address_list listen_on = all_at_port(rendezvous, &rendezvous->listen_on, index);
    rendezvous->address = at_port(rendezvous, rendezvous->address, index);
    for (uint64_t pause_ns = FIRST_PAUSE_NS;; pause_ns *= 2) {
        struct ferry_error error = {FERRY_OK, ""};
        const int status = ferry_listeners_open(listeners, &listen_on);
        const bool is_in_use = errno == EADDRINUSE;
        /* A silent program takes the whole probe's time, and the caller tries again after a failure. */
        if (status != FERRY_ERR_SYSTEM || index < rendezvous->probed_ports)
            return status;
        ferry_error_keep(&error, status);
        const int answer = probe(rendezvous, ferry_deadline(PROBE_NS));
        if (answer == FERRY_OK)
            return fail_taken(rendezvous);
        if (answer != FERRY_ERR_PEER_GONE || !is_in_use || pause_ns > PROBE_NS) {
            rendezvous->probed_ports++;
            return ferry_error_raise(&error);
        }
        ferry_sleep(pause_ns);
    }
}

int ferry_rendezvous_listen(struct ferry_rendezvous *rendezvous, struct ferry_listeners *listeners)
{
    struct ferry_error first = {FERRY_OK, ""};
    /* Rank 0 has several addresses if the given one is another node's, where a rival would go unnoticed. */
    rendezvous->address = at_port(rendezvous, rendezvous->address, 0);
    if (ferry_address_list_count(&rendezvous->listen_on) > 1 && ferry_rendezvous_has_rank_0(rendezvous))
        return fail_taken(rendezvous);
    for (unsigned index = 0; index < (host_count(rendezvous) > 0 ? PORTS : 1); index++) {
        const int status = listen_at_port(rendezvous, index, listeners);
        if (status != FERRY_ERR_SYSTEM)
            return status;
        ferry_error_keep(&first, status);
    }
    if (host_count(rendezvous) == 0)
        return ferry_error_raise(&first);
    return ferry_fail(first.status,
                      "%s, nor on %d other ports: set FERRY_ADDRESS to rank 0's host and a free port",
                      first.reason, PORTS - 1);
}

static bool find_at_port(struct ferry_rendezvous *rendezvous, unsigned index, uint64_t patience_ns,
                         uint64_t deadline)
{
    for (int host = 0; host < host_count(rendezvous); host++) {
        const uint64_t soon = ferry_deadline(patience_ns);
        rendezvous->address = at_port(rendezvous, ferry_address_list_at(&rendezvous->hosts, host), index);
        if (probe(rendezvous, MIN(soon, deadline)) == FERRY_OK)
            return true;
    }
    return false;
}

static int fail_absent(const struct ferry_rendezvous *rendezvous)
{
    char tried[200] = "";
    for (int host = 0; host < host_count(rendezvous); host++) {
        const struct ferry_address address =
            at_port(rendezvous, ferry_address_list_at(&rendezvous->hosts, host), 0);
        ferry_append(tried, sizeof(tried), "%s, ", ferry_address_show(&address).text);
    }
    return ferry_fail(
        FERRY_ERR_TIMEOUT,
        "rank 0 is absent: nobody answered at %sor on ports %u, %u and %u, before the deadline; if "
        "it is elsewhere, set FERRY_ADDRESS to its host:port",
        tried, port_of(rendezvous, 1), port_of(rendezvous, 2), port_of(rendezvous, 3));
}

/* The first port is nearly always the one, so every round tries it. Later rounds are more patient. */
int ferry_rendezvous_find(struct ferry_rendezvous *rendezvous, uint64_t deadline)
{
    uint64_t pause_ns = FIRST_PAUSE_NS;
    for (unsigned round = 0; !ferry_expired(deadline); round++) {
        const uint64_t patience_ns = PROBE_NS * MIN(1 + round / 16, 5);
        if (find_at_port(rendezvous, 0, patience_ns, deadline) ||
            find_at_port(rendezvous, 1 + round % (PORTS - 1), patience_ns, deadline))
            return FERRY_OK;
        ferry_sleep(pause_ns);
        pause_ns = MIN(2 * pause_ns, LONGEST_PAUSE_NS);
    }
    return fail_absent(rendezvous);
}
