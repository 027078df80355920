/*
 * Decides which of the library's calls fails. The victim is one rank, with every thread that it starts. A
 * call is identified by its stack and by how often that stack has occurred, which does not depend on how
 * threads interleave.
 */
#ifndef FERRY_TEST_FAULTS_INJECTOR_H
#define FERRY_TEST_FAULTS_INJECTOR_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum { MOST_FRAMES = 24, MOST_SITES = 4096 };

enum fault_kind {
    FAULT_OF_CALL,
    FAULT_OF_HEAP,   /* which can also be made to last */
    FAULT_OF_SOCKET, /* a control socket breaks, so errors name the peer and not the call */
};

struct call_site {
    const char *call;  /* both are constants, which a fork leaves at their addresses */
    const char *cause; /* what an error should say */
    enum fault_kind kind;
    uint32_t frames[MOST_FRAMES]; /* offsets in the program, innermost first, then zeros */
    unsigned count;
    bool is_skipped;
};

struct fault {
    struct call_site site;
    unsigned occurrence; /* from 0 */
    bool lasts;          /* from then on the victim gets no heap memory */
};

/* In memory that the ranks share with the sweep. */
struct plan {
    bool is_dry_run; /* nothing fails, and the victim's sites are listed */
    struct fault fault;
    atomic_bool was_injected;
    unsigned site_count;
    struct call_site sites[MOST_SITES];
};

void injector_set_plan(struct plan *shared_plan);
void injector_arm(bool is_armed);

/* A thread that the library starts inherits it. The victim clears it around driver calls of its own. */
extern _Thread_local bool is_victim;

bool injector_is_in_program(const void *address);

/* `caller` is the call's return address. */
bool injector_should_fail(const char *call, enum fault_kind kind, const char *cause, const void *caller);

/* In a dry run, marks the site of this thread's last call so that it is never made to fail. */
void injector_skip_last_site(void);

#define SHOULD_FAIL(call, kind, cause) injector_should_fail(call, kind, cause, __builtin_return_address(0))

#endif
