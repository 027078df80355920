/* The kernels for calls by warps and blocks, and for packets on a port. */
#include "test/conformance/crew_kernels.h"

WORKER_FN ferry_crew crew_of(enum crew_kind kind)
{
    const ferry_crew alone = {0, 1};
#ifdef __CUDA_ARCH__
    if (kind != BY_THREAD)
        return kind == BY_WARP ? ferry_warp() : ferry_block();
#endif
    (void)kind;
    return alone;
}

#define COPY_WITH(call)                                                          \
    call(&in->port, FERRY_AT(in->heap, (char *)in->heap.base + piece.to_offset), \
         FERRY_AT(in->heap, (char *)in->heap.base + piece.from_offset), piece.bytes)

WORKER_FN int copy_piece(const struct copy_by_crews_arguments *in, ferry_piece piece)
{
    if (in->kind == BY_THREAD)
        return in->op == GET ? COPY_WITH(ferry_get) : COPY_WITH(ferry_put_signal);
    if (in->op == PUT)
        return in->kind == BY_WARP ? COPY_WITH(ferry_put_warp) : COPY_WITH(ferry_put_block);
    if (in->op == GET)
        return in->kind == BY_WARP ? COPY_WITH(ferry_get_warp) : COPY_WITH(ferry_get_block);
    return in->kind == BY_WARP ? COPY_WITH(ferry_put_signal_warp) : COPY_WITH(ferry_put_signal_block);
}

KERNEL(copy_by_crews)
{
    const ferry_crew crew = crew_of(in->kind);
    int status = FERRY_OK;
    for (uint64_t i = self.id / crew.size; i < in->count && status == FERRY_OK; i += self.count / crew.size) {
        const ferry_piece piece = in->pieces[i];
        fill_share(crew, (unsigned char *)in->heap.base, piece, in->seed);
        status = copy_piece(in, piece);
    }
    in->statuses[self.id] = status;
}

KERNEL(carry_packets)
{
    const ferry_crew crew = {self.id, self.count};
    int status;
    if (in->sends)
        status =
            ferry_port_packets_put(&in->port, crew, in->region, in->offset, in->data, in->bytes, in->flag);
    else if (in->timeout_ns == 0)
        status = ferry_port_packets_wait(&in->port, crew, in->data, in->packets, in->bytes, in->flag);
    else
        status = ferry_port_packets_wait_within(&in->port, crew, in->data, in->packets, in->bytes, in->flag,
                                                in->timeout_ns);
    in->statuses[self.id] = status;
}
