/* The kernel that runs a pair's script of puts, gets, adds and signals. */
#include "tools/check/kernel.h"

enum { TIMED_PUTS = 16, TIMED_NS = 50000000 };

WORKER_FN int time_puts(const struct follow_script_arguments *in, const struct step *step)
{
    int status = FERRY_OK;
    uint64_t fastest_ns = FERRY_FOREVER;
    uint64_t spent_ns = 0;
    for (int i = 0; i < TIMED_PUTS && spent_ns < TIMED_NS && status == FERRY_OK; i++) {
        const uint64_t start = ferry_now_ns();
        status = ferry_put(&in->port, in->peers, step->to, in->own, step->from, step->bytes);
        if (status == FERRY_OK)
            status = ferry_flush(&in->port);
        const uint64_t took_ns = ferry_now_ns() - start;
        fastest_ns = took_ns < fastest_ns ? took_ns : fastest_ns;
        spent_ns += took_ns;
    }
    in->script->fastest_ns = fastest_ns;
    return status;
}

/* Adds in two parts, so that a store in place of an add is detected. */
WORKER_FN int add_twice(const struct follow_script_arguments *in, const struct step *step)
{
    const uint64_t half = step->own_word / 2;
    const int status = ferry_add(&in->port, in->peers, step->to, half);
    return status == FERRY_OK ? ferry_add(&in->port, in->peers, step->to, step->own_word - half) : status;
}

WORKER_FN int put_and_signal_word(const struct follow_script_arguments *in, const struct step *step)
{
    const uint64_t ahead = step->bytes - sizeof(uint64_t);
    const int status = ferry_put(&in->port, in->peers, step->to, in->own, step->from, ahead);
    return status == FERRY_OK ? ferry_signal_word(&in->port, in->peers, step->to + ahead, step->own_word)
                              : status;
}

WORKER_FN int post(const struct follow_script_arguments *in, const struct step *step)
{
    const ferry_port *port = &in->port;
    const uint64_t list = (uint64_t)((const char *)step->pieces - (const char *)in->script);
    switch (step->action) {
    case DO_PUT:
        return ferry_put(port, in->peers, step->to, in->own, step->from, step->bytes);
    case DO_PUT_SIGNAL:
        return ferry_put_signal(port, in->peers, step->to, in->own, step->from, step->bytes);
    case DO_TIMED_PUTS:
        return time_puts(in, step);
    case DO_INLINE:
        return ferry_put_inline(port, in->peers, step->to, step->own_word, step->bytes);
    case DO_INLINE_SIGNAL:
        return ferry_put_inline_signal(port, in->peers, step->to, step->own_word, step->bytes);
    case DO_GET:
        return ferry_get(port, in->own, step->to, in->peers, step->from, step->bytes);
    case DO_PUT_STRIDED:
        return ferry_put_strided(port, in->peers, step->to, in->own, step->from, step->bytes, step->strides);
    case DO_GET_STRIDED:
        return ferry_get_strided(port, in->own, step->to, in->peers, step->from, step->bytes, step->strides);
    case DO_PUT_LIST:
        return ferry_put_list(port, in->peers, in->own, in->lists, list, step->strides.blocks);
    case DO_GET_LIST:
        return ferry_get_list(port, in->own, in->peers, in->lists, list, step->strides.blocks);
    case DO_ADD:
        return add_twice(in, step);
    case DO_SIGNAL_WORD:
        return put_and_signal_word(in, step);
    default:
        return FERRY_ERR_ARGUMENT;
    }
}

/* Waits for only the signal or flush that is ordered after the step's data. */
WORKER_FN int await_data(const struct follow_script_arguments *in, const struct step *step)
{
    ferry_u64 seen = 0;
    int status = FERRY_OK;
    switch (step->action) {
    case DO_GET:
    case DO_GET_STRIDED:
    case DO_GET_LIST:
        return ferry_flush(&in->port);
    case DO_SIGNAL_WORD:
        return ferry_word_wait(&in->port, (const ferry_u64 *)(in->base + step->to + step->bytes) - 1,
                               step->peers_word, &seen);
    case DO_PUT_SIGNAL:
    case DO_INLINE_SIGNAL:
        return ferry_wait(&in->port, 1);
    default:
        status = ferry_signal(&in->port);
        return status == FERRY_OK ? ferry_wait(&in->port, 1) : status;
    }
}

WORKER_FN int copy_directly(const struct follow_script_arguments *in, const struct step *step)
{
    const ferry_crew alone = {0, 1};
    const ferry_memory_port *port = &in->memory_port;
    if (step->action == DO_LOAD)
        return ferry_memory_get(port, alone, in->base + step->to, step->from, step->bytes);
    int status = ferry_memory_put(port, alone, step->to, in->base + step->from, step->bytes);
    if (status == FERRY_OK)
        status = ferry_memory_signal(port);
    return status == FERRY_OK ? ferry_memory_wait(port, 1) : status;
}

/* Wrong data does not end the script, since the peer would be left waiting. */
WORKER_FN int take_step(const struct follow_script_arguments *in, struct step *step)
{
    const volatile unsigned char *probe = in->base + step->probe;
    const bool is_direct = step->action >= DO_STORE;
    int status = is_direct ? copy_directly(in, step) : post(in, step);
    if (status == FERRY_OK && !is_direct)
        status = await_data(in, step);
    if (status != FERRY_OK)
        return status;
    step->probe_was_wrong = *probe != step->probe_value;
    return ferry_flush(&in->port);
}

/* For one thread. */
KERNEL(follow_script)
{
    struct script *script = in->script;
    int status = FERRY_OK;
    unsigned done = 0;
    while (done < script->count && (status = take_step(in, &script->steps[done])) == FERRY_OK)
        done++;
    script->done = done;
    script->status = status;
}
