/*
 * Choosing a rank's GPU, NUMA node and sockets, and finding whom it shares them with. Each step takes a rank
 * time in proportion to the job's size, and no more.
 */
#ifndef FERRY_CORE_COMM_LOCALITY_H
#define FERRY_CORE_COMM_LOCALITY_H

#include "core/comm/lifecycle.h"

/* Fills in this rank's peer info, once every rank's node is known. `parent` may be NULL. */
int ferry_locality_find(ferry_comm *comm, const ferry_comm *parent);

/* The part of a peer info that the others cannot work out. Each rank gathers one from every rank. */
struct ferry_rank_record {
    int32_t status;
    int16_t gpu, numa_node;
    uint32_t transports;
    uint8_t under_mps;
    struct ferry_address_list addresses;
    char host[64], nic[32], gpu_uuid[48];
    uint32_t nvlink_domain;
    struct ferry_token process;
    struct ferry_segment sample;
    uint64_t cpus[]; /* that its proxy may run on, in as many words as the job's widest mask */
};

struct ferry_rank_records {
    void *all;
    uint32_t cpu_words;
};

static inline size_t ferry_rank_record_bytes(const struct ferry_rank_records *records)
{
    return sizeof(struct ferry_rank_record) + records->cpu_words * sizeof(uint64_t);
}

/* How many words this rank's CPU mask needs. */
uint32_t ferry_locality_cpu_words(void);

/* `rank_record` is zeroed. */
void ferry_locality_write_record(const ferry_comm *comm, uint32_t cpu_words,
                                 struct ferry_rank_record *record);

/* Fills in the other entries, works out what this rank shares, and warns of what will be slow. */
void ferry_locality_read_records(ferry_comm *comm, const struct ferry_rank_records *records);

/* Tells the other ranks what this one shares, and agrees with them on `status`. */
int ferry_locality_share(ferry_comm *comm, int status);

#endif
