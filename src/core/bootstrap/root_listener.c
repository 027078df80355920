#include "core/bootstrap/root_listener.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "base/fork.h"
#include "base/interface.h"
#include "base/thread.h"

enum { MOST_NAMELESS = 128 };

/* The answers to a name. */
enum { ANSWER_BYTES = 8 };
static const char known[ANSWER_BYTES] = "FERYROOT", unknown[ANSWER_BYTES] = "FERYGONE";

struct ferry_root_entry {
    struct server *server;
    struct ferry_root_entry *next;
    struct ferry_token name;
    const struct ferry_root_ops *ops;
    struct ferry_oob_config config;
    bool has_ended;

    /* The thread's. NULL until a client comes. */
    void *root;
    struct ferry_oob *oob;
};

struct client {
    int fd;
    size_t bytes; /* of the name, so far */
    struct ferry_token name;
};

/* There is one for each choice of interfaces. Its thread frees it along with its last entry. */
struct server {
    struct server *next;
    struct ferry_address_list hosts, addresses; /* without and with the ports */
    struct ferry_listeners listeners;
    int wake_fd;
    struct ferry_root_entry *entries; /* only the thread removes them */

    /* The thread's. Clients that have not named an id yet, the oldest first. */
    int client_count;
    struct client clients[MOST_NAMELESS];
};

/* For the lists and `has_ended`. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct server *servers;

/* The fork has closed the listeners. The lists stay reachable, for leak checkers in the child. */
FERRY_IN_FORKED_CHILD(forget_servers)
{
    pthread_mutex_init(&lock, NULL);
    for (struct server *server = servers; server; server = server->next) {
        server->hosts = (struct ferry_address_list){{0}};
        for (struct ferry_root_entry *entry = server->entries; entry; entry = entry->next)
            entry->has_ended = true;
    }
}

/* It does not lead back to the key, and FERRY_SECRET has no part in it. */
static struct ferry_token name_of(struct ferry_token key)
{
    static const char purpose[] = "an id's name";
    return ferry_token_mac(key, purpose, sizeof(purpose));
}

/* Under the lock. */
static struct ferry_root_entry *find_entry(const struct server *server, struct ferry_token name)
{
    struct ferry_root_entry *entry = server->entries;
    while (entry && (entry->has_ended || !ferry_token_equal(entry->name, name)))
        entry = entry->next;
    return entry;
}

/* ---- The thread ---- */

static void remove_client(struct server *server, int index)
{
    struct client *client = &server->clients[index];
    ferry_close(&client->fd);
    memmove(client, client + 1, (size_t)(--server->client_count - index) * sizeof(*client));
}

/* A client that gets no answer comes again. */
static void hand_over(struct server *server, struct client *client)
{
    pthread_mutex_lock(&lock);
    struct ferry_root_entry *entry = find_entry(server, client->name);
    pthread_mutex_unlock(&lock);
    if (entry && !entry->oob &&
        entry->ops->open(entry, entry->config, &entry->root, &entry->oob) != FERRY_OK) {
        ferry_log(FERRY_LOG_DEBUG, "an id's bootstrap root cannot start yet: %s", ferry_last_error());
        return;
    }
    if (ferry_socket_send(client->fd, entry ? known : unknown, ANSWER_BYTES, -1) == ANSWER_BYTES && entry) {
        ferry_oob_adopt(entry->oob, client->fd);
        client->fd = -1;
    }
}

static void read_name(struct server *server, int index)
{
    struct client *client = &server->clients[index];
    const ssize_t moved = ferry_socket_receive(client->fd, (char *)&client->name + client->bytes,
                                               sizeof(client->name) - client->bytes, NULL);
    client->bytes += moved > 0 ? (size_t)moved : 0;
    if (client->bytes == sizeof(client->name))
        hand_over(server, client);
    if (client->bytes == sizeof(client->name) || (moved < 0 && moved != FERRY_AGAIN))
        remove_client(server, index);
}

static void accept_client(struct server *server, int listener)
{
    int fd = -1;
    const int status = ferry_socket_accept(listener, &fd);
    if (status == FERRY_AGAIN)
        return;
    if (server->client_count >= (status == FERRY_OK ? MOST_NAMELESS : 1))
        remove_client(server, 0);
    if (status == FERRY_OK)
        server->clients[server->client_count++] = (struct client){.fd = fd};
    else
        ferry_sleep(10 * FERRY_MS);
}

/* Returns whether an entry may have ended. */
static bool take_turn(struct server *server)
{
    struct pollfd all[1 + MOST_NAMELESS + FERRY_COUNT(server->listeners.fds)] = {
        {server->wake_fd, POLLIN, 0}};
    struct pollfd *clients = all + 1;
    struct pollfd *listeners = clients + server->client_count;
    for (int i = 0; i < server->client_count; i++)
        clients[i] = (struct pollfd){server->clients[i].fd, POLLIN, 0};
    for (int i = 0; i < server->listeners.count; i++)
        listeners[i] = (struct pollfd){server->listeners.fds[i], POLLIN, 0};
    if (poll(all, (nfds_t)(listeners + server->listeners.count - all), -1) < 0)
        ferry_sleep(FERRY_MS);
    for (int i = server->client_count - 1; i >= 0; i--)
        if (clients[i].revents)
            read_name(server, i);
    for (int i = 0; i < server->listeners.count; i++)
        if (listeners[i].revents)
            accept_client(server, listeners[i].fd);
    return all[0].revents && eventfd_read(server->wake_fd, &(eventfd_t){0}) == 0;
}

/* Returns false if none is left. The server is then off the list. */
static bool remove_ended_entries(struct server *server)
{
    struct ferry_root_entry *ended = NULL;
    pthread_mutex_lock(&lock);
    for (struct ferry_root_entry **link = &server->entries, *entry; (entry = *link);) {
        if (entry->has_ended) {
            *link = entry->next;
            entry->next = ended;
            ended = entry;
        } else {
            link = &entry->next;
        }
    }
    const bool is_needed = server->entries != NULL;
    struct server **link = &servers;
    while (*link != server)
        link = &(*link)->next;
    if (!is_needed)
        *link = server->next;
    pthread_mutex_unlock(&lock);
    for (struct ferry_root_entry *next; ended; ended = next) {
        next = ended->next;
        if (ended->oob)
            ended->ops->close(ended->root);
        free(ended);
    }
    return is_needed;
}

static void free_server(struct server *server)
{
    ferry_listeners_close(&server->listeners);
    while (server->client_count > 0)
        remove_client(server, server->client_count - 1);
    ferry_close(&server->wake_fd);
    free(server);
}

static void *run(void *server)
{
    while (!take_turn(server) || remove_ended_entries(server))
        continue;
    free_server(server);
    return NULL;
}

/* ---- Adding and ending ---- */

/* Under the lock. */
static int start_server(const struct ferry_address_list *hosts, struct server **started)
{
    struct server *server = malloc(sizeof(*server));
    pthread_t thread;
    if (!server)
        return ferry_fail_memory("an id");
    *server = (struct server){.next = servers, .hosts = *hosts, .addresses = *hosts};
    server->wake_fd = FERRY_CLOSE_ON_FORK(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    int status = server->wake_fd < 0 ? ferry_fail_errno("cannot set up the bootstrap root")
                                     : ferry_listeners_open(&server->listeners, &server->addresses);
    if (status == FERRY_OK)
        status = ferry_thread_start(&thread, "ferry-root", run, server);
    if (status != FERRY_OK) {
        free_server(server);
        return status;
    }
    pthread_detach(thread);
    *started = servers = server;
    return FERRY_OK;
}

int ferry_root_listener_add(const struct ferry_root_ops *ops, const struct ferry_oob_config *config,
                            const char *interfaces, struct ferry_address_list *addresses)
{
    struct ferry_address_list hosts;
    int status = ferry_interface_addresses(interfaces, NULL, &hosts);
    if (status != FERRY_OK)
        return status;
    struct ferry_root_entry *entry = malloc(sizeof(*entry));
    if (!entry)
        return ferry_fail_memory("an id");
    pthread_mutex_lock(&lock);
    struct server *server = servers;
    while (server && memcmp(&server->hosts, &hosts, sizeof(hosts)) != 0)
        server = server->next;
    status = server ? FERRY_OK : start_server(&hosts, &server);
    if (status == FERRY_OK) {
        *entry = (struct ferry_root_entry){server, server->entries, name_of(config->abort_key), ops,
                                           .config = *config};
        server->entries = entry;
        *addresses = server->addresses;
    } else {
        free(entry);
    }
    pthread_mutex_unlock(&lock);
    return status;
}

/* Under the lock. */
static void end(struct ferry_root_entry *entry)
{
    if (entry && !entry->has_ended) {
        entry->has_ended = true;
        eventfd_write(entry->server->wake_fd, 1);
    }
}

void ferry_root_listener_end(struct ferry_root_entry *entry)
{
    pthread_mutex_lock(&lock);
    end(entry);
    pthread_mutex_unlock(&lock);
}

void ferry_root_listener_end_by_key(struct ferry_token key)
{
    pthread_mutex_lock(&lock);
    for (const struct server *server = servers; server; server = server->next)
        end(find_entry(server, name_of(key)));
    pthread_mutex_unlock(&lock);
}

/* ---- The client ---- */

int ferry_root_listener_select(int fd, struct ferry_token key, uint64_t deadline, bool *is_known)
{
    const struct ferry_token name = name_of(key);
    char answer[ANSWER_BYTES];
    int status = ferry_socket_send_all(fd, &name, sizeof(name), deadline);
    if (status == FERRY_OK)
        status = ferry_socket_receive_all(fd, answer, sizeof(answer), deadline);
    if (status != FERRY_OK)
        return status;
    *is_known = memcmp(answer, known, sizeof(answer)) == 0;
    return *is_known || memcmp(answer, unknown, sizeof(answer)) == 0
               ? FERRY_OK
               : ferry_fail(FERRY_ERR_DENIED, "it does not speak Ferry's protocol");
}
