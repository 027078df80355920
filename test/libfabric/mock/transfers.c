/*
 * The mock's messages, writes and reads. Each takes steps at its source and at its target, when that end is
 * polled:
 *   - a completion promises no more than its flags ask for;
 *   - a write to host memory is placed in two steps, its end first;
 *   - a write to GPU memory is visible only when the same endpoint reads GPU memory.
 */
#include <stdio.h>

#include "test/libfabric/mock/internal.h"

enum { PROVIDERS_ERRNO = 77 };

struct transfer {
    uint64_t kind; /* FI_SEND, FI_RECV, FI_WRITE or FI_READ */
    enum { LEAVING, ARRIVING, HALF_WRITTEN, RETURNING } stage;
    uint64_t source, target; /* endpoints' numbers */
    void *context;           /* NULL if it has no completion, or has had it */
    size_t count, bytes;
    struct piece own[MOST_PIECES];
    struct fi_rma_iov remote[MOST_PIECES];
    int error;
    struct transfer *next_hidden;
    char data[];
};

/* ---- Posting ---- */

/* With these modes the context is the provider's, until the completion. */
static bool owns_contexts(const struct endpoint *endpoint)
{
    return (endpoint->domain->provider->mode & (FI_CONTEXT | FI_CONTEXT2)) != 0;
}

static struct transfer *begin(struct endpoint *endpoint, uint64_t kind, const struct fi_msg *message)
{
    const struct provider *provider = endpoint->domain->provider;
    size_t bytes = 0;
    for (size_t i = 0; i < message->iov_count; i++)
        bytes += message->msg_iov[i].iov_len;
    if (!endpoint->is_enabled || message->iov_count > provider->iov_limit || bytes > provider->most_bytes)
        violation("a transfer is too large, or its endpoint is not enabled");
    struct transfer *made = mock_alloc(sizeof(*made) + (kind == FI_RECV ? 0 : bytes));
    *made = (struct transfer){.kind = kind,
                              .source = endpoint->number,
                              .context = message->context,
                              .count = message->iov_count,
                              .bytes = bytes};
    for (size_t i = 0; i < made->count && made->context; i++)
        made->own[i] =
            own_piece(endpoint, message->msg_iov[i], message->desc ? message->desc[i] : NULL, kind);
    if (made->context && owns_contexts(endpoint))
        *(struct fi_context2 *)made->context = (struct fi_context2){{made}};
    if (kind == FI_RECV)
        return made;
    if (message->addr >= endpoint->addresses->count || endpoint->addresses->numbers[message->addr] == 0)
        violation("a transfer goes to an address that is not in the vector");
    made->target = endpoint->addresses->numbers[message->addr];
    endpoint->in_flight += made->context != NULL;
    return made;
}

static bool is_full(const struct endpoint *endpoint)
{
    static unsigned asked;
    return endpoint->in_flight == QUEUE_DEPTH || ++asked % 13 == 0;
}

static ssize_t post_receive(struct fid_ep *ep, void *to, size_t bytes, void *descriptor, fi_addr_t from,
                            void *context)
{
    struct endpoint *endpoint = (struct endpoint *)ep;
    const struct fi_msg message = {&(struct iovec){to, bytes}, &descriptor, 1, from, context, 0};
    HOLD_LOCK;
    bag_add(&endpoint->receives, begin(endpoint, FI_RECV, &message));
    return 0;
}

static ssize_t post_send(struct fid_ep *ep, const struct fi_msg *message, uint64_t flags)
{
    struct endpoint *endpoint = (struct endpoint *)ep;
    BEGIN("fi_sendmsg");
    if (!(flags & FI_COMPLETION) || !message->context)
        violation("a send asks for no completion");
    if (is_full(endpoint))
        return -FI_EAGAIN;
    bag_add(&endpoint->due, begin(endpoint, FI_SEND, message));
    return 0;
}

static void travel(struct transfer *transfer);

static ssize_t inject(struct fid_ep *ep, const void *from, size_t bytes, fi_addr_t to)
{
    const struct fi_msg message = {&(struct iovec){(void *)from, bytes}, NULL, 1, to, NULL, 0};
    HOLD_LOCK;
    if (bytes > INJECT_BYTES || ((struct endpoint *)ep)->domain->provider->calls_cuda)
        violation("%zu bytes are injected", bytes);
    if (is_full((struct endpoint *)ep))
        return -FI_EAGAIN;
    struct transfer *made = begin((struct endpoint *)ep, FI_SEND, &message);
    memcpy(made->data, from, bytes);
    travel(made);
    return 0;
}

static ssize_t post_rma(struct endpoint *endpoint, uint64_t kind, const struct fi_msg_rma *rma)
{
    const struct fi_msg message = {rma->msg_iov, rma->desc, rma->iov_count, rma->addr, rma->context, 0};
    if (rma->rma_iov_count > endpoint->domain->provider->rma_iov_limit ||
        rma->rma_iov_count != rma->iov_count)
        violation("a transfer has %zu remote pieces", rma->rma_iov_count);
    if (is_full(endpoint))
        return -FI_EAGAIN;
    struct transfer *made = begin(endpoint, kind, &message);
    memcpy(made->remote, rma->rma_iov, made->count * sizeof(*made->remote));
    bag_add(&endpoint->due, made);
    return 0;
}

static ssize_t post_write(struct fid_ep *ep, const struct fi_msg_rma *rma, uint64_t flags)
{
    BEGIN("fi_writemsg");
    if (!(flags & FI_DELIVERY_COMPLETE) || flags & FI_FENCE)
        violation("a write would complete before it is delivered, or asks for a fence");
    return post_rma((struct endpoint *)ep, FI_WRITE, rma);
}

static ssize_t post_read(struct fid_ep *ep, const struct fi_msg_rma *rma, uint64_t flags)
{
    (void)flags;
    BEGIN("fi_readmsg");
    return post_rma((struct endpoint *)ep, FI_READ, rma);
}

struct fi_ops_msg message_calls = {.recv = post_receive, .sendmsg = post_send, .inject = inject};
struct fi_ops_rma rma_calls = {.writemsg = post_write, .readmsg = post_read};

/* ---- Steps ---- */

static struct transfer *copy_of(const struct transfer *transfer, size_t bytes)
{
    return memcpy(mock_alloc(sizeof(*transfer) + bytes), transfer, sizeof(*transfer) + bytes);
}

static void complete(struct transfer *transfer, int error)
{
    struct endpoint *source = endpoint_with(transfer->source);
    transfer->error = error;
    if (source && transfer->context)
        bag_add(error != 0 ? &source->completions->failed : &source->completions->done, transfer);
    else
        free(transfer);
}

static void travel(struct transfer *transfer)
{
    struct endpoint *target = endpoint_with(transfer->target);
    const int code = injected_error(transfer->kind == FI_SEND ? "message" : "completion");
    transfer->stage = ARRIVING;
    if (target && code == 0)
        bag_add(&target->due, transfer);
    else
        complete(transfer, target ? -code : FI_ECONNRESET);
}

static void leave(struct transfer *transfer)
{
    char *data = transfer->data;
    for (size_t i = 0; i < transfer->count && transfer->kind != FI_READ; data += transfer->own[i++].bytes)
        piece_read(transfer->own[i], data);
    if (transfer->kind == FI_SEND) {
        complete(copy_of(transfer, 0), 0);
        transfer->context = NULL;
    }
    travel(transfer);
}

static void deliver(struct endpoint *target, struct transfer *message)
{
    struct transfer *receive = bag_take_any(&target->receives);
    if (!receive) {
        bag_add(&target->due, message);
        return;
    }
    if (message->bytes > receive->bytes)
        violation("a message is longer than a receive");
    receive->bytes = receive->own[0].bytes = message->bytes;
    piece_write(receive->own[0], message->data);
    complete(receive, 0);
    free(message);
}

/* Of each piece of a write: the first half, the second, or both. */
static bool place_write(const struct endpoint *target, const struct transfer *write, bool first, bool second)
{
    const char *data = write->data;
    struct piece whole;
    for (size_t i = 0; i < write->count; data += write->remote[i++].len) {
        if (!find_piece(target, write->remote[i], FI_REMOTE_WRITE, &whole))
            return false;
        const size_t from = first ? 0 : whole.bytes / 2;
        const size_t to = second ? whole.bytes : whole.bytes / 2;
        if (from < to)
            piece_write((struct piece){whole.address + from, to - from, whole.region}, data + from);
    }
    return true;
}

static void flush_hidden_writes(struct endpoint *source)
{
    for (struct transfer *write; (write = source->first_hidden); free(write)) {
        const struct endpoint *target = endpoint_with(write->target);
        source->first_hidden = write->next_hidden;
        if (target)
            place_write(target, write, true, true);
    }
}

static void write_to(struct endpoint *target, struct endpoint *source, struct transfer *write)
{
    struct piece first;
    if (!find_piece(target, write->remote[0], FI_REMOTE_WRITE, &first)) {
        complete(write, FI_EACCES);
    } else if (first.region->gpu) {
        struct transfer *hidden = copy_of(write, write->bytes);
        *(source->first_hidden ? &source->last_hidden->next_hidden : &source->first_hidden) = hidden;
        source->last_hidden = hidden;
        counts.gpu_writes++;
        complete(write, 0);
    } else if (write->stage == ARRIVING && place_write(target, write, false, true)) {
        write->stage = HALF_WRITTEN;
        bag_add(&target->due, write);
    } else {
        complete(write, place_write(target, write, true, false) ? 0 : FI_EACCES);
    }
}

static void read_from(const struct endpoint *target, struct endpoint *source, struct transfer *read)
{
    char *data = read->data;
    struct piece piece;
    for (size_t i = 0; i < read->count; i++, data += piece.bytes) {
        if (!find_piece(target, read->remote[i], FI_REMOTE_READ, &piece)) {
            complete(read, FI_EACCES);
            return;
        }
        if (piece.region->gpu)
            flush_hidden_writes(source);
        piece_read(piece, data);
    }
    read->stage = RETURNING;
    bag_add(&source->due, read);
}

static void come_back(struct transfer *read)
{
    const char *data = read->data;
    for (size_t i = 0; i < read->count; data += read->own[i++].bytes)
        piece_write(read->own[i], data);
    complete(read, 0);
}

static void step(struct endpoint *here, struct transfer *transfer)
{
    struct endpoint *source = endpoint_with(transfer->source);
    if (transfer->stage == LEAVING)
        leave(transfer);
    else if (transfer->stage == RETURNING)
        come_back(transfer);
    else if (transfer->kind == FI_SEND)
        deliver(here, transfer);
    else if (!source)
        free(transfer);
    else if (transfer->kind == FI_WRITE)
        write_to(here, source, transfer);
    else
        read_from(here, source, transfer);
}

void abandon_transfers(struct endpoint *endpoint)
{
    for (struct transfer *transfer; (transfer = bag_take_any(&endpoint->due));)
        complete(transfer, FI_ECONNRESET);
    while (endpoint->receives.count > 0)
        free(bag_take_any(&endpoint->receives));
    while (endpoint->completions && endpoint->completions->done.count > 0)
        free(bag_take_any(&endpoint->completions->done));
    while (endpoint->completions && endpoint->completions->failed.count > 0)
        free(bag_take_any(&endpoint->completions->failed));
    for (struct transfer *write; (write = endpoint->first_hidden); free(write))
        endpoint->first_hidden = write->next_hidden;
    free(endpoint->due.items);
    free(endpoint->receives.items);
}

/* ---- Completions ---- */

static struct fi_cq_err_entry report(struct endpoint *endpoint, struct transfer *transfer)
{
    const struct fi_cq_err_entry entry = {.op_context = transfer->context,
                                          .flags = transfer->kind,
                                          .len = transfer->kind == FI_RECV ? transfer->bytes : 0,
                                          .err = transfer->error,
                                          .prov_errno = PROVIDERS_ERRNO};
    struct fi_context2 *context = transfer->context;
    if (owns_contexts(endpoint) && !context->internal[0])
        violation("a context was changed, or used for two transfers at once");
    if (owns_contexts(endpoint))
        context->internal[0] = NULL;
    endpoint->in_flight -= transfer->kind != FI_RECV;
    free(transfer);
    return entry;
}

static ssize_t read_completions(struct fid_cq *cq, void *entries, size_t most)
{
    struct completions *completions = (struct completions *)cq;
    struct endpoint *endpoint = completions->endpoint;
    size_t count = 0;
    HOLD_LOCK;
    for (size_t steps = endpoint ? endpoint->due.count / 2 + 1 : 0; steps > 0 && endpoint->due.count > 0;
         steps--)
        step(endpoint, bag_take_any(&endpoint->due));
    if (completions->failed.count > 0)
        return -FI_EAVAIL;
    for (; endpoint && count < most && completions->done.count > 0; count++) {
        const struct fi_cq_err_entry entry = report(endpoint, bag_take_any(&completions->done));
        ((struct fi_cq_msg_entry *)entries)[count] =
            (struct fi_cq_msg_entry){entry.op_context, entry.flags, entry.len};
    }
    return count > 0 ? (ssize_t)count : -FI_EAGAIN;
}

static ssize_t read_failure(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t flags)
{
    struct completions *completions = (struct completions *)cq;
    (void)flags;
    HOLD_LOCK;
    if (completions->failed.count == 0)
        return -FI_EAGAIN;
    *entry = report(completions->endpoint, bag_take_any(&completions->failed));
    return 1;
}

static const char *explain(struct fid_cq *cq, int number, const void *data, char *text, size_t capacity)
{
    (void)cq, (void)data;
    snprintf(text, capacity, "%s", number == PROVIDERS_ERRNO ? FABRIC_MOCK_ERROR_TEXT : "");
    return text;
}

struct fi_ops_cq completion_calls = {.read = read_completions, .readerr = read_failure, .strerror = explain};
