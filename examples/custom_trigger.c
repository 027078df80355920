/*
 * A custom trigger: a kernel has the proxy thread run a function of yours. The kernel names a record by its
 * key. The handler looks the key up in an index that only the host has, and sends that record to the peer.
 * Run it alone, or with: mpirun -np 2 custom_trigger
 */
#include "example.h"

enum { RECORDS = 64, RECORD_WORDS = 32 };

struct store {
    uint64_t own[RECORDS][RECORD_WORDS], received[RECORDS][RECORD_WORDS];
};

struct index {
    ferry_ref ref;
    uint64_t keys[RECORDS];
};

KERNEL_FN uint64_t key_of(unsigned number)
{
    return number * 0x9e3779b97f4a7c15U;
}

/*
 * The handler, which runs on the proxy thread and so must not block or call CUDA. The payload holds the key,
 * and the offset at the peer.
 */
static int send_record(void *context, ferry_channel *channel, const ferry_payload *payload,
                       ferry_ticket ticket)
{
    const struct index *index = (const struct index *)context;
    const size_t bytes = RECORD_WORDS * sizeof(uint64_t);
    (void)ticket; /* for a handler that finishes later, on another thread */
    for (size_t row = 0; row < RECORDS; row++) {
        if (index->keys[row] != payload->word[0])
            continue;
        const int status =
            ferry_handler_put(channel, index->ref, payload->word[1], index->ref, row * bytes, bytes);
        return status == FERRY_OK ? ferry_handler_signal(channel) : status;
    }
    return FERRY_ERR_ARGUMENT; /* fails the channel */
}

/* Each thread asks the handler for some records. Thread 0 then waits for the peer's. */
KERNEL send_records(ferry_port port, ferry_handler handler, const struct store *store, int *kernel_status)
{
    const ferry_crew block = ferry_block();
    int status = FERRY_OK;
    for (unsigned number = block.member; number < RECORDS && status == FERRY_OK; number += block.size) {
        const ferry_payload payload = {{key_of(number), ferry_offset(store, store->received[number])}};
        ferry_ticket ticket = {0};
        status = ferry_call(&port, handler, &payload, &ticket);
        if (status == FERRY_OK)
            status = ferry_ticket_wait(&port, ticket); /* the handler has run, and its put has arrived */
    }
    if (!sync_failed(status) && block.member == 0)
        status = ferry_wait(&port, RECORDS); /* one signal for each of the peer's records */
    if (status != FERRY_OK)
        *kernel_status = status;
}

/* The contents of a rank's record, which its peer can compute too. */
static uint64_t word_of(int rank, unsigned number, unsigned i)
{
    return key_of(number) + (uint64_t)rank * RECORD_WORDS + i;
}

int main(void)
{
    static struct store on_host;
    struct index index;
    ferry_comm *comm = create_comm();
    const int rank = ferry_comm_rank(comm), peer = ferry_comm_size(comm) - 1 - rank;
    for (unsigned number = 0; number < RECORDS; number++) {
        const unsigned row = (37 * number + (unsigned)rank) % RECORDS;
        index.keys[row] = key_of(number);
        for (unsigned i = 0; i < RECORD_WORDS; i++)
            on_host.own[row][i] = word_of(rank, number, i);
    }

    struct store *store;
    int *kernel_status;
    ferry_region *region;
    ferry_channel *channel;
    ferry_handler handler;
    check(ferry_alloc(comm, FERRY_MEMORY_AUTO, sizeof(*store), (void **)&store));
    check(ferry_alloc(comm, FERRY_MEMORY_HOST, sizeof(*kernel_status), (void **)&kernel_status));
    copy(store, &on_host, sizeof(on_host));
    check(ferry_region_share(comm, store, sizeof(*store), &region));
    check(ferry_channel_open(comm, peer, NULL, &channel));
    index.ref = ferry_region_ref(region);
    check(ferry_handler_add(comm, send_record, &index, &handler));

    RUN(send_records, RECORDS, ferry_channel_port(channel), handler, store, kernel_status);
    check_port(*kernel_status);
    copy(&on_host, store, sizeof(on_host));
    for (unsigned number = 0; number < RECORDS; number++)
        for (unsigned i = 0; i < RECORD_WORDS; i++)
            require(on_host.received[number][i] == word_of(peer, number, i), "a record is wrong");
    printf("rank %d: right, with %d records from rank %d\n", rank, RECORDS, peer);

    check(ferry_comm_destroy(comm));
    check(ferry_free(store));
    check(ferry_free(kernel_status));
    return 0;
}
