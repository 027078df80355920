/* Sums the ranks' results, and prints them on rank 0. */
#include <dirent.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>

#include "harness/launch.h"
#include "tools/check/check.h"

static const char *plural(unsigned count)
{
    return count == 1 ? "" : "s";
}

void record_instance(struct instances *instances, const char *format, ...)
{
    if (instances->count++ > 0)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(instances->first, sizeof(instances->first), format, arguments);
    va_end(arguments);
}

void record_failure(struct results *results, const char *format, ...)
{
    if (results->failure_count == MOST_FAILURES)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(results->failures[results->failure_count++], TEXT_BYTES, format, arguments);
    va_end(arguments);
}

void record_rate(struct kind_results *kind, double gb_per_sec)
{
    if (gb_per_sec > 0 && (kind->slowest == 0 || gb_per_sec < kind->slowest))
        kind->slowest = gb_per_sec;
    if (gb_per_sec > kind->fastest)
        kind->fastest = gb_per_sec;
}

/* Rank 0 takes the ranks' parts one by one, so that a rank which is gone costs only its own. */
static void send_part(const struct check *check, const void *part, size_t bytes)
{
    if (ferry_send(check->control, 0, TAG_REPORT, part, bytes) != FERRY_OK)
        fprintf(stderr, "ferry-check: rank %d cannot report: %s\n", check->rank, ferry_last_error());
}

static bool receive_part(const struct check *check, int rank, void *part, size_t bytes)
{
    return ferry_recv(check->control, rank, TAG_REPORT, part, bytes, NULL) == FERRY_OK;
}

/* ---- The header ---- */

struct hardware {
    char system[200], nics[400], gpu[200];
};

static void list_rdma_devices(char *text, size_t capacity)
{
    struct dirent **entries = NULL;
    const int count = scandir("/sys/class/infiniband", &entries, NULL, alphasort);
    for (int i = 0; i < count; i++) {
        const size_t used = strlen(text);
        if (entries[i]->d_name[0] != '.')
            snprintf(text + used, capacity - used, " %.64s", entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
}

static struct hardware query_hardware(const ferry_rank_info *self)
{
    struct hardware found = {.gpu = "no GPU"};
    struct utsname system;
    ferry_gpu_info gpu;
    if (uname(&system) == 0)
        snprintf(found.system, sizeof(found.system), "Linux %s, %s", system.release, system.machine);
    list_rdma_devices(found.nics, sizeof(found.nics));
    if (self->gpu >= 0 && ferry_gpu_query(self->gpu, &gpu) == FERRY_OK)
        snprintf(found.gpu, sizeof(found.gpu), "GPU %d, %s, PCI %s%s", self->gpu, gpu.name, gpu.pci,
                 self->takes_turns ? ", shared without MPS" : (self->gpu_ranks > 1 ? ", shared" : ""));
    return found;
}

static void print_rank(const struct check *check, int rank, const struct hardware *hardware)
{
    const ferry_rank_info *info = &check->ranks[rank];
    if (info->local_rank == 0)
        printf("Host %s: %d rank%s; %s; RDMA devices:%s%s%s\n", info->host, info->local_size,
               plural((unsigned)info->local_size), hardware->system,
               hardware->nics[0] ? hardware->nics : " none", info->nic[0] ? "; sockets on " : "", info->nic);
    if (info->gpu >= 0 || info->local_rank == 0)
        printf("  rank %d on %s: %s\n", rank, info->host, hardware->gpu);
}

static void print_settings(const ferry_options *options)
{
    ferry_setting_info setting;
    printf("Settings:");
    for (int i = 0; i < ferry_setting_count() && ferry_setting_query(options, i, &setting) == FERRY_OK; i++)
        if (strcmp(setting.value, setting.default_value) != 0)
            printf(" %s=%s", setting.name, setting.value);
    printf("\n");
}

void report_header(const struct check *check)
{
    struct hardware hardware = query_hardware(&check->ranks[check->rank]);
    if (check->rank != 0) {
        send_part(check, &hardware, sizeof(hardware));
        return;
    }
    unsigned hosts = 0;
    for (int rank = 0; rank < check->size; rank++)
        hosts += check->ranks[rank].local_rank == 0;
    printf("Ferry %s: %d rank%s on %u host%s\n", ferry_version(), check->size, plural((unsigned)check->size),
           hosts, plural(hosts));
    for (int rank = 0; rank < check->size; rank++)
        if (rank == 0 || receive_part(check, rank, &hardware, sizeof(hardware)))
            print_rank(check, rank, &hardware);
    print_settings(&check->options);
    printf("Pairs: %s\n\n", schedule_describe(check));
}

/* ---- A transport's result ---- */

static void add_instances(struct instances *sum, const struct instances *part)
{
    if (sum->count == 0)
        *sum = *part;
    else
        sum->count += part->count;
}

static void add_results(struct results *sum, const struct results *part)
{
    add_instances(&sum->unusable, &part->unusable);
    add_instances(&sum->unconnected, &part->unconnected);
    if (!sum->nics[0])
        memcpy(sum->nics, part->nics, sizeof(sum->nics));
    sum->passed += part->passed;
    sum->failed += part->failed;
    for (unsigned i = 0; i < part->failure_count; i++)
        record_failure(sum, "%s", part->failures[i]);
    for (int i = 0; i < KINDS; i++) {
        struct kind_results *kind = &sum->kinds[i];
        kind->moved += part->kinds[i].moved;
        kind->mapped += part->kinds[i].mapped;
        kind->ways |= part->kinds[i].ways;
        record_rate(kind, part->kinds[i].slowest);
        record_rate(kind, part->kinds[i].fastest);
        add_instances(&kind->staged, &part->kinds[i].staged);
        add_instances(&kind->left_out, &part->kinds[i].left_out);
    }
}

static void print_ways(unsigned ways)
{
    static const char *const names[32] = {[FERRY_WAY_ADDRESS] = "by address",
                                          [FERRY_WAY_SHARED_MEMORY] = "shared memory",
                                          [FERRY_WAY_LEGACY_IPC] = "legacy IPC",
                                          [FERRY_WAY_DESCRIPTOR] = "by descriptor",
                                          [FERRY_WAY_FABRIC] = "by fabric handle",
                                          [FERRY_WAY_POOL] = "by pool",
                                          [FERRY_WAY_NETWORK] = "registered with a NIC",
                                          [FERRY_WAY_STAGED] = "staged"};
    for (unsigned way = 0; way < 32; way++)
        if (ways >> way & 1 && names[way])
            printf(", %s", names[way]);
        else if (ways >> way & 1)
            printf(", by way %u", way);
}

static void print_kind(const char *name, const struct kind_results *kind)
{
    if (kind->moved > 0) {
        printf("  %-18s %u pair%s", name, kind->moved, plural(kind->moved));
        print_ways(kind->ways);
        printf(", %.4g to %.4g GB/s", kind->slowest, kind->fastest);
        if (kind->mapped > 0)
            printf(", %u with a memory channel", kind->mapped);
        printf("\n");
    }
    if (kind->staged.count > 0)
        printf("  %-18s staged because: %s\n", "", kind->staged.first);
    if (kind->left_out.count > 0)
        printf("  %-18s out of reach for %u pair%s: %s\n", name, kind->left_out.count,
               plural(kind->left_out.count), kind->left_out.first);
}

static void print_details(const struct results *all)
{
    if (all->nics[0])
        printf("  %s\n", all->nics);
    for (unsigned i = 0; i < all->failure_count; i++)
        printf("  %s\n", all->failures[i]);
    if (all->failure_count == MOST_FAILURES)
        printf("  Only the first %d failures are shown.\n", MOST_FAILURES);
    for (int kind = 0; kind < KINDS; kind++)
        print_kind(kind_names[kind], &all->kinds[kind]);
    if (all->unusable.count > 0)
        printf("  not usable on %u rank%s, such as %s\n", all->unusable.count, plural(all->unusable.count),
               all->unusable.first);
    if (all->unconnected.count > 0)
        printf("  does not connect %u pair%s, such as %s\n", all->unconnected.count,
               plural(all->unconnected.count), all->unconnected.first);
}

static bool print_result(const struct check *check, const char *transport, const struct results *all)
{
    const bool has_failed = all->failure_count > 0;
    if (!has_failed && all->passed == 0) {
        printf("%s: %snot usable: %s\n", transport, check->only ? "FAILED: " : "",
               all->unusable.count > 0 ? all->unusable.first : all->unconnected.first);
        return !check->only;
    }
    if (has_failed)
        printf("%s: FAILED: %u pair%s failed, %u passed\n", transport, all->failed, plural(all->failed),
               all->passed);
    else
        printf("%s: passed: %u pair%s\n", transport, all->passed, plural(all->passed));
    print_details(all);
    return !has_failed;
}

bool report_transport(const struct check *check, const char *transport, struct results *results)
{
    if (check->rank != 0) {
        send_part(check, results, sizeof(*results));
        return true;
    }
    struct results *part = harness_alloc(1, sizeof(*part));
    for (int rank = 1; rank < check->size; rank++)
        if (receive_part(check, rank, part, sizeof(*part)))
            add_results(results, part);
        else
            record_failure(results, "rank %d did not report: %s", rank, ferry_last_error());
    free(part);
    return print_result(check, transport, results);
}

/* ---- Pairs that no transport serves ---- */

bool report_coverage(const struct check *check)
{
    struct instances all = {.count = 0};
    struct instances part;
    for (const struct peer *peer = check->peers; peer < check->peers + check->peer_count; peer++)
        if (!peer->is_reached && check->rank <= peer->rank)
            record_instance(&all, "ranks %d (%s) and %d (%s)", check->rank, check->ranks[check->rank].host,
                            peer->rank, check->ranks[peer->rank].host);
    if (check->rank != 0) {
        send_part(check, &all, sizeof(all));
        return true;
    }
    bool is_complete = true;
    for (int rank = 1; rank < check->size; rank++) {
        if (receive_part(check, rank, &part, sizeof(part))) {
            add_instances(&all, &part);
        } else {
            printf("Rank %d did not report: %s\n", rank, ferry_last_error());
            is_complete = false;
        }
    }
    if (all.count > 0)
        printf("No transport that was checked works for %u pair%s, such as %s\n", all.count,
               plural(all.count), all.first);
    return is_complete && all.count == 0;
}
