#include "transport/net/topology.h"

#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/status.h"
#include "base/text.h"

enum { MAX_GPUS = 128, PATH_BYTES = 256, NVIDIA = 0x10de, DISPLAY_CLASS = 3 };

/* Degrees of closeness. A shared host bridge comes next, and each further shared bridge adds one. */
enum { FAR, SAME_NUMA_NODE };

struct pci_location {
    char path[PATH_BYTES]; /* "pci0000:00/0000:00:01.0/0000:01:00.0"; empty if it is not on PCI */
    long numa_node;
};

struct topology {
    struct pci_location nics[FERRY_MAX_NICS], gpus[MAX_GPUS];
    unsigned loads[FERRY_MAX_NICS]; /* GPUs that have taken each NIC */
    unsigned nic_count, gpu_count;
};

static long read_number(const char *folder, const char *name)
{
    char path[PATH_MAX] = "";
    char line[32];
    ferry_append(path, sizeof(path), "%s/%s", folder, name);
    return ferry_read_line(path, line, sizeof(line)) ? strtol(line, NULL, 0) : -1;
}

static struct pci_location locate(const char *sysfs, const char *folder)
{
    struct pci_location location = {.numa_node = read_number(folder, "numa_node")};
    char root[PATH_MAX];
    char real[PATH_MAX];
    if (!realpath(sysfs, root) || !realpath(folder, real) || strncmp(real, root, strlen(root)) != 0)
        return location;
    const char *bridge = strstr(real + strlen(root), "/pci");
    if (bridge)
        ferry_append(location.path, sizeof(location.path), "%s", bridge + 1);
    return location;
}

static struct pci_location locate_nic(const char *sysfs, const char *device)
{
    char folder[PATH_MAX] = "";
    ferry_append(folder, sizeof(folder), "%s/class/infiniband/%s/device", sysfs, device);
    if (access(folder, F_OK) != 0)
        snprintf(folder, sizeof(folder), "%s/class/cxi/%s/device", sysfs, device);
    return locate(sysfs, folder);
}

/* How many bridges lie above both, counting the host bridge. */
static int shared_bridges(const struct pci_location *one, const struct pci_location *other)
{
    int bridges = 0;
    for (size_t i = 0; one->path[i] && one->path[i] == other->path[i]; i++)
        bridges += one->path[i] == '/';
    return bridges;
}

static int closeness(const struct pci_location *one, const struct pci_location *other)
{
    const int bridges = shared_bridges(one, other);
    if (bridges > 0)
        return SAME_NUMA_NODE + bridges;
    return one->numa_node >= 0 && one->numa_node == other->numa_node ? SAME_NUMA_NODE : FAR;
}

/* Lists the GPUs by PCI address. Returns the index of this rank's, or -1. */
static int find_gpus(const struct ferry_nic_params *params, struct topology *topology)
{
    char folder[PATH_MAX] = "";
    struct dirent **entries = NULL;
    int own = -1;
    ferry_append(folder, sizeof(folder), "%s/bus/pci/devices", params->sysfs);
    const size_t length = strlen(folder);
    const int count = scandir(folder, &entries, NULL, alphasort);
    for (int i = 0; i < count; i++) {
        const bool is_own = strcasecmp(entries[i]->d_name, params->gpu_pci) == 0;
        folder[length] = '\0';
        ferry_append(folder, sizeof(folder), "/%s", entries[i]->d_name);
        const bool is_gpu = is_own || (read_number(folder, "vendor") == NVIDIA &&
                                       read_number(folder, "class") / 0x10000 == DISPLAY_CLASS);
        if (is_gpu && topology->gpu_count < MAX_GPUS) {
            own = is_own ? (int)topology->gpu_count : own;
            topology->gpus[topology->gpu_count++] = locate(params->sysfs, folder);
        }
        free(entries[i]);
    }
    free(entries);
    return own;
}

/* Nearest first, and among equals going round from `first`. Returns how many are the nearest. */
static unsigned rank_nics(const struct topology *topology, unsigned gpu, unsigned first, unsigned *order)
{
    int scores[FERRY_MAX_NICS];
    unsigned nearest = 1;
    for (unsigned i = 0; i < topology->nic_count; i++) {
        const unsigned nic = (first + i) % topology->nic_count;
        const int score = closeness(&topology->gpus[gpu], &topology->nics[nic]);
        unsigned at = i;
        for (; at > 0 && scores[at - 1] < score; at--) {
            scores[at] = scores[at - 1];
            order[at] = order[at - 1];
        }
        scores[at] = score;
        order[at] = nic;
    }
    while (nearest < topology->nic_count && scores[nearest] == scores[0])
        nearest++;
    return nearest;
}

/* Each GPU takes the least used of its nearest NICs. Those with fewer to choose from go first. */
static unsigned assign_nics(struct topology *topology, unsigned own)
{
    unsigned order[FERRY_MAX_NICS] = {0};
    unsigned choices[MAX_GPUS];
    for (unsigned gpu = 0; gpu < topology->gpu_count; gpu++)
        choices[gpu] = rank_nics(topology, gpu, 0, order);
    for (unsigned turn = 0; turn < topology->nic_count * topology->gpu_count; turn++) {
        const unsigned gpu = turn % topology->gpu_count;
        if (choices[gpu] != turn / topology->gpu_count + 1)
            continue;
        rank_nics(topology, gpu, 0, order);
        unsigned best = order[0];
        for (unsigned i = 1; i < choices[gpu]; i++)
            best = topology->loads[order[i]] < topology->loads[best] ? order[i] : best;
        if (gpu == own)
            return best;
        topology->loads[best]++;
    }
    return 0;
}

static unsigned choose(const struct ferry_nic_params *params, struct topology *topology)
{
    unsigned order[FERRY_MAX_NICS] = {0};
    const int own = params->gpu_pci[0] ? find_gpus(params, topology) : -1;
    if (own < 0)
        return (params->local_rank + params->nic_index) % topology->nic_count;
    const unsigned nearest = rank_nics(topology, (unsigned)own, assign_nics(topology, (unsigned)own), order);
    return order[params->nic_index % (params->includes_far_nics ? topology->nic_count : nearest)];
}

int ferry_nic_nearest(const struct ferry_nic_params *params, const char *const *devices, unsigned count)
{
    if (count <= 1)
        return 0;
    struct topology *topology = calloc(1, sizeof(*topology));
    if (!topology)
        return ferry_fail_memory("the PCI topology");
    topology->nic_count = count;
    for (unsigned i = 0; i < count; i++)
        topology->nics[i] = locate_nic(params->sysfs, devices[i]);
    const unsigned chosen = choose(params, topology);
    free(topology);
    return (int)chosen;
}

static struct pci_location locate_gpu(const struct ferry_nic_params *params)
{
    char folder[PATH_MAX] = "";
    ferry_append(folder, sizeof(folder), "%s/bus/pci/devices/", params->sysfs);
    /* CUDA writes the address in capitals. */
    for (const char *at = params->gpu_pci; *at; at++)
        ferry_append(folder, sizeof(folder), "%c", *at >= 'A' && *at <= 'F' ? *at - 'A' + 'a' : *at);
    return locate(params->sysfs, folder);
}

/* What sysfs does not place on PCI may be anywhere. */
enum ferry_distance ferry_nic_distance(const struct ferry_nic_params *params, const char *device)
{
    const struct pci_location gpu = locate_gpu(params);
    const struct pci_location nic = locate_nic(params->sysfs, device);
    const int shared = shared_bridges(&gpu, &nic);
    if (!params->gpu_pci[0] || !gpu.path[0] || !nic.path[0])
        return FERRY_DISTANCE_SYS;
    if (shared < 2)
        return shared == 1 || gpu.numa_node == nic.numa_node ? FERRY_DISTANCE_PHB : FERRY_DISTANCE_SYS;
    /* A switch is a shared bridge with one more bridge for each of its ports. */
    const bool is_one_switch =
        shared_bridges(&gpu, &gpu) <= shared + 1 && shared_bridges(&nic, &nic) <= shared + 1;
    return is_one_switch ? FERRY_DISTANCE_PIX : FERRY_DISTANCE_PXB;
}

/*
 * As in NCCL, a CPU's root complex is too slow a path, unless the GPU is coherent with that CPU. A hypervisor
 * that hides the switches puts a GPU straight on a host bridge, and then the distance tells nothing.
 */
static enum ferry_distance default_level(const struct ferry_nic_params *params, const char *device,
                                         bool is_gpu_coherent)
{
    const struct pci_location gpu = locate_gpu(params);
    if (shared_bridges(&gpu, &gpu) < 2 || !locate_nic(params->sysfs, device).path[0])
        return FERRY_DISTANCE_SYS;
    return is_gpu_coherent ? FERRY_DISTANCE_PHB : FERRY_DISTANCE_PXB;
}

int ferry_nic_check_distance(const struct ferry_nic_params *params, const char *device,
                             const ferry_options *options, bool is_gpu_coherent)
{
    static const char *const names[] = {"pix", "pxb", "phb", "sys"};
    const bool is_auto = options->gpu_direct_level == FERRY_AUTO;
    if (options->gpu_direct != FERRY_AUTO)
        return FERRY_OK;
    const enum ferry_distance level = is_auto ? default_level(params, device, is_gpu_coherent)
                                              : (enum ferry_distance)options->gpu_direct_level;
    const enum ferry_distance distance =
        level == FERRY_DISTANCE_SYS ? level : ferry_nic_distance(params, device);
    if (distance <= level)
        return FERRY_OK;
    return ferry_fail(FERRY_ERR_UNSUPPORTED,
                      "the distance from %s to the GPU is %s, and FERRY_GPU_DIRECT_LEVEL is %s%s", device,
                      names[distance], is_auto ? "auto, which here means " : "", names[level]);
}

uint64_t ferry_nic_slow_speed(const uint64_t *speeds, unsigned count)
{
    uint64_t half = 0;
    uint64_t totals[2] = {0, 0}; /* of the fast ports, and of the slow ones */
    for (unsigned i = 0; i < count; i++)
        half = speeds[i] / 2 > half ? speeds[i] / 2 : half;
    for (unsigned i = 0; i < count; i++)
        totals[speeds[i] <= half] += speeds[i];
    return totals[1] > totals[0] ? 0 : half;
}
