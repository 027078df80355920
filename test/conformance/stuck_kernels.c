/* The kernels of stuck.c. */
#include "test/conformance/stuck_kernels.h"

#define LONGEST_NS 30000000000

WORKER_FN void await_flag(const uint64_t *flag, uint64_t pause_ns)
{
    for (const uint64_t start = ferry_now_ns();
         !ferry_acquire_sys(flag) && ferry_now_ns() - start < LONGEST_NS;)
        worker_pause(pause_ns);
}

WORKER_FN int signal_oneself(const ferry_port *port)
{
    const int status = ferry_signal(port);
    return status == FERRY_OK ? ferry_wait(port, 1) : status;
}

KERNEL(wait_for_copy)
{
    if (self.id == 0) {
        ferry_store_sys(&in->state->started, 1);
        await_flag(&in->state->go, 0);
        int status = in->bytes == 8
                         ? ferry_put_inline_signal(&in->port, in->data, 8, 7, 8)
                         : ferry_put_signal(&in->port, in->data, in->bytes, in->data, 0, in->bytes);
        worker_pause(5000000);
        in->state->bare_status = signal_oneself(&in->bare);
        in->state->status = status == FERRY_OK ? ferry_wait(&in->port, 1) : status;
        ferry_store_sys(&in->state->over, 1);
    } else if (self.id % 32 == 0) {
        await_flag(&in->state->over, 20000000);
    }
    worker_barrier(self);
}

KERNEL(queued)
{
    (void)in;
}

KERNEL(never_launched)
{
    (void)in;
}
