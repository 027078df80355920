#include "core/comm/locality.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/settings.h"
#include "base/text.h"
#include "core/bootstrap/allgather.h"
#include "core/channel/semaphore.h"
#include "core/comm/addresses.h"
#include "transport/choice.h"
#include "transport/net/nics.h"

/* The node's entry in a hash table of lowest ranks plus one. Tokens are hashes already. */
static int *find_leader(const ferry_comm *comm, int *leaders, size_t slots, struct ferry_token node)
{
    size_t slot = node.word[0] % slots;
    while (leaders[slot] != 0 && !ferry_token_equal(comm->peer_infos[leaders[slot] - 1].locality.node, node))
        slot = (slot + 1) % slots;
    return &leaders[slot];
}

static int number_nodes(ferry_comm *comm, int *nodes)
{
    const size_t slots = 2 * (size_t)comm->size;
    int *leaders = calloc(slots, sizeof(*leaders));
    if (!leaders)
        return ferry_fail_memory("a communicator");
    for (int rank = 0; rank < comm->size; rank++) {
        struct ferry_peer_info *peer_info = &comm->peer_infos[rank];
        int *leader = find_leader(comm, leaders, slots, peer_info->locality.node);
        if (*leader == 0) {
            *leader = rank + 1;
            peer_info->info.node = (*nodes)++;
        }
        peer_info->info.node = comm->peer_infos[*leader - 1].info.node;
        peer_info->info.local_rank = comm->peer_infos[*leader - 1].info.local_size++;
    }
    for (struct ferry_peer_info *peer_info = comm->peer_infos; peer_info < comm->peer_infos + comm->size;
         peer_info++)
        peer_info->info.local_size =
            comm->peer_infos[*find_leader(comm, leaders, slots, peer_info->locality.node) - 1]
                .info.local_size;
    free(leaders);
    return FERRY_OK;
}

static int choose_gpu(const ferry_options *options, int local_rank)
{
    int count = 0;
    if (options->gpu != FERRY_AUTO)
        return (int)options->gpu;
    int status = ferry_gpu_count(&count);
    if (status != FERRY_OK) {
        /* A driver that is there but fails deserves a warning. */
        ferry_log(status == FERRY_ERR_UNSUPPORTED ? FERRY_LOG_INFO : FERRY_LOG_WARN,
                  "running without a GPU: %s", ferry_last_error());
        return FERRY_NONE;
    }
    int current = ferry_gpu_current();
    return current >= 0 ? current : local_rank % count;
}

/* Turns the communicator's ordinal into the number of its context. */
static int take_context(ferry_comm *comm, const ferry_comm *parent)
{
    const bool inherits =
        parent && ferry_gpu_ordinal(parent->gpu) == comm->gpu && !ferry_gpu_is_lost(parent->gpu);
    int status = ferry_gpu_check_ordinal(comm->gpu);
    if (status == FERRY_OK)
        status = ferry_gpu_find_context(inherits ? parent->gpu : comm->gpu, &comm->gpu);
    return status == FERRY_OK ? ferry_gpu_open(comm->gpu) : status;
}

static int take_gpu(ferry_comm *comm, const ferry_comm *parent, struct ferry_peer_info *self)
{
    const int ordinal = comm->gpu;
    ferry_gpu_info gpu;
    int status = take_context(comm, parent);
    if (status == FERRY_OK)
        status = ferry_gpu_query(ordinal, &gpu);
    if (status == FERRY_OK)
        status = ferry_stream_create(comm->gpu, &comm->stream);
    comm->connections->streams[0] = comm->stream;
    for (int thread = 1; thread < comm->options.proxy_threads && status == FERRY_OK; thread++)
        status = ferry_stream_create(comm->gpu, &comm->connections->streams[thread]);
    if (status == FERRY_OK)
        status = ferry_buffer_create_gpu(FERRY_GPU_WORDS_BYTES, comm->gpu, &comm->gpu_words);
    if (status == FERRY_OK)
        status = ferry_stream_fill(comm->gpu, comm->stream, comm->gpu_words->base, NULL,
                                   FERRY_GPU_WORDS_BYTES, ferry_deadline(comm->timeout_ns));
    if (status == FERRY_OK)
        status = ferry_peer_access_prepare(comm);
    if (status != FERRY_OK)
        return ferry_fail(status, "cannot use GPU %d (FERRY_GPU): %s", ordinal, ferry_last_error());
    memcpy(self->info.gpu_uuid, gpu.uuid, sizeof(gpu.uuid));
    memcpy(self->locality.gpu_uuid, gpu.uuid, sizeof(gpu.uuid));
    memcpy(comm->gpu_pci, gpu.pci, sizeof(gpu.pci));
    /* Without a sample to import, no rank on another node tries to map this one's memory. */
    if (comm->options.nvlink_fabric)
        self->locality.sample = comm->gpu_words->name.first;
    if (self->locality.sample.has_fabric_handle)
        self->info.nvlink_domain = self->locality.nvlink_domain = ferry_nvml_nvlink_domain(gpu.uuid);
    ferry_buffer_assign(comm->gpu_words, comm, FERRY_KEEP_CONTENTS);
    /* Now, while no kernel is waiting for it. A failure shows again at the first call on a stream. */
    ferry_port_kernel_load(comm->gpu);
    self->under_mps = ferry_gpu_under_mps(comm->gpu);
    if (comm->options.numa_node == FERRY_AUTO && ferry_numa_node_exists(gpu.numa_node))
        comm->backoff_config.numa_node = gpu.numa_node;
    return FERRY_OK;
}

/* Nobody can guess it without the key, and the ranks need not send it. */
static struct ferry_address local_address_of(const ferry_comm *comm, int32_t rank)
{
    return ferry_address_local(ferry_token_mac(comm->key, &rank, sizeof(rank)));
}

/* A job on one node opens no TCP port. */
static int listen_for_peers(ferry_comm *comm, const ferry_comm *parent, int nodes)
{
    const struct ferry_address local = comm->peer_infos[comm->rank].local_address =
        local_address_of(comm, comm->rank);
    struct ferry_address_list addresses = ferry_address_list_of(local);
    const int status = ferry_listeners_open(&comm->lifecycle->listeners, &addresses);
    return status == FERRY_OK && nodes > 1 ? ferry_addresses_listen(comm, parent) : status;
}

static int make_sync_slots(ferry_comm *comm)
{
    struct ferry_sync_slot slot;
    const int numa_node = comm->backoff_config.numa_node;
    ferry_sync_pool_init(&comm->host_slots, FERRY_SYNC_SLOT_BYTES, FERRY_NONE, numa_node);
    ferry_sync_pool_init(&comm->signal_slots, FERRY_SYNC_SLOT_BYTES, FERRY_NONE, numa_node);
    ferry_sync_pool_init(&comm->gpu_slots, FERRY_SYNC_SLOT_BYTES, comm->gpu, numa_node);
    const int status = ferry_sync_pool_take(&comm->host_slots, &slot);
    if (status != FERRY_OK)
        return status;
    comm->lookout = slot.address;
    *comm->lookout = (struct ferry_lookout){.patience_ns = ferry_options_report_ns(&comm->options)};
    return comm->gpu >= 0 ? ferry_sync_pool_pin(&comm->host_slots, slot, comm->gpu) : FERRY_OK;
}

int ferry_locality_find(ferry_comm *comm, const ferry_comm *parent)
{
    struct ferry_peer_info *self = &comm->peer_infos[comm->rank];
    int nodes = 0;
    int status = number_nodes(comm, &nodes);
    if (status != FERRY_OK)
        return status;
    const int wanted_node = (int)comm->options.numa_node;
    if (wanted_node >= 0 && !ferry_numa_node_exists(wanted_node))
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "FERRY_NUMA_NODE is %d, which this machine does not have; allowed: "
                          "auto, none, or a node that ferry-info lists",
                          wanted_node);
    comm->backoff_config = (struct ferry_backoff_config){
        .spin_ns = (uint64_t)comm->options.spin_us * FERRY_US,
        .sleep_ns = comm->options.sleep_us > 0 ? (uint64_t)comm->options.sleep_us * FERRY_US : 0,
        .numa_node = wanted_node >= 0 ? wanted_node : FERRY_NONE};
    comm->gpu = choose_gpu(&comm->options, self->info.local_rank);
    status = comm->gpu >= 0 ? take_gpu(comm, parent, self) : FERRY_OK;
    if (status == FERRY_OK)
        status = make_sync_slots(comm);
    if (status != FERRY_OK)
        return status;
    comm->nic_count = comm->options.nic_count == FERRY_AUTO
                          ? ferry_count_nearest_nics("/sys", comm->gpu_pci, &comm->options)
                          : (uint32_t)comm->options.nic_count;
    gethostname(self->info.host, sizeof(self->info.host) - 1);
    self->info.gpu = self->locality.gpu = ferry_gpu_ordinal(comm->gpu);
    self->locality.rank = comm->rank;
    self->info.numa_node = comm->backoff_config.numa_node;
    self->process = ferry_process_token();
    status = ferry_transports_start(comm);
    return status == FERRY_OK ? listen_for_peers(comm, parent, nodes) : status;
}

/* ---- Rank records ---- */

uint32_t ferry_locality_cpu_words(void)
{
    struct ferry_cpus cpus;
    uint32_t words = FERRY_CPU_WORDS;
    ferry_cpus_near(FERRY_NONE, &cpus);
    while (words > 1 && cpus.word[words - 1] == 0)
        words--;
    return words;
}

void ferry_locality_write_record(const ferry_comm *comm, uint32_t cpu_words, struct ferry_rank_record *record)
{
    const struct ferry_peer_info *self = &comm->peer_infos[comm->rank];
    struct ferry_cpus cpus;
    record->gpu = (int16_t)self->info.gpu;
    record->numa_node = (int16_t)self->info.numa_node;
    record->transports = self->transports;
    record->under_mps = self->under_mps;
    record->addresses = self->network_addresses;
    record->process = self->process;
    record->nvlink_domain = self->info.nvlink_domain;
    record->sample = self->locality.sample;
    memcpy(record->host, self->info.host, sizeof(record->host));
    memcpy(record->nic, self->info.nic, sizeof(record->nic));
    memcpy(record->gpu_uuid, self->info.gpu_uuid, sizeof(record->gpu_uuid));
    ferry_cpus_near(comm->backoff_config.numa_node, &cpus);
    memcpy(record->cpus, cpus.word, cpu_words * sizeof(uint64_t));
}

static const struct ferry_rank_record *rank_record_of(const struct ferry_rank_records *records, int rank)
{
    return (const struct ferry_rank_record *)((const char *)records->all +
                                              (size_t)rank * ferry_rank_record_bytes(records));
}

/* A peer's text may lack its end. */
#define COPY_TEXT(to, from) memcpy(to, from, sizeof(from) - 1)

static void read_rank_record(ferry_comm *comm, int rank, const struct ferry_rank_record *record)
{
    struct ferry_peer_info *peer_info = &comm->peer_infos[rank];
    peer_info->info.gpu = peer_info->locality.gpu = record->gpu;
    peer_info->info.numa_node = record->numa_node;
    peer_info->info.parent_rank = FERRY_NONE;
    peer_info->transports = record->transports;
    peer_info->under_mps = record->under_mps;
    peer_info->local_address = local_address_of(comm, rank);
    peer_info->network_addresses = record->addresses;
    peer_info->process = record->process;
    peer_info->locality.rank = rank;
    peer_info->locality.sample = record->sample;
    peer_info->info.nvlink_domain = peer_info->locality.nvlink_domain = record->nvlink_domain;
    COPY_TEXT(peer_info->info.host, record->host);
    COPY_TEXT(peer_info->info.nic, record->nic);
    COPY_TEXT(peer_info->info.gpu_uuid, record->gpu_uuid);
    COPY_TEXT(peer_info->locality.gpu_uuid, record->gpu_uuid);
}

static struct ferry_cpus cpus_of(const struct ferry_rank_records *records, int rank)
{
    struct ferry_cpus cpus = {{0}};
    memcpy(cpus.word, rank_record_of(records, rank)->cpus, records->cpu_words * sizeof(uint64_t));
    return cpus;
}

/* ---- Neighbours ---- */

/* The lowest ranks among those that share this one's GPU and its cores. Only they log a warning. */
struct leaders {
    int for_gpu, for_cores;
};

static bool expects_tcp(const ferry_comm *comm)
{
    char device[64];
    if (ferry_choice_is_named(comm->options.transport))
        return ferry_text_equal(comm->options.transport, "tcp");
    return comm->peer_infos[comm->rank].info.local_size < comm->size &&
           !ferry_find_working_rdma_device(device, sizeof(device));
}

/*
 * A progress thread of tcp copies every byte in both directions, and so limits a GPU's collectives. A list in
 * FERRY_NIC gives each rank one interface, and a second thread would take another's.
 */
static void count_tcp_threads(ferry_comm *comm, int spare_cores)
{
    enum { THREADS = 2 };
    const char *nic = comm->options.nic;
    comm->nic_count_is_for_tcp = comm->options.nic_count == FERRY_AUTO && comm->gpu >= 0 &&
                                 spare_cores >= THREADS && (ferry_is_filter(nic) || !strchr(nic, ',')) &&
                                 expects_tcp(comm);
    if (comm->nic_count_is_for_tcp)
        comm->nic_count = THREADS;
}

static struct leaders compare_with_neighbours(ferry_comm *comm, const struct ferry_rank_records *records,
                                              const struct ferry_cpus *cpus)
{
    struct ferry_peer_info *self = &comm->peer_infos[comm->rank];
    struct leaders lowest = {0, 0};
    int on_these_cores = 0;
    for (int rank = comm->size - 1; rank >= 0; rank--) {
        const struct ferry_peer_info *other = &comm->peer_infos[rank];
        if (other->info.node != self->info.node)
            continue;
        const struct ferry_cpus others = cpus_of(records, rank);
        if (ferry_cpus_overlap(cpus, &others)) {
            on_these_cores++;
            lowest.for_cores = rank;
        }
        if (self->info.gpu >= 0 && strcmp(self->locality.gpu_uuid, other->locality.gpu_uuid) == 0) {
            self->info.gpu_ranks++;
            self->info.takes_turns |=
                !ferry_token_equal(self->process, other->process) && !(self->under_mps && other->under_mps);
            lowest.for_gpu = rank;
        }
    }
    /* A rank keeps its proxy threads busy, and the one that posts or that submits to the driver. */
    const int busy = 1 + (int)comm->options.proxy_threads;
    self->info.proxy_yields = busy * on_these_cores > ferry_cpus_count(cpus);
    count_tcp_threads(comm, ferry_cpus_count(cpus) / MAX(on_these_cores, 1) - busy);
    return lowest;
}

void ferry_locality_read_records(ferry_comm *comm, const struct ferry_rank_records *records)
{
    static atomic_flag warned_of_turns = ATOMIC_FLAG_INIT;
    static atomic_flag warned_of_cores = ATOMIC_FLAG_INIT;
    const struct ferry_peer_info *self = &comm->peer_infos[comm->rank];
    const struct ferry_cpus cpus = cpus_of(records, comm->rank);
    for (int rank = 0; rank < comm->size; rank++)
        read_rank_record(comm, rank, rank_record_of(records, rank));
    const struct leaders lowest = compare_with_neighbours(comm, records, &cpus);
    comm->backoff_config.yields = self->info.proxy_yields;

    if (self->info.takes_turns && lowest.for_gpu == comm->rank && !atomic_flag_test_and_set(&warned_of_turns))
        ferry_log(FERRY_LOG_WARN,
                  "%d ranks share GPU %d without MPS, so their kernels take turns and a round trip takes "
                  "milliseconds; run the job under MPS (ferry-run --mps yes, or tools/with-mps)",
                  self->info.gpu_ranks, self->info.gpu);
    if (self->info.proxy_yields && lowest.for_cores == comm->rank &&
        !atomic_flag_test_and_set(&warned_of_cores))
        ferry_log(
            FERRY_LOG_WARN,
            "the proxy has no core of its own (the CPU mask has %d), so it yields and is slower; give each "
            "rank two cores (mpirun --bind-to none, srun -c 2)",
            ferry_cpus_count(&cpus));
}

struct sharing {
    uint16_t gpu_ranks;
    uint8_t takes_turns, proxy_yields;
};

int ferry_locality_share(ferry_comm *comm, int status)
{
    const ferry_rank_info *own = &comm->peer_infos[comm->rank].info;
    const struct sharing mine = {(uint16_t)own->gpu_ranks, own->takes_turns != 0, own->proxy_yields != 0};
    struct sharing *all = calloc((size_t)comm->size, sizeof(*all));
    if (!all)
        return ferry_oob_allgather(comm->oob, ferry_fail_memory("a communicator"), NULL, NULL, 0);
    status = ferry_oob_allgather(comm->oob, status, &mine, all, sizeof(mine));
    for (int rank = 0; rank < comm->size && status == FERRY_OK; rank++) {
        ferry_rank_info *info = &comm->peer_infos[rank].info;
        info->gpu_ranks = all[rank].gpu_ranks;
        info->takes_turns = all[rank].takes_turns;
        info->proxy_yields = all[rank].proxy_yields;
    }
    free(all);
    return status;
}
