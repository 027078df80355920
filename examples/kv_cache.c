/*
 * KV cache transfer to peers that join and leave. A prefill server sends pages of its cache to decode
 * servers, one after another. Each server is a communicator of its own, and adds the other as a peer. The
 * job's communicator only plays the router that would introduce them. The host posts, so there is no kernel.
 * Run it with: mpirun -np 3 kv_cache
 */
#include "example.h"

enum { PAGES = 64, PAGE_WORDS = 4096, PROMPT_PAGES = 10, PREFILL = 0, TAG = 0 };

struct cache {
    uint32_t page[PAGES][PAGE_WORDS];
};

/* From a decode server: which prompt it wants, and which of its pages are free for it. */
struct request {
    ferry_region_blob cache;
    int prompt, pages[PROMPT_PAGES];
};

struct server {
    ferry_comm *router, *comm;
    struct cache *cache;
    ferry_region *region;
};

static struct cache on_host;

static uint32_t word_at(int page, int i)
{
    return (uint32_t)(page * PAGE_WORDS + i + 1);
}

/* Where the prefill server keeps a prompt. */
static int source_page(int prompt, int index)
{
    return (5 * prompt + 7 * index) % PAGES;
}

/* Both servers do the same: exchange addresses, add the other as a peer, and open a channel to it. */
static ferry_channel *connect_to(const struct server *server, int other, int *peer)
{
    ferry_address_blob own, others;
    check(ferry_address_export(server->comm, &own));
    check(ferry_send(server->router, other, TAG, &own, sizeof(own)));
    check(ferry_recv(server->router, other, TAG, &others, sizeof(others), NULL));
    check(ferry_peer_add(server->comm, &others, peer));

    ferry_channel_options options;
    ferry_channel *channel;
    memset(&options, 0, sizeof(options));
    options.poster = options.waiter = FERRY_SIDE_HOST;
    check(ferry_channel_open(server->comm, *peer, &options, &channel));
    return channel;
}

static void serve(const struct server *server, int decoder, ferry_piece *pieces, ferry_ref list)
{
    int peer;
    struct request request;
    ferry_region *theirs;
    const ferry_port port = ferry_channel_port(connect_to(server, decoder, &peer));
    check(ferry_recv(server->comm, peer, TAG, &request, sizeof(request), NULL));
    check(ferry_region_import(server->comm, &request.cache, &theirs));

    /* One trigger for all the pages, however they are scattered at either end. */
    for (int i = 0; i < PROMPT_PAGES; i++) {
        pieces[i].bytes = sizeof(on_host.page[0]);
        pieces[i].to_offset = (uint64_t)request.pages[i] * pieces[i].bytes;
        pieces[i].from_offset = (uint64_t)source_page(request.prompt, i) * pieces[i].bytes;
    }
    check_port(ferry_put_list(&port, ferry_region_ref(theirs), ferry_region_ref(server->region), list, 0,
                              PROMPT_PAGES));
    check_port(ferry_signal(&port));

    /* The decode server leaves once it has its pages. The list and its peer number can then be reused. */
    require(ferry_wait(&port, 1) == FERRY_ERR_PEER_GONE, "the decode server did not leave");
    check(ferry_peer_drop(server->comm, peer));
    check(ferry_region_release(theirs));
}

static void prefill(const struct server *server)
{
    static ferry_piece pieces[PROMPT_PAGES]; /* the proxy reads the list, so it is in host memory */
    ferry_region *list;
    for (int page = 0; page < PAGES; page++)
        for (int i = 0; i < PAGE_WORDS; i++)
            on_host.page[page][i] = word_at(page, i);
    copy(server->cache, &on_host, sizeof(on_host));
    check(ferry_region_register(server->comm, pieces, sizeof(pieces), &list));
    for (int decoder = 1; decoder < ferry_comm_size(server->router); decoder++)
        serve(server, decoder, pieces, ferry_region_ref(list));
}

static void decode(const struct server *server, int prompt)
{
    int peer;
    struct request request;
    const ferry_port port = ferry_channel_port(connect_to(server, PREFILL, &peer));
    request.prompt = prompt;
    for (int i = 0; i < PROMPT_PAGES; i++)
        request.pages[i] = PAGES - 1 - 3 * i;
    check(ferry_region_export(server->region, &request.cache));
    check(ferry_send(server->comm, peer, TAG, &request, sizeof(request)));
    check_port(ferry_wait(&port, 1));
    check(ferry_peer_drop(server->comm, peer)); /* after this, the peer cannot write to the cache */

    copy(&on_host, server->cache, sizeof(on_host));
    for (int index = 0; index < PROMPT_PAGES; index++)
        for (int i = 0; i < PAGE_WORDS; i++)
            require(on_host.page[request.pages[index]][i] == word_at(source_page(prompt, index), i),
                    "a page is wrong");
}

int main(void)
{
    struct server server = {create_comm(), NULL, NULL, NULL};
    const int rank = ferry_comm_rank(server.router);
    require(ferry_comm_size(server.router) > 1, "this example takes at least 2 ranks");
    check(ferry_comm_split(server.router, rank, 0, NULL, &server.comm));
    check(ferry_alloc(server.comm, FERRY_MEMORY_AUTO, sizeof(*server.cache), (void **)&server.cache));
    check(ferry_region_register(server.comm, server.cache, sizeof(*server.cache), &server.region));

    if (rank == PREFILL)
        prefill(&server);
    else
        decode(&server, rank);
    printf("rank %d: right, as the %s server\n", rank, rank == PREFILL ? "prefill" : "decode");

    check(ferry_comm_destroy(server.comm));
    check(ferry_comm_destroy(server.router));
    check(ferry_free(server.cache));
    return 0;
}
