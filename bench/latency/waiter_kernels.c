/* The kernels that wait for a word during a ping-pong, and that raise the word afterwards. */
#include "bench/latency/waiter_kernels.h"

KERNEL(wait_for_word)
{
    ferry_u64 seen = 0;
    ferry_store_sys(&in->started[self.id], in->goal);
    in->statuses[self.id] = ferry_word_wait(&in->port, in->word, in->goal, &seen);
    in->seen[self.id] = seen;
}

KERNEL(raise_word)
{
    const int status = ferry_signal_word(&in->port, in->word, 0, 1);
    *in->status = status == FERRY_OK ? ferry_flush(&in->port) : status;
}
