/*
 * A strict mock of libibverbs: a libibverbs.so.1 whose NICs reach each other within one process. It returns
 * a NIC's errors, and aborts with the broken rule where a NIC would hang or corrupt memory. Requests move
 * while their queue is polled, as late and as far out of order as the specification allows. Writes are placed
 * in any order too, as ConnectX-5 and later place them under adaptive routing.
 *
 * VERBS_DEVICES lists the devices ("nic0"). The rest are read when a device is opened, as
 * VERBS_<device>_<NAME> or else as VERBS_<NAME>:
 *
 *   LINK         roce or ib (roce)
 *   PORTS        the state of each: active, init or down (active)
 *   GIDS         entries such as v1/fe80::1, v2/192.0.2.1 and ib/fe80::1; - is a hole and ! is unreadable
 *   PKEYS        the table of partition keys (0xffff)
 *   MTU          (4096)
 *   SPEED        of each of its 4 lanes, as the bit in active_speed (4)
 *   NETWORK      packets reach only devices with the same number, and with -1 none (0)
 *   ATOMICS      none, hca, or glob, which are PCIe atomics that GPU memory refuses (glob)
 *   VENDOR       its id, in decimal (0)
 *   MESSAGE      the most bytes in a request (1048576)
 *   INLINE       the most inline bytes (220)
 *   LOCKED       the bytes of host memory that can be registered
 *   DMABUF       1 if it registers dma-bufs; 2 if it knows the call, and fails (0)
 *   PEERMEM      1 if it registers GPU addresses (0)
 *   GPU_ACCESS   what becomes of its accesses to GPU memory: works, fails, strays elsewhere, or drops_writes
 *                (works)
 *   GPU_ORDER    0 if its writes to GPU memory show in any order (1)
 *   FAIL_POSTS   every so many requests, it says that it has no room (never)
 *   STEPS        how much happens in one poll (1024)
 */
#ifndef FERRY_TEST_VERBS_MOCK_H
#define FERRY_TEST_VERBS_MOCK_H

#include <infiniband/verbs.h>
#include <stdbool.h>

#pragma GCC visibility push(default)

/* Of the whole process. */
struct verbs_counts {
    unsigned long doorbells, completions, requests;
    unsigned long reads, atomics, inlined, fences, refused_posts;
    unsigned long dmabuf_regions, peermem_regions, read_only_regions, relaxed_regions;
    unsigned long objects; /* that exist now */
};

struct verbs_counts verbs_mock_counts(void);

/* The attributes of the nth queue pair that has become ready to send, or false. */
struct verbs_pair_record {
    char device[IBV_SYSFS_NAME_MAX];
    struct ibv_qp_attr attributes;
};

bool verbs_mock_pair(unsigned index, struct verbs_pair_record *record);

/* The device's queue queue_pairs answer no more, and each raises an event. */
void verbs_mock_lose_pairs(const char *device);

#pragma GCC visibility pop

#endif
