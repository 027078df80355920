/*
 * Defines the macro that declares a mock driver call, and the mock machine. The object behind a handle is
 * never freed, so that a use after destruction can be detected.
 */
#ifndef FERRY_TEST_MOCK_CALLS_H
#define FERRY_TEST_MOCK_CALLS_H

#include <cuda.h>
#include <cudaTypedefs.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

#include "test/support/violation.h"

/* One lock guards everything. Calls hold it, and so does a stream while it runs an operation. */
extern pthread_mutex_t lock;
extern unsigned long outstanding;

enum need { NEEDS_NOTHING, NEEDS_INIT, NEEDS_CONTEXT };

struct call {
    const char *name;
    int version;
    enum need need;
    void (*function)(void);
    unsigned long successes, fails_at;
    bool will_fail, fails_for_good;
    struct call *next;
};

extern struct call imports_by_fd, imports_by_fabric;

void call_register(struct call *call);
CUresult call_enter(struct call *call, const void *caller);
CUresult call_leave(struct call *call, CUresult result);

/* Followed by the body. The signature is checked against that version's in cudaTypedefs.h. */
#define CALL(base, pinned, needs, parameters, arguments)                                         \
    static CUresult body_##base parameters;                                                      \
    static struct call call_##base = {.name = "cu" #base, .version = (pinned), .need = (needs)}; \
    static CUresult entry_##base parameters                                                      \
    {                                                                                            \
        const CUresult refusal = call_enter(&call_##base, __builtin_return_address(0));          \
        return call_leave(&call_##base, refusal ? refusal : body_##base arguments);              \
    }                                                                                            \
    __attribute__((constructor)) static void register_##base(void)                               \
    {                                                                                            \
        const PFN_cu##base##_v##pinned checked = entry_##base;                                   \
        call_##base.function = (void (*)(void))checked;                                          \
        call_register(&call_##base);                                                             \
    }                                                                                            \
    static CUresult body_##base parameters

/* Leaves the call with CUDA_ERROR_<error> unless the condition holds. */
#define REQUIRE(condition, error)      \
    do {                               \
        if (!(condition))              \
            return CUDA_ERROR_##error; \
    } while (0)

#define TRY(step)                        \
    do {                                 \
        const CUresult failure = (step); \
        if (failure != CUDA_SUCCESS)     \
            return failure;              \
    } while (0)

enum { MOST_GPUS = 16, MOST_PEERS = 64, NO_IMEX = -1 };

#define GPU_BYTES ((size_t)80 << 30)

struct machine {
    bool started;
    int gpus, gpu_set, node, imex, clique, write_ordering, multicast_mib, switch_slots;
    bool peer_access, peer_stores, peer_routing, peer_atomics, multimem, dmabuf, death_faults, eager;
};

extern struct machine machine;
extern bool skips_kernels;

bool is_gpu(int gpu);

struct CUctx_st {
    int gpu;
    unsigned long long id; /* new after a reset */
    bool primary, destroyed;
    bool has_faulted; /* it runs nothing more, and its calls fail */
    CUcontext whole;  /* of a green context, the primary one */
    CUcontext peers[MOST_PEERS];
    int peer_count;
    CUstream default_stream;
};

/* The calling thread's context, or NULL. For a green context, current() gives the primary one. */
CUcontext current(void);
CUcontext current_or_green(void);

/* The active primary context, or NULL. */
CUcontext primary_of(int gpu);

/* Whether the kernels of `context` may touch the memory of `owner`. */
bool context_reaches(CUcontext context, CUcontext owner);

#endif
