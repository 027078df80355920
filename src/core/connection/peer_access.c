/*
 * The proof loads the peer's signature, which shows that the mapping leads to the peer's memory. It then
 * stores a word and loads it back. These are copies to and from pinned memory on a stream of their own, so
 * they need no free SM, and no driver call by the peer.
 */
#include "core/connection/peer_access.h"

#include "base/descriptor.h"
#include "core/connection/connection.h"

#define PROOF_NS (5 * FERRY_SECOND)
#define GRACE_NS (200 * FERRY_MS)

static uint64_t signature_of(const struct ferry_buffer_name *gpu_words)
{
    return gpu_words->process.word[0] ^ gpu_words->serial;
}

/* ---- The owner ---- */

int ferry_peer_access_prepare(ferry_comm *comm)
{
    const uint64_t signature = signature_of(&comm->gpu_words->name);
    return ferry_stream_fill(comm->gpu, comm->stream, comm->gpu_words->base + FERRY_PROOF_OFFSET, &signature,
                             sizeof(signature), ferry_deadline(comm->timeout_ns));
}

/* The range starts with the signature, and ends with the peer's word. */
int ferry_serve_proof(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply)
{
    struct ferry_mem_handle handle;
    (void)request;
    if (!comm->gpu_words)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "rank %d has no GPU", comm->rank);
    const int status = ferry_memory_export_buffer(comm->gpu_words, &handle, &reply->fd);
    handle.offset = FERRY_PROOF_OFFSET;
    handle.address += FERRY_PROOF_OFFSET;
    handle.bytes = (uint64_t)(peer + 1) * FERRY_PROOF_STRIDE + sizeof(uint64_t);
    FERRY_REPLY_WITH(reply, handle);
    return status;
}

/* ---- The importer ---- */

static int map_words(ferry_comm *comm, const struct ferry_proxy_connection *connection, uint64_t deadline,
                     struct ferry_memory *words)
{
    struct ferry_mem_handle handle;
    struct ferry_memory mapped;
    struct ferry_segment_source source = {-1, NULL};
    const struct ferry_request request = {FERRY_REQUEST_PROOF,         NULL, 0, &handle, sizeof(handle),
                                          .reply_fd = &source.first_fd};
    int status = ferry_oob_request(comm->oob, connection->peer, &request, deadline);
    if (status == FERRY_OK && (handle.buffer.type != FERRY_TYPE_VMM || handle.buffer.segments != 1 ||
                               handle.bytes < 2 * sizeof(uint64_t)))
        status = ferry_fail(FERRY_ERR_DENIED, "the reply from rank %d is malformed", connection->peer);
    if (status == FERRY_OK)
        status = connection->transport->attach(connection->link, &handle, &source, &mapped);
    ferry_close(&source.first_fd);
    if (status == FERRY_OK)
        *words = mapped;
    return status;
}

/* The driver's call may use up the time, by waiting for a kernel, so the copy then gets a little more. */
static int copy_word(const ferry_comm *comm, struct ferry_stream *stream, void *to, const void *from,
                     uint64_t deadline)
{
    uint64_t soon = ferry_deadline(PROOF_NS);
    const int status = ferry_stream_fill(comm->gpu, stream, to, from, sizeof(uint64_t), MIN(soon, deadline));
    soon = ferry_deadline(GRACE_NS);
    return status == FERRY_ERR_TIMEOUT ? ferry_stream_wait(comm->gpu, stream, MIN(soon, deadline)) : status;
}

/* `pinned` has room for two words. */
static int load_and_store(const ferry_comm *comm, struct ferry_stream *stream, uint64_t *pinned,
                          uint64_t deadline, struct ferry_peer_access *access)
{
    const uint64_t signature = signature_of(&access->words.buffer->name);
    char *word = access->words.base + access->words.bytes - sizeof(uint64_t);
    pinned[0] = ~signature;
    pinned[1] = ferry_now_ns(); /* unlike what an earlier proof has left there */
    int status = copy_word(comm, stream, pinned, access->words.base, deadline);
    if (status == FERRY_OK && pinned[0] != signature) {
        access->verdict = FERRY_ACCESS_MISREADS;
        return FERRY_OK;
    }
    if (status == FERRY_OK)
        status = copy_word(comm, stream, word, &pinned[1], deadline);
    if (status == FERRY_OK)
        status = copy_word(comm, stream, pinned, word, deadline);
    if (status == FERRY_OK)
        access->verdict = pinned[0] == pinned[1] ? FERRY_ACCESS_WORKS : FERRY_ACCESS_LOSES_STORES;
    return status;
}

/* A failure leaves the mapping unproven, and the next use tries again. */
static int prove(ferry_comm *comm, uint64_t deadline, struct ferry_peer_access *access)
{
    struct ferry_stream *stream = NULL;
    struct ferry_sync_slot slot = {NULL, 0};
    int status = ferry_sync_pool_take(&comm->host_slots, &slot);
    if (status == FERRY_OK)
        status = ferry_sync_pool_pin(&comm->host_slots, slot, comm->gpu);
    if (status == FERRY_OK)
        status = ferry_stream_create(comm->gpu, &stream);
    if (status == FERRY_OK) {
        status = load_and_store(comm, stream, slot.address, deadline, access);
        ferry_stream_destroy(comm->gpu, stream);
    }
    /* After a timeout, a copy may yet write the slot. */
    if (status != FERRY_ERR_TIMEOUT)
        ferry_sync_pool_give_back(&comm->host_slots, slot);
    if (status != FERRY_ERR_TIMEOUT || ferry_expired(deadline))
        return status;
    access->verdict = FERRY_ACCESS_STALLS;
    return FERRY_OK;
}

static int explain(enum ferry_access_verdict verdict, int peer)
{
    static const char *const faults[] = {
        [FERRY_ACCESS_MISREADS] = "a load through it gave wrong data",
        [FERRY_ACCESS_LOSES_STORES] = "a store through it was lost",
        [FERRY_ACCESS_STALLS] = "a copy did not finish in time (a running kernel can cause that too)"};
    if (verdict == FERRY_ACCESS_WORKS)
        return FERRY_OK;
    return ferry_fail(FERRY_ERR_UNSUPPORTED, "the mapping of the GPU of rank %d does not work: %s", peer,
                      faults[verdict]);
}

/*
 * A copy also stalls if its stream shares a hardware queue with a waiting kernel's. What breaks PCIe does not
 * touch NVLink, so there a stall is put down to that. Only NVLink has all the atomics.
 */
static int check_proof(ferry_comm *comm, const struct ferry_proxy_connection *connection, uint64_t deadline)
{
    struct ferry_peer_access *access = &comm->connections->peers[connection->peer].access;
    if (access->verdict != FERRY_ACCESS_UNPROVEN)
        return explain(access->verdict, connection->peer);
    const bool is_nvlink = !connection->link->lacks_atomics;
    if (is_nvlink && comm->connections->skips_nvlink_proofs)
        return FERRY_OK;
    int status = access->words.buffer ? FERRY_OK : map_words(comm, connection, deadline, &access->words);
    if (status == FERRY_OK)
        status = prove(comm, deadline, access);
    if (status != FERRY_OK)
        return status;
    if (is_nvlink && access->verdict == FERRY_ACCESS_STALLS) {
        ferry_log(FERRY_LOG_INFO, "rank %d uses NVLink without a proof, since its GPU is too busy to copy",
                  comm->rank);
        comm->connections->skips_nvlink_proofs = true;
        access->verdict = FERRY_ACCESS_WORKS;
    }
    if (explain(access->verdict, connection->peer) != FERRY_OK)
        ferry_log(FERRY_LOG_WARN,
                  "rank %d avoids peer access, because %s (PCIe ACS and IOMMUs are the usual causes)",
                  comm->rank, ferry_last_error());
    return explain(access->verdict, connection->peer);
}

int ferry_peer_access_check(ferry_comm *comm, const struct ferry_connection *connection,
                            const struct ferry_mem_handle *mem_handle, uint64_t deadline)
{
    const struct ferry_proxy_connection *proxy = &connection->proxy;
    const char *own_uuid = comm->peer_infos[comm->rank].locality.gpu_uuid;
    const char *peers_uuid = comm->peer_infos[proxy->peer].locality.gpu_uuid;
    const int64_t level = comm->options.p2p_level;
    if (!ferry_type_is_on_gpu(mem_handle->buffer.type) || mem_handle->bytes == 0 || proxy->loops_back ||
        !(proxy->transport->capabilities & FERRY_CAP_GPU_MEMORY))
        return FERRY_OK;
    if (level == FERRY_P2P_LEVEL_NONE)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "FERRY_P2P_LEVEL is none");
    if (strcmp(own_uuid, peers_uuid) == 0)
        return FERRY_OK;
    const bool is_limited =
        level != FERRY_AUTO && level != FERRY_P2P_LEVEL_SYS && ferry_is_on_this_node(comm, proxy->peer);
    const int status =
        is_limited ? ferry_nvml_check_p2p(own_uuid, peers_uuid, (enum ferry_p2p_level)level) : FERRY_OK;
    return status == FERRY_OK ? check_proof(comm, proxy, deadline) : status;
}
