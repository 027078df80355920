#include "transport/transport.h"

#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/copy.h"
#include "base/text.h"
#include "transport/net/network.h"

/* A copy this long would not stay in a core's cache anyway. */
enum { LONG_COPY = 2 << 20 };

static const struct ferry_transport *transports[FERRY_MAX_TRANSPORTS] = {
    &ferry_cuda_ipc_transport,  &ferry_shm_transport,
#ifdef FERRY_HAS_VERBS
    &ferry_verbs_transport,
#endif
#ifdef FERRY_HAS_UCX
    &ferry_ucx_transport,
#endif
#ifdef FERRY_HAS_LIBFABRIC
    &ferry_libfabric_transport,
#endif
    &ferry_tcp_transport,
};

const struct ferry_transport *ferry_transport_at(int index)
{
    return index >= 0 && index < FERRY_MAX_TRANSPORTS ? transports[index] : NULL;
}

static bool has_own_nics(const struct ferry_transport *transport)
{
    glob_t found = {0};
    const bool has_some =
        transport->own_nics && glob(transport->own_nics, GLOB_BRACE | GLOB_NOSORT, NULL, &found) == 0;
    globfree(&found);
    return has_some;
}

int ferry_transport_in_turn(int turn)
{
    int first = 0;
    while (ferry_transport_at(first) && !transports[first]->network)
        first++;
    for (int index = turn; index >= first && ferry_transport_at(index); index++)
        if (has_own_nics(transports[index]))
            return turn == first ? index : turn - 1;
    return turn;
}

const char *ferry_transport_name(int index)
{
    const struct ferry_transport *transport = ferry_transport_at(index);
    return transport ? transport->name : NULL;
}

int ferry_transport_find(const char *name)
{
    char names[160] = "auto";
    for (int i = 0; ferry_transport_at(i); i++) {
        if (ferry_text_equal(name, transports[i]->name))
            return i;
        ferry_append(names, sizeof(names), ", %s", transports[i]->name);
    }
    return ferry_fail(FERRY_ERR_ARGUMENT, "this build has no transport \"%.40s\"; allowed: %s", name, names);
}

void ferry_transport_register(const struct ferry_transport *transport)
{
    int index = 0;
    while (index < FERRY_MAX_TRANSPORTS - 1 && transports[index])
        index++;
    transports[index] = transport;
}

int ferry_transport_reaches(const struct ferry_transport *transport, const struct ferry_locality *here,
                            const struct ferry_locality *there)
{
    if (transport->network || ferry_token_equal(here->node, there->node))
        return FERRY_OK;
    if (!(transport->capabilities & FERRY_CAP_NVLINK_FABRIC))
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "the peer is on another node");
    if (!here->sample.has_fabric_handle || !there->sample.has_fabric_handle)
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "the peer is on another node, and fabric handles do not work %s",
                          here->sample.has_fabric_handle ? "there" : "here");
    if (here->nvlink_domain != 0 && there->nvlink_domain != 0 && here->nvlink_domain != there->nvlink_domain)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "the peer is in another NVLink domain");
    /* Two nodes may both have fabric handles and yet be in different IMEX domains. */
    if (ferry_gpu_try_segment(here->gpu, &there->sample) != FERRY_OK)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "the peer is in another NVLink fabric: %s",
                          ferry_last_error());
    return FERRY_OK;
}

void ferry_link_destroy(const struct ferry_transport *transport, struct ferry_link *link)
{
    if (transport->network)
        transport->network->disconnect(link);
    else
        free(link);
}

static void copy_blocks(const struct ferry_op *op, uint64_t first, uint64_t bytes)
{
    const bool is_long = op->bytes >= LONG_COPY;
    uint64_t block = first < op->bytes ? 0 : first / op->bytes;
    for (uint64_t within = first - block * op->bytes; bytes > 0; block++, within = 0) {
        const uint64_t part = op->bytes - within < bytes ? op->bytes - within : bytes;
        char *to = op->to->base + op->to_offset + block * op->strides.to_stride + within;
        const char *from = op->from->base + op->from_offset + block * op->strides.from_stride + within;
        if (is_long)
            ferry_copy_past_caches(to, from, part);
        else
            memmove(to, from, part);
        bytes -= part;
    }
}

/* [word] Pairs with any release of it. A get of an aligned word is one load, so that it can poll. */
static bool get_word(const struct ferry_op *op)
{
    const char *from = op->from->base + op->from_offset;
    if (ferry_op_bytes(op) != sizeof(uint64_t) || op->bytes != sizeof(uint64_t) ||
        (uintptr_t)from % sizeof(uint64_t) != 0)
        return false;
    const uint64_t word = __atomic_load_n((const uint64_t *)from, __ATOMIC_ACQUIRE);
    memcpy(op->to->base + op->to_offset, &word, sizeof(word));
    return true;
}

void ferry_op_execute_on_cpu(const struct ferry_op *op, uint64_t first, uint64_t bytes)
{
    char *to = op->to->base + op->to_offset;
    switch (op->kind) {
    case FERRY_OP_PUT:
    case FERRY_OP_GET:
        if (op->from && (op->kind == FERRY_OP_PUT || !get_word(op)))
            copy_blocks(op, first, bytes);
        break;
    case FERRY_OP_INLINE:
        /* [add] A word that is being watched is never torn, and a set of one is a signal. */
        if (bytes == sizeof(op->value) && (uintptr_t)to % bytes == 0)
            __atomic_store_n((uint64_t *)to, op->value, __ATOMIC_RELEASE);
        else
            memcpy(to, &op->value, bytes);
        break;
    case FERRY_OP_ADD:
    case FERRY_OP_ADD_BEHIND:
        /* [add] Pairs with the acquire in ferry_await_word(). */
        __atomic_fetch_add((uint64_t *)to, op->value, __ATOMIC_RELEASE);
        break;
    case FERRY_OP_SIGNAL:
    case FERRY_OP_SIGNAL_BEHIND:
        ferry_store_signal(op->to, op->to_offset, op->value);
        break;
    case FERRY_OP_DRAIN:
        break;
    }
}

bool ferry_op_advance_on_cpu(struct ferry_op *op, uint64_t *budget)
{
    uint64_t bytes = ferry_op_bytes(op) - op->mark;
    if (op->from) {
        /* A short block takes as long as a cache line. */
        const uint64_t weight = op->strides.blocks > 0 && op->bytes < 64 ? 64 / op->bytes : 1;
        bytes = bytes * weight < *budget ? bytes : *budget / weight;
        *budget -= bytes * weight;
    }
    ferry_op_execute_on_cpu(op, op->mark, bytes);
    op->mark += bytes;
    return op->mark == ferry_op_bytes(op);
}

struct ferry_op ferry_op_part(const struct ferry_op *op, uint64_t first, uint64_t most)
{
    struct ferry_op part = *op;
    const uint64_t block = first / op->bytes;
    const uint64_t within = first % op->bytes;
    const uint64_t blocks = MIN(most, ferry_op_bytes(op) - first) / op->bytes;
    part.to_offset += block * op->strides.to_stride + within;
    part.from_offset += block * op->strides.from_stride + within;
    part.bytes = MIN(most, op->bytes - within);
    part.strides.blocks = blocks > 1 ? blocks : 0;
    return part;
}
