/*
 * A strict mock of the CUDA driver: a libcuda.so.1 that needs no GPU. It returns the driver's errors, and
 * aborts with the broken rule where the driver's behaviour is undefined or a GPU would fault. cuInit reads:
 *
 *   MOCK_GPUS          how many there are (1)
 *   MOCK_GPU_SET       processes of one node that differ in it do not see each other's GPUs (0)
 *   MOCK_NODE          the node; of another node's handles, only fabric ones open (0)
 *   MOCK_PEER_ACCESS   whether one GPU can reach another's memory (1)
 *   MOCK_PEER_ATOMICS  whether it can add to it (1)
 *   MOCK_PEER_STORES   whether its stores there arrive, or are lost without an error (1)
 *   MOCK_PEER_ROUTING  whether its loads and stores go there, or both to other memory (1)
 *   MOCK_PCI_ANCESTOR  NVML's number for the PCI level that joins the GPUs; without one, NVLink does
 *   MOCK_NVML          whether the libnvidia-ml.so.1 beside it finds the GPUs (1)
 *   MOCK_MULTIMEM      whether modules are built with the multimem instructions, as from sm_90 on (1)
 *   MOCK_IMEX          the number of the IMEX domain; without one, fabric handles are not permitted
 *   MOCK_CLIQUE        the NVLink clique within that; another's memory imports, and gives no access (0)
 *   MOCK_DMABUF        whether memory can be exported as a dma-buf (1)
 *   MOCK_WRITE_ORDERING  what the GPUs say of the order of a NIC's writes: 0 for none (100)
 *   MOCK_MULTICAST     the granularity of multicast objects in MiB; 0 if the GPUs have no multicast (0)
 *   MOCK_DEATH_FAULTS  whether a multicast access faults its context once a member's process has ended (1)
 *   MOCK_SWITCH_SLOTS  how many multicast objects a GPU can have memory bound to (128)
 *
 * The controls below act on the calling process. A call is named by its base name, such as "cuMemMap".
 */
#ifndef FERRY_TEST_MOCK_H
#define FERRY_TEST_MOCK_H

#include <stdbool.h>

#pragma GCC visibility push(default)

/*
 * While true, submissions to streams block as when another thread is in cudaFree: all that are made in a
 * primary context, and in other contexts the copies that touch a primary context's cuMemAlloc memory.
 */
void mock_hold_calls(bool hold);

/* While true, submissions return and no stream runs anything. */
void mock_hold_streams(bool hold);

/* While true, no kernel starts, as when another fills every SM. The copy engine goes on. */
void mock_hold_sms(bool hold);

struct ferry_lookout;

/* Does what a waiting kernel of the current context does for one piece. Returns whether there was one. */
bool mock_assist(const struct ferry_lookout *lookout);

/* Successes so far. Those of cuMemImportFromShareableHandle also count as "import fd" or "import fabric". */
unsigned long mock_count(const char *call);

/*
 * VMM references, mappings and reservations, multicast bindings, IPC opens, imported pools and pointers, and
 * host registrations.
 */
unsigned long mock_outstanding(void);

/* After `after` more successes, the call fails once with CUDA_ERROR_OUT_OF_MEMORY. */
void mock_fail(const char *call, unsigned after);
void mock_fail_for_good(const char *call);

/* Both failures are CUDA_ERROR_OUT_OF_MEMORY. */
enum mock_action { MOCK_RUNS, MOCK_FAILS, MOCK_RUNS_AND_FAILS };

/* `decide` is asked before every call, on its thread, with its return address. Set it before any call. */
void mock_intercept(enum mock_action (*decide)(const char *call, const void *caller));

/*
 * From now on other kernels than the copy kernel are launched with every check, and do nothing. A stream's
 * wait for a value, which only they would write, does not wait.
 */
void mock_skip_kernels(void);

/* What cuStreamGetId says of the stream that the last such kernel went on. */
unsigned long long mock_last_stream(void);

/* What cuCtxFromGreenCtx gives: the primary context under another handle, with another default stream. */
struct CUctx_st *mock_green_context(int gpu);

/* A multimem store in the current context, as by a kernel. Returns false if the context has faulted. */
bool mock_multicast_store(void *address, unsigned long long value);

/* For the mock NIC: a copy in the current context that goes through no stream. */
void mock_copy(unsigned long long to, unsigned long long from, unsigned long bytes);

#pragma GCC visibility pop

#endif
