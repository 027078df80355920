/* NUMA placement. It is best effort: containers often refuse it, and that is no error. */
#ifndef FERRY_BASE_PLACEMENT_H
#define FERRY_BASE_PLACEMENT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A CPU mask that can be sent to other ranks. */
enum { FERRY_CPU_WORDS = 32 };
struct ferry_cpus {
    uint64_t word[FERRY_CPU_WORDS];
};

/* -1 if unknown. `pci` is "0000:3b:00.0", in either case. */
int ferry_pci_numa_node(const char *pci);

bool ferry_numa_node_exists(int node);

/* The calling thread's CPUs that are on `node`; all of them if none is, or if `node` is negative. */
void ferry_cpus_near(int node, struct ferry_cpus *cpus);

int ferry_cpus_count(const struct ferry_cpus *cpus);
bool ferry_cpus_overlap(const struct ferry_cpus *a, const struct ferry_cpus *b);

bool ferry_thread_set_cpus(const struct ferry_cpus *cpus);

/* Narrows the calling thread's mask to ferry_cpus_near(node). */
void ferry_thread_move_to(int node);

/* For pages that nobody has touched yet. */
void ferry_pages_prefer(void *pages, size_t bytes, int node);

#endif
