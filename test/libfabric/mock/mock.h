/*
 * A strict mock of libfabric: a libfabric.so.1 whose endpoints reach each other within one process. It
 * demands the modes of providers that have no hardware here, and aborts with the broken rule. Transfers move
 * only while both ends are polled, in any order, and a write is placed back to front.
 *
 *   FABRIC_PROVIDERS  those of the table in providers.c that it lists, in that order (efa-like)
 *   FABRIC_GPU_ACCESS what becomes of accesses to GPU memory: works, fails, strays or drops_writes (works)
 *   FABRIC_SPEEDS     gives each provider a NIC for each of these speeds, such as 100,400 (one, of no speed)
 *   FABRIC_VERSION    the minor version that it claims, of 1 (18)
 */
#ifndef FERRY_TEST_LIBFABRIC_MOCK_H
#define FERRY_TEST_LIBFABRIC_MOCK_H

#pragma GCC visibility push(default)

/* Of the whole process. */
struct fabric_counts {
    unsigned long hmem_queries, exposed_regions, gpu_writes;
    unsigned long objects; /* that exist now */
};

struct fabric_counts fabric_mock_counts(void);

/*
 * `hook` is called before each call that can fail, by the call's name, and returns 0 or the negative code
 * to fail with. It is also asked about each "completion" of a write or read, and each "message", which is
 * then lost. It is called under the mock's lock.
 */
void fabric_mock_set_fault_hook(int (*hook)(const char *call));

#define FABRIC_MOCK_ERROR_TEXT "the mock's error text"

#pragma GCC visibility pop

#endif
