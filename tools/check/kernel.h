/*
 * Declares the kernel that checks a pair. Both ranks run the same steps against each other, at the same time.
 */
#ifndef FERRY_CHECK_KERNEL_H
#define FERRY_CHECK_KERNEL_H

#include "harness/kernel.h"

enum action {
    DO_PUT,
    DO_PUT_SIGNAL,
    DO_TIMED_PUTS,
    DO_INLINE,
    DO_INLINE_SIGNAL,
    DO_GET,
    DO_PUT_STRIDED,
    DO_GET_STRIDED,
    DO_PUT_LIST,
    DO_GET_LIST,
    DO_ADD,
    DO_SIGNAL_WORD, /* a put of all but the last word, which is then signalled */
    DO_STORE,       /* this and the next are on the memory channel */
    DO_LOAD,
};

enum { MOST_STEPS = 32, MOST_BLOCKS = 16 };

/* Whatever the action, it leaves the bytes at the peer's `from` at this rank's `to`. */
struct step {
    enum action action;
    uint64_t to, from, bytes;
    ferry_strides strides;
    ferry_piece pieces[MOST_BLOCKS]; /* the same blocks, as a list */
    uint64_t own_word, peers_word;   /* the last 8 bytes of the block at `from`, or all that it has */
    uint64_t probe; /* a late byte, to be read as soon as the step's signal or flush has completed */
    unsigned char probe_value;
    bool probe_was_wrong;
};

/* In host memory, where the kernel and the proxy both reach it. */
struct script {
    struct step steps[MOST_STEPS];
    unsigned count, done;
    int status;
    uint64_t fastest_ns; /* of the timed puts */
};

DECLARE_KERNEL(follow_script)
{
    ferry_port port;
    ferry_memory_port memory_port; /* its key is 0 if there is none */
    ferry_ref own, peers, lists;
    unsigned char *base; /* of `own` */
    struct script *script;
};

#endif
