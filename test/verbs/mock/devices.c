/* The mock libibverbs' devices, which environment variables describe. */
#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "test/verbs/mock/internal.h"

enum { MOST_DEVICES = 16, WORD_BYTES = 64 };

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
struct verbs_counts counts;

void *refuse(int error)
{
    errno = error;
    return NULL;
}

struct verbs_counts verbs_mock_counts(void)
{
    HOLD_LOCK;
    return counts;
}

/* ---- Settings ---- */

static const char *setting(const struct device *device, const char *name, const char *otherwise)
{
    char variable[128];
    snprintf(variable, sizeof(variable), "VERBS_%s_%s", device->identity.name, name);
    const char *text = getenv(variable);
    snprintf(variable, sizeof(variable), "VERBS_%s", name);
    text = text ? text : getenv(variable);
    return text ? text : otherwise;
}

static uint64_t number(const struct device *device, const char *name, const char *otherwise)
{
    return strtoull(setting(device, name, otherwise), NULL, 0);
}

/* Takes the next of a list with commas. */
static bool next_word(const char **list, char *word)
{
    const size_t length = strcspn(*list, ",");
    snprintf(word, WORD_BYTES, "%.*s", (int)length, *list);
    *list += length + ((*list)[length] == ',');
    return length > 0;
}

static int parse_gid(const char *word, struct ibv_gid_entry *entry)
{
    if (strlen(word) < 4)
        return word[0] == '!' ? EINVAL : ENODATA;
    entry->gid_type = word[0] == 'i'   ? IBV_GID_TYPE_IB
                      : word[1] == '1' ? IBV_GID_TYPE_ROCE_V1
                                       : IBV_GID_TYPE_ROCE_V2;
    if (inet_pton(AF_INET, word + 3, entry->gid.raw + 12) == 1)
        entry->gid.raw[10] = entry->gid.raw[11] = 0xff;
    else if (inet_pton(AF_INET6, word + 3, entry->gid.raw) != 1)
        violation("\"%s\" is no GID", word);
    return 0;
}

static void read_tables(struct device *device)
{
    char word[WORD_BYTES];
    char usual[128];
    const unsigned n = device->lid;
    if (device->is_roce)
        snprintf(usual, sizeof(usual), "v1/fe80::%u,v2/fe80::%u,v1/192.0.2.%u,v2/192.0.2.%u", n, n, n, n);
    else
        snprintf(usual, sizeof(usual), "ib/fe80::%u", n);
    const char *list = setting(device, "GIDS", usual);
    for (int i = 0; i < MOST_GIDS; i++)
        device->gid_errors[i] = next_word(&list, word) ? parse_gid(word, &device->gids[i]) : ENODATA;
    list = setting(device, "PKEYS", "0xffff");
    for (int i = 0; i < MOST_PKEYS && next_word(&list, word); i++)
        device->pkeys[i] = (uint16_t)strtoul(word, NULL, 0);
    list = setting(device, "PORTS", "active");
    while (device->ports < MOST_PORTS && next_word(&list, word))
        device->states[device->ports++] = word[0] == 'a'   ? IBV_PORT_ACTIVE
                                          : word[0] == 'i' ? IBV_PORT_INIT
                                                           : IBV_PORT_DOWN;
}

static void read_settings(struct device *device)
{
    const char atomics = setting(device, "ATOMICS", "glob")[0];
    device->atomics = atomics == 'g' ? IBV_ATOMIC_GLOB : atomics == 'h' ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE;
    device->is_roce = strcmp(setting(device, "LINK", "roce"), "roce") == 0;
    device->mtu = (enum ibv_mtu)(__builtin_ctzll(number(device, "MTU", "4096")) - 7);
    device->speed = (uint8_t)number(device, "SPEED", "4");
    device->network = number(device, "NETWORK", "0");
    device->most_bytes = number(device, "MESSAGE", "1048576");
    device->most_inline = number(device, "INLINE", "220");
    device->lockable = number(device, "LOCKED", "-1");
    device->dmabuf = number(device, "DMABUF", "0");
    device->peermem = number(device, "PEERMEM", "0");
    device->orders_gpu = number(device, "GPU_ORDER", "1");
    device->gpu_access = gpu_access_named(setting(device, "GPU_ACCESS", "works"));
    device->fail_posts = number(device, "FAIL_POSTS", "0");
    device->vendor = (uint32_t)number(device, "VENDOR", "0");
    device->steps = number(device, "STEPS", "1024");
    read_tables(device);
}

/* ---- Opening ---- */

struct listed {
    struct ibv_device device;
    uint16_t lid;
};

EXPORTED struct ibv_device **ibv_get_device_list(int *num_devices)
{
    struct ibv_device **list = mock_alloc((MOST_DEVICES + 1) * sizeof(void *));
    const char *names = getenv("VERBS_DEVICES");
    char word[WORD_BYTES];
    int count = 0;
    for (names = names ? names : "nic0"; count < MOST_DEVICES && next_word(&names, word); count++) {
        struct listed *listed = mock_alloc(sizeof(*listed));
        *listed = (struct listed){{.node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB},
                                  (uint16_t)(count + 1)};
        memcpy(listed->device.name, word, strlen(word));
        list[count] = &listed->device;
    }
    if (num_devices)
        *num_devices = count;
    return list;
}

EXPORTED void ibv_free_device_list(struct ibv_device **list)
{
    for (int i = 0; list[i]; i++)
        free(list[i]);
    free(list);
}

EXPORTED struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    HOLD_LOCK;
    struct device *opened = mock_alloc(sizeof(*opened));
    opened->identity = *device;
    opened->lid = ((struct listed *)device)->lid;
    opened->context = (struct ibv_context){.device = &opened->identity,
                                           .ops = {.post_send = post_send, .poll_cq = poll_cq},
                                           .async_fd = eventfd(0, EFD_CLOEXEC)};
    read_settings(opened);
    counts.objects++;
    return &opened->context;
}

EXPORTED int ibv_close_device(struct ibv_context *context)
{
    HOLD_LOCK;
    if (device_of(context)->children > 0)
        violation("a device is closed before its domains and completion queues");
    close(context->async_fd);
    free(context);
    counts.objects--;
    return 0;
}

/* ---- Queries ---- */

EXPORTED int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
    *device_attr = (struct ibv_device_attr){.vendor_id = device_of(context)->vendor,
                                            .max_qp_wr = MOST_REQUESTS,
                                            .max_sge = 1,
                                            .max_cqe = MOST_REQUESTS,
                                            .max_qp_rd_atom = MOST_READS,
                                            .max_qp_init_rd_atom = MOST_READS,
                                            .atomic_cap = device_of(context)->atomics,
                                            .phys_port_cnt = device_of(context)->ports};
    return 0;
}

EXPORTED int ibv_query_port(struct ibv_context *context, uint8_t port_num,
                            struct _compat_ibv_port_attr *port_attr)
{
    const struct device *device = device_of(context);
    if (port_num < 1 || port_num > device->ports)
        return EINVAL;
    *(struct ibv_port_attr *)port_attr = (struct ibv_port_attr){
        .state = device->states[port_num - 1],
        .max_mtu = IBV_MTU_4096,
        .active_mtu = device->mtu,
        .active_width = 2,
        .active_speed = device->speed,
        .gid_tbl_len = MOST_GIDS,
        .max_msg_sz = (uint32_t)device->most_bytes,
        .pkey_tbl_len = MOST_PKEYS,
        .lid = device->is_roce ? 0 : device->lid,
        .link_layer = device->is_roce ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND};
    return 0;
}

EXPORTED int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port_num, uint32_t gid_index,
                               struct ibv_gid_entry *entry, uint32_t flags, size_t entry_size)
{
    const struct device *device = device_of(context);
    if (port_num < 1 || port_num > device->ports || gid_index >= MOST_GIDS || flags ||
        entry_size != sizeof(*entry))
        return EINVAL;
    if (device->gid_errors[gid_index] == 0)
        *entry = device->gids[gid_index];
    return device->gid_errors[gid_index];
}

EXPORTED int ibv_query_pkey(struct ibv_context *context, uint8_t port_num, int index, __be16 *pkey)
{
    if (port_num < 1 || port_num > device_of(context)->ports || index < 0 || index >= MOST_PKEYS)
        return -1;
    *pkey = htons(device_of(context)->pkeys[index]);
    return 0;
}

EXPORTED int ibv_fork_init(void)
{
    return 0;
}

EXPORTED const char *ibv_event_type_str(enum ibv_event_type event)
{
    return event == IBV_EVENT_QP_FATAL ? "local work queue catastrophic error" : "unknown";
}

EXPORTED const char *ibv_wc_status_str(enum ibv_wc_status status)
{
    static const char *const names[] = {[IBV_WC_LOC_LEN_ERR] = "local length error",
                                        [IBV_WC_LOC_PROT_ERR] = "local protection error",
                                        [IBV_WC_WR_FLUSH_ERR] = "Work Request Flushed Error",
                                        [IBV_WC_REM_INV_REQ_ERR] = "remote invalid request error",
                                        [IBV_WC_REM_ACCESS_ERR] = "remote access error",
                                        [IBV_WC_REM_OP_ERR] = "remote operation error",
                                        [IBV_WC_RETRY_EXC_ERR] = "transport retry counter exceeded"};
    return (size_t)status < sizeof(names) / sizeof(names[0]) && names[status] ? names[status] : "unknown";
}
