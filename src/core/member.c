#include "core/member.h"

#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/settings.h"
#include "core/peer_words.h"

static bool same_node(const struct ferry_member *a, const struct ferry_member *b)
{
    return ferry_token_equal(a->site.node, b->site.node);
}

/* Returns the number of nodes. */
static int number_nodes(ferry_comm *comm)
{
    int nodes = 0;
    for (int rank = 0; rank < comm->size; rank++)
        comm->members[rank].info.local_size = 0;
    for (int first = 0; first < comm->size; first++) {
        const struct ferry_member *leader = &comm->members[first];
        int count = 0;
        if (leader->info.local_size > 0)
            continue;
        for (int rank = first; rank < comm->size; rank++)
            if (same_node(leader, &comm->members[rank]))
                comm->members[rank].info.local_rank = count++;
        for (int rank = first; rank < comm->size; rank++)
            if (same_node(leader, &comm->members[rank])) {
                comm->members[rank].info.node = nodes;
                comm->members[rank].info.local_size = count;
            }
        nodes++;
    }
    return nodes;
}

static int choose_gpu(const ferry_options *options, int local_rank)
{
    int count = 0;
    if (options->gpu != FERRY_AUTO)
        return (int)options->gpu;
    int status = ferry_gpu_count(&count);
    if (status != FERRY_OK) {
        /* A driver that is there but fails is worth more than a note. */
        ferry_log(status == FERRY_ERR_UNSUPPORTED ? FERRY_LOG_INFO : FERRY_LOG_WARN,
                  "running without a GPU: %s", ferry_last_error());
        return FERRY_NONE;
    }
    int current = ferry_gpu_current();
    return current >= 0 ? current : local_rank % count;
}

static int take_gpu(ferry_comm *comm, struct ferry_member *self)
{
    ferry_gpu_info gpu;
    int status = ferry_gpu_open(comm->gpu);
    if (status == FERRY_OK)
        status = ferry_gpu_query(comm->gpu, &gpu);
    if (status == FERRY_OK)
        status = ferry_stream_create(comm->gpu, &comm->stream);
    comm->lane_streams[0] = comm->stream;
    for (int lane = 1; lane < comm->options.proxy_threads && status == FERRY_OK; lane++)
        status = ferry_stream_create(comm->gpu, &comm->lane_streams[lane]);
    if (status == FERRY_OK)
        status = ferry_buffer_create_gpu(FERRY_GPU_WORDS_BYTES, comm->gpu, &comm->gpu_words);
    if (status == FERRY_OK)
        status = ferry_stream_fill(comm->gpu, comm->stream, comm->gpu_words->base, NULL,
                                   FERRY_GPU_WORDS_BYTES, ferry_deadline(comm->timeout_ns));
    if (status != FERRY_OK)
        return ferry_fail(status, "cannot use GPU %d (FERRY_GPU): %s", comm->gpu, ferry_last_error());
    memcpy(self->info.gpu_uuid, gpu.uuid, sizeof(gpu.uuid));
    memcpy(self->site.gpu_uuid, gpu.uuid, sizeof(gpu.uuid));
    memcpy(comm->gpu_pci, gpu.pci, sizeof(gpu.pci));
    self->site.sample = comm->gpu_words->name.first;
    /* Now, while no kernel is waiting for it. A failure shows again at the first call on a stream. */
    ferry_port_kernel_load(comm->gpu);
    self->under_mps = ferry_gpu_under_mps(comm->gpu);
    if (comm->options.numa_node == FERRY_AUTO && ferry_numa_node_exists(gpu.numa_node))
        comm->pace.numa_node = gpu.numa_node;
    return FERRY_OK;
}

struct ferry_transport_host ferry_member_host(const ferry_comm *comm)
{
    struct ferry_transport_host host = {.gpu = comm->gpu,
                                        .stream = comm->stream,
                                        .pace = &comm->pace,
                                        .timeout_ns = comm->timeout_ns,
                                        .stuck_ns = ferry_options_stuck_ns(&comm->options),
                                        .copy = (int)comm->options.copy,
                                        .context = (int)comm->options.context,
                                        .options = &comm->options,
                                        .local_rank = comm->members[comm->rank].info.local_rank};
    memcpy(host.gpu_pci, comm->gpu_pci, sizeof(host.gpu_pci));
    return host;
}

static int start_for_each_lane(const ferry_comm *comm, const struct ferry_transport *transport,
                               struct ferry_transport_instance *instance)
{
    struct ferry_transport_host host = ferry_member_host(comm);
    for (; instance->started < comm->options.proxy_threads; instance->started++) {
        host.stream = comm->lane_streams[instance->started];
        int status = transport->start(&host, &instance->states[instance->started]);
        if (status != FERRY_OK)
            return status;
    }
    return FERRY_OK;
}

/* A network's is started only when it is needed or named. */
static int start_transports(ferry_comm *comm, struct ferry_member *self)
{
    const struct ferry_transport *transport;
    for (int i = 0; (transport = ferry_transport_at(i)); i++) {
        struct ferry_transport_instance *instance = &comm->transports[i];
        if (transport->network)
            continue;
        ferry_outcome_keep(&instance->outcome, start_for_each_lane(comm, transport, instance));
        self->transports |= (uint32_t)(instance->outcome.status == FERRY_OK) << i;
        if (instance->outcome.status != FERRY_OK)
            ferry_log(FERRY_LOG_INFO, "%s is not usable: %s", transport->name, instance->outcome.reason);
    }
    if (strcasecmp(comm->options.transport, "auto") == 0)
        return FERRY_OK;
    int status = ferry_transport_status(comm, comm->options.transport);
    if (status != FERRY_OK)
        return ferry_fail(status, "FERRY_TRANSPORT cannot be %s: %s", comm->options.transport,
                          ferry_last_error());
    return FERRY_OK;
}

/* A job on one node opens no TCP port. */
static int listen_for_peers(ferry_comm *comm, struct ferry_member *self, int nodes)
{
    struct ferry_token name;
    int status = ferry_token_random(&name);
    if (status == FERRY_OK) {
        self->local_address = ferry_address_local(name);
        status = ferry_socket_listen(&self->local_address, &comm->listeners[0]);
    }
    if (status != FERRY_OK || nodes == 1)
        return status;
    status = ferry_address_of_interface(comm->options.socket_ifname, &self->network_address, self->info.nic,
                                        sizeof(self->info.nic));
    return status == FERRY_OK ? ferry_socket_listen(&self->network_address, &comm->listeners[1]) : status;
}

int ferry_member_settle(ferry_comm *comm)
{
    struct ferry_member *self = &comm->members[comm->rank];
    const int nodes = number_nodes(comm);
    const int wanted_node = (int)comm->options.numa_node;
    if (wanted_node >= 0 && !ferry_numa_node_exists(wanted_node))
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "FERRY_NUMA_NODE is %d, which this machine does not have; allowed: "
                          "auto, none, or a node that ferry-info lists",
                          wanted_node);
    comm->pace = (struct ferry_pace){
        .spin_ns = (uint64_t)comm->options.spin_us * FERRY_US,
        .sleep_ns = comm->options.sleep_us > 0 ? (uint64_t)comm->options.sleep_us * FERRY_US : 0,
        .numa_node = wanted_node >= 0 ? wanted_node : FERRY_NONE};
    comm->gpu = choose_gpu(&comm->options, self->info.local_rank);
    int status = comm->gpu >= 0 ? take_gpu(comm, self) : FERRY_OK;
    if (status != FERRY_OK)
        return status;
    gethostname(self->info.host, sizeof(self->info.host) - 1);
    self->info.gpu = self->site.gpu = comm->gpu;
    self->site.rank = comm->rank;
    self->info.numa_node = comm->pace.numa_node;
    self->process = ferry_process_token();
    ferry_cpus_near(comm->pace.numa_node, &self->cpus);
    status = start_transports(comm, self);
    return status == FERRY_OK ? listen_for_peers(comm, self, nodes) : status;
}

/* The lowest ranks among those that share a member's GPU and its cores. They speak for the others. */
struct spokesmen {
    int for_gpu, for_cores;
};

static struct spokesmen compare_with_neighbours(ferry_comm *comm, struct ferry_member *member)
{
    struct spokesmen lowest = {0, 0};
    int on_these_cores = 0;
    for (int rank = comm->size - 1; rank >= 0; rank--) {
        const struct ferry_member *other = &comm->members[rank];
        if (other->info.node != member->info.node)
            continue;
        if (ferry_cpus_overlap(&member->cpus, &other->cpus)) {
            on_these_cores++;
            lowest.for_cores = rank;
        }
        if (member->info.gpu >= 0 && strcmp(member->site.gpu_uuid, other->site.gpu_uuid) == 0) {
            member->info.gpu_ranks++;
            member->info.takes_turns |= !ferry_token_equal(member->process, other->process) &&
                                        !(member->under_mps && other->under_mps);
            lowest.for_gpu = rank;
        }
    }
    /* A rank keeps two threads busy: the proxy, and the one that posts or that submits to the driver. */
    member->info.proxy_yields = 2 * on_these_cores > ferry_cpus_count(&member->cpus);
    return lowest;
}

void ferry_member_meet_neighbours(ferry_comm *comm)
{
    static atomic_flag warned_of_turns = ATOMIC_FLAG_INIT;
    static atomic_flag warned_of_cores = ATOMIC_FLAG_INIT;
    struct ferry_member *self = &comm->members[comm->rank];
    for (int rank = 0; rank < comm->size; rank++)
        if (rank != comm->rank)
            compare_with_neighbours(comm, &comm->members[rank]);
    const struct spokesmen lowest = compare_with_neighbours(comm, self);
    comm->pace.yields = self->info.proxy_yields;

    if (self->info.takes_turns && lowest.for_gpu == comm->rank && !atomic_flag_test_and_set(&warned_of_turns))
        ferry_log(FERRY_LOG_WARN,
                  "%d ranks share GPU %d without MPS, so their kernels take turns and a round trip takes "
                  "milliseconds; run the job under MPS (tools/with-mps)",
                  self->info.gpu_ranks, comm->gpu);
    if (self->info.proxy_yields && lowest.for_cores == comm->rank &&
        !atomic_flag_test_and_set(&warned_of_cores))
        ferry_log(
            FERRY_LOG_WARN,
            "the proxy has no core of its own (the CPU mask has %d), so it yields and is slower; give each "
            "rank two cores (mpirun --bind-to none, srun -c 2)",
            ferry_cpus_count(&self->cpus));
}
