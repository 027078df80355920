#include "base/placement.h"

#include <ctype.h>
#include <errno.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/status.h"
#include "base/text.h"

int ferry_pci_numa_node(const char *pci)
{
    char path[96];
    char text[16];
    uint64_t node = 0;
    snprintf(path, sizeof(path), "/sys/bus/pci/devices/%s/numa_node", pci);
    for (char *c = path; *c; c++)
        *c = (char)tolower((unsigned char)*c);
    return ferry_read_line(path, text, sizeof(text)) && ferry_parse_number(text, &node) ? (int)node : -1;
}

bool ferry_numa_node_exists(int node)
{
    char path[64];
    snprintf(path, sizeof(path), "/sys/devices/system/node/node%d", node);
    return node >= 0 && (access(path, F_OK) == 0 || errno == ENOMEM);
}

/* The list reads "0-15,32-47". */
static void node_cpus(int node, struct ferry_cpus *cpus)
{
    char path[64];
    char list[4096];
    snprintf(path, sizeof(path), "/sys/devices/system/node/node%d/cpulist", node);
    if (!ferry_read_line(path, list, sizeof(list)))
        return;
    for (char *next = list; isdigit((unsigned char)*next); next += *next == ',') {
        uint64_t cpu = strtoull(next, &next, 10);
        const uint64_t last = *next == '-' ? strtoull(next + 1, &next, 10) : cpu;
        for (; cpu <= last && cpu < 64 * FERRY_CPU_WORDS; cpu++)
            cpus->word[cpu / 64] |= (uint64_t)1 << cpu % 64;
    }
}

void ferry_cpus_near(int node, struct ferry_cpus *cpus)
{
    struct ferry_cpus near = {{0}};
    memset(cpus, 0, sizeof(*cpus));
    sched_getaffinity(0, sizeof(cpus->word), (cpu_set_t *)cpus->word);
    if (ferry_numa_node_exists(node))
        node_cpus(node, &near);
    if (ferry_cpus_overlap(cpus, &near))
        for (int i = 0; i < FERRY_CPU_WORDS; i++)
            cpus->word[i] &= near.word[i];
}

int ferry_cpus_count(const struct ferry_cpus *cpus)
{
    int count = 0;
    for (int i = 0; i < FERRY_CPU_WORDS; i++)
        count += __builtin_popcountll(cpus->word[i]);
    return count;
}

bool ferry_cpus_overlap(const struct ferry_cpus *a, const struct ferry_cpus *b)
{
    for (int i = 0; i < FERRY_CPU_WORDS; i++)
        if (a->word[i] & b->word[i])
            return true;
    return false;
}

bool ferry_thread_set_cpus(const struct ferry_cpus *cpus)
{
    return sched_setaffinity(0, sizeof(cpus->word), (const cpu_set_t *)cpus->word) == 0;
}

void ferry_thread_move_to(int node)
{
    struct ferry_cpus cpus;
    if (node < 0)
        return;
    ferry_cpus_near(node, &cpus);
    if (!ferry_thread_set_cpus(&cpus))
        ferry_log(FERRY_LOG_INFO, "cannot move a thread to NUMA node %d: %m", node);
}

void ferry_pages_prefer(void *pages, size_t bytes, int node)
{
    enum { MOST_NODES = 1024, BITS = 8 * sizeof(unsigned long) };
    unsigned long nodes[MOST_NODES / BITS] = {0};
    if (node >= MOST_NODES || !ferry_numa_node_exists(node))
        return;
    nodes[node / BITS] = 1UL << node % BITS;
    if (syscall(SYS_mbind, pages, bytes, (long)MPOL_PREFERRED, nodes, MOST_NODES + 1L, 0L) != 0)
        ferry_log(FERRY_LOG_INFO, "cannot place memory on NUMA node %d: %m", node);
}
