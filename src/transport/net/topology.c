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

enum { MOST_GPUS = 128, PATH_BYTES = 256, NVIDIA = 0x10de, DISPLAY_CLASS = 3 };

/* Sharing a host bridge comes next, and each further bridge adds one. */
enum { FAR, SAME_NUMA_NODE };

struct place {
    char path[PATH_BYTES]; /* "pci0000:00/0000:00:01.0/0000:01:00.0"; empty if it is not on PCI */
    long numa_node;
};

struct machine {
    struct place nics[FERRY_MAX_NICS], gpus[MOST_GPUS];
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

static struct place locate(const char *sysfs, const char *folder)
{
    struct place place = {.numa_node = read_number(folder, "numa_node")};
    char root[PATH_MAX];
    char real[PATH_MAX];
    if (!realpath(sysfs, root) || !realpath(folder, real) || strncmp(real, root, strlen(root)) != 0)
        return place;
    const char *bridge = strstr(real + strlen(root), "/pci");
    if (bridge)
        ferry_append(place.path, sizeof(place.path), "%s", bridge + 1);
    return place;
}

static int closeness(const struct place *one, const struct place *other)
{
    int bridges = 0;
    for (size_t i = 0; one->path[i] && one->path[i] == other->path[i]; i++)
        bridges += one->path[i] == '/';
    if (bridges > 0)
        return SAME_NUMA_NODE + bridges;
    return one->numa_node >= 0 && one->numa_node == other->numa_node ? SAME_NUMA_NODE : FAR;
}

/* Lists the GPUs by PCI address. Returns the index of the wished one, or -1. */
static int find_gpus(const struct ferry_nic_wish *wish, struct machine *machine)
{
    char folder[PATH_MAX] = "";
    struct dirent **entries = NULL;
    int own = -1;
    ferry_append(folder, sizeof(folder), "%s/bus/pci/devices", wish->sysfs);
    const size_t length = strlen(folder);
    const int count = scandir(folder, &entries, NULL, alphasort);
    for (int i = 0; i < count; i++) {
        const bool is_own = strcasecmp(entries[i]->d_name, wish->gpu_pci) == 0;
        folder[length] = '\0';
        ferry_append(folder, sizeof(folder), "/%s", entries[i]->d_name);
        const bool is_gpu = is_own || (read_number(folder, "vendor") == NVIDIA &&
                                       read_number(folder, "class") / 0x10000 == DISPLAY_CLASS);
        if (is_gpu && machine->gpu_count < MOST_GPUS) {
            own = is_own ? (int)machine->gpu_count : own;
            machine->gpus[machine->gpu_count++] = locate(wish->sysfs, folder);
        }
        free(entries[i]);
    }
    free(entries);
    return own;
}

/* Nearest first, and among equals going round from `first`. Returns how many are the nearest. */
static unsigned rank_nics(const struct machine *machine, unsigned gpu, unsigned first, unsigned *order)
{
    int scores[FERRY_MAX_NICS];
    unsigned nearest = 1;
    for (unsigned i = 0; i < machine->nic_count; i++) {
        const unsigned nic = (first + i) % machine->nic_count;
        const int score = closeness(&machine->gpus[gpu], &machine->nics[nic]);
        unsigned at = i;
        for (; at > 0 && scores[at - 1] < score; at--) {
            scores[at] = scores[at - 1];
            order[at] = order[at - 1];
        }
        scores[at] = score;
        order[at] = nic;
    }
    while (nearest < machine->nic_count && scores[nearest] == scores[0])
        nearest++;
    return nearest;
}

/* Each GPU takes the least used of its nearest NICs. Those with fewer to choose from go first. */
static unsigned share_out(struct machine *machine, unsigned own)
{
    unsigned order[FERRY_MAX_NICS] = {0};
    unsigned choices[MOST_GPUS];
    for (unsigned gpu = 0; gpu < machine->gpu_count; gpu++)
        choices[gpu] = rank_nics(machine, gpu, 0, order);
    for (unsigned turn = 0; turn < machine->nic_count * machine->gpu_count; turn++) {
        const unsigned gpu = turn % machine->gpu_count;
        if (choices[gpu] != turn / machine->gpu_count + 1)
            continue;
        rank_nics(machine, gpu, 0, order);
        unsigned best = order[0];
        for (unsigned i = 1; i < choices[gpu]; i++)
            best = machine->loads[order[i]] < machine->loads[best] ? order[i] : best;
        if (gpu == own)
            return best;
        machine->loads[best]++;
    }
    return 0;
}

static unsigned choose(const struct ferry_nic_wish *wish, struct machine *machine)
{
    unsigned order[FERRY_MAX_NICS] = {0};
    const int own = wish->gpu_pci[0] ? find_gpus(wish, machine) : -1;
    if (own < 0)
        return (wish->local_rank + wish->nic_index) % machine->nic_count;
    const unsigned nearest = rank_nics(machine, (unsigned)own, share_out(machine, (unsigned)own), order);
    return order[wish->nic_index % (wish->takes_far_ones ? machine->nic_count : nearest)];
}

int ferry_nic_nearest(const struct ferry_nic_wish *wish, const char *const *devices, unsigned count)
{
    if (count <= 1)
        return 0;
    struct machine *machine = calloc(1, sizeof(*machine));
    if (!machine)
        return ferry_fail_memory("the PCI topology");
    machine->nic_count = count;
    for (unsigned i = 0; i < count; i++) {
        char folder[PATH_MAX] = "";
        ferry_append(folder, sizeof(folder), "%s/class/infiniband/%s/device", wish->sysfs, devices[i]);
        if (access(folder, F_OK) != 0)
            snprintf(folder, sizeof(folder), "%s/class/cxi/%s/device", wish->sysfs, devices[i]);
        machine->nics[i] = locate(wish->sysfs, folder);
    }
    const unsigned chosen = choose(wish, machine);
    free(machine);
    return (int)chosen;
}
