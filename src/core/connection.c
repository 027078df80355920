#include "core/connection.h"

#include <stdlib.h>
#include <strings.h>

#include "base/text.h"

/* Both ranks tried their transports at the start, and know each other's results. */
static int check_usable(const ferry_comm *comm, int peer, int index)
{
    int status = ferry_outcome_raise(&comm->transports[index].outcome);
    if (status != FERRY_OK)
        return status;
    if (!(comm->members[peer].transports >> index & 1))
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "the peer cannot use it");
    return ferry_transport_at(index)->reaches(&comm->members[comm->rank].site, &comm->members[peer].site);
}

/*
 * Returns the transport's index or a failure. `losers` gets the reasons against those that were passed over.
 */
static int choose(const ferry_comm *comm, int peer, const char *name, char *losers, size_t capacity)
{
    const bool any = strcasecmp(name, "auto") == 0;
    const int first = any ? 0 : ferry_transport_find(name);
    if (first < 0)
        return first;
    for (int index = first; ferry_transport_at(index) && (any || index == first); index++) {
        if (check_usable(comm, peer, index) == FERRY_OK)
            return index;
        ferry_append(losers, capacity, "; %s: %s", ferry_transport_name(index), ferry_last_error());
    }
    return ferry_fail(FERRY_ERR_UNSUPPORTED, "cannot reach rank %d%s", peer, losers);
}

static int create(ferry_comm *comm, int peer, int index, uint32_t number,
                  struct ferry_connection **connection)
{
    const struct ferry_transport *transport = ferry_transport_at(index);
    struct ferry_connection *made = calloc(1, sizeof(*made));
    if (!made)
        return ferry_fail_memory("a connection");
    int status = ferry_work_pool_create(FERRY_BACKLOG, &made->proxy.backlog);
    if (status == FERRY_OK)
        status = transport->connect(comm->transports[index].state, &comm->members[comm->rank].site,
                                    &comm->members[peer].site, &made->proxy.link);
    if (status != FERRY_OK) {
        ferry_work_pool_destroy(&made->proxy.backlog);
        free(made);
        return status;
    }
    made->proxy.transport = transport;
    made->proxy.index = comm->connection_count++;
    made->proxy.peer = peer;
    made->proxy.loops_back = peer == comm->rank;
    made->number = number;
    made->next = comm->contacts[peer].connections;
    comm->contacts[peer].connections = *connection = made;
    return FERRY_OK;
}

int ferry_connection_get(ferry_comm *comm, int peer, const char *transport, uint32_t number,
                         struct ferry_connection **connection)
{
    char losers[FERRY_REASON_BYTES] = "";
    if (number >= FERRY_MAX_CONNECTIONS)
        return ferry_fail(FERRY_ERR_ARGUMENT, "connection is %u; allowed: 0 to %d", number,
                          FERRY_MAX_CONNECTIONS - 1);
    const int index = choose(comm, peer, transport, losers, sizeof(losers));
    if (index < 0)
        return index;
    for (struct ferry_connection *found = comm->contacts[peer].connections; found; found = found->next)
        if (found->proxy.transport == ferry_transport_at(index) && found->number == number) {
            *connection = found;
            return FERRY_OK;
        }
    ferry_log(FERRY_LOG_INFO, "rank %d reaches rank %d by %s%s", comm->rank, peer,
              ferry_transport_name(index), losers);
    return create(comm, peer, index, number, connection);
}

void ferry_contact_free(struct ferry_contact *contact)
{
    pthread_mutex_destroy(&contact->setup);
    while (contact->connections) {
        struct ferry_connection *connection = contact->connections;
        contact->connections = connection->next;
        for (int i = 0; i < FERRY_MAX_CHUNKS; i++)
            ferry_memory_release(&connection->chunks[i]);
        ferry_memory_release(&connection->gpu_words);
        connection->proxy.transport->disconnect(connection->proxy.link);
        ferry_work_pool_destroy(&connection->proxy.backlog);
        free(connection);
    }
}
