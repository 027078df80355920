/*
 * The mock libfabric's fabrics, domains, address vectors, queues and endpoints. None may be closed while
 * another depends on it.
 */
#include "test/libfabric/mock/internal.h"

/* As in the headers of 1.18. */
enum { CUDA_API_PERMITTED = 10 };

struct fabric {
    struct fid_fabric fid;
    unsigned children;
};

static struct endpoint *endpoints;

void bag_add(struct bag *bag, void *item)
{
    if (bag->count == bag->capacity) {
        bag->capacity = 2 * bag->capacity + 16;
        bag->items = realloc(bag->items, bag->capacity * sizeof(*bag->items));
    }
    if (!bag->items)
        violation("out of host memory");
    bag->items[bag->count++] = item;
}

void *bag_take_any(struct bag *bag)
{
    static unsigned seed = 1;
    if (bag->count == 0)
        return NULL;
    void **place = &bag->items[(size_t)rand_r(&seed) % bag->count];
    void *item = *place;
    *place = bag->items[--bag->count];
    return item;
}

static void *create(size_t bytes, size_t kind, struct fi_ops *calls)
{
    struct fid *made = mock_alloc(bytes);
    *made = (struct fid){.fclass = kind, .ops = calls};
    counts.objects++;
    return made;
}

static int destroy(struct fid *object, unsigned dependants)
{
    if (dependants > 0)
        violation("an object of class %zu is closed while %u others depend on it", object->fclass,
                  dependants);
    free(object);
    counts.objects--;
    return 0;
}

/* ---- Address vectors ---- */

static int insert(struct fid_av *av, const void *address, size_t count, fi_addr_t *handle, uint64_t flags,
                  void *context)
{
    struct addresses *addresses = (struct addresses *)av;
    BEGIN("fi_av_insert");
    addresses->numbers = realloc(addresses->numbers, (addresses->count + 1) * sizeof(uint64_t));
    if (!addresses->numbers || count != 1 || flags != 0 || context)
        violation("fi_av_insert is not as the mock knows it");
    memcpy(&addresses->numbers[addresses->count], address, sizeof(uint64_t));
    addresses->numbers[addresses->count] += addresses->numbers[addresses->count] == 0 ? UINT64_MAX : 0;
    *handle = addresses->count++;
    return 1;
}

/* NOLINTNEXTLINE(readability-non-const-parameter) */
static int remove_address(struct fid_av *av, fi_addr_t *handle, size_t count, uint64_t flags)
{
    struct addresses *addresses = (struct addresses *)av;
    HOLD_LOCK;
    if (count != 1 || flags != 0 || *handle >= addresses->count || addresses->numbers[*handle] == 0)
        violation("an address is removed that is not there");
    addresses->numbers[*handle] = 0;
    return 0;
}

static int close_addresses(struct fid *fid)
{
    struct addresses *addresses = (struct addresses *)fid;
    HOLD_LOCK;
    addresses->domain->children--;
    free(addresses->numbers);
    return destroy(fid, addresses->users);
}

static int open_addresses(struct fid_domain *domain, struct fi_av_attr *wanted, struct fid_av **av,
                          void *context)
{
    static struct fi_ops calls = {.close = close_addresses};
    static struct fi_ops_av own_calls = {.insert = insert, .remove = remove_address};
    (void)wanted, (void)context;
    BEGIN("fi_av_open");
    struct addresses *made = create(sizeof(*made), FI_CLASS_AV, &calls);
    made->fid.ops = &own_calls;
    made->domain = (struct domain *)domain;
    made->domain->children++;
    *av = &made->fid;
    return 0;
}

/* ---- Completion queues, which have to be polled ---- */

static int close_completions(struct fid *fid)
{
    struct completions *completions = (struct completions *)fid;
    HOLD_LOCK;
    completions->domain->children--;
    free(completions->done.items);
    free(completions->failed.items);
    return destroy(fid, completions->endpoint != NULL);
}

static int open_completions(struct fid_domain *domain, struct fi_cq_attr *wanted, struct fid_cq **cq,
                            void *context)
{
    static struct fi_ops calls = {.close = close_completions};
    (void)context;
    if (wanted->wait_obj != FI_WAIT_NONE || wanted->format != FI_CQ_FORMAT_MSG)
        return -FI_ENOSYS;
    BEGIN("fi_cq_open");
    struct completions *made = create(sizeof(*made), FI_CLASS_CQ, &calls);
    made->fid.ops = &completion_calls;
    made->domain = (struct domain *)domain;
    made->domain->children++;
    *cq = &made->fid;
    return 0;
}

/* ---- Event queues, in which nothing happens ---- */

struct events {
    struct fid_eq fid;
    struct fabric *fabric;
    unsigned users;
};

/* NOLINTNEXTLINE(readability-non-const-parameter) */
static ssize_t read_events(struct fid_eq *eq, uint32_t *event, void *to, size_t bytes, uint64_t flags)
{
    (void)eq, (void)event, (void)to, (void)bytes, (void)flags;
    return -FI_EAGAIN;
}

static int close_events(struct fid *fid)
{
    struct events *events = (struct events *)fid;
    HOLD_LOCK;
    events->fabric->children--;
    return destroy(fid, events->users);
}

static int open_events(struct fid_fabric *fabric, struct fi_eq_attr *wanted, struct fid_eq **eq,
                       void *context)
{
    static struct fi_ops calls = {.close = close_events};
    static struct fi_ops_eq own_calls = {.read = read_events};
    (void)wanted, (void)context;
    BEGIN("fi_eq_open");
    struct events *made = create(sizeof(*made), FI_CLASS_EQ, &calls);
    made->fid.ops = &own_calls;
    made->fabric = (struct fabric *)fabric;
    made->fabric->children++;
    *eq = &made->fid;
    return 0;
}

/* ---- Endpoints ---- */

struct endpoint *endpoint_with(uint64_t number)
{
    struct endpoint *found = endpoints;
    while (found && found->number != number)
        found = found->next;
    return found;
}

static int bind_to_endpoint(struct fid *fid, struct fid *other, uint64_t flags)
{
    struct endpoint *endpoint = (struct endpoint *)fid;
    BEGIN("fi_ep_bind");
    if (endpoint->is_enabled)
        violation("an endpoint is bound after it is enabled");
    if (other->fclass == FI_CLASS_AV) {
        endpoint->addresses = (struct addresses *)other;
        endpoint->addresses->users++;
    } else if (other->fclass == FI_CLASS_EQ) {
        endpoint->events = (struct events *)other;
        endpoint->events->users++;
    } else if (other->fclass == FI_CLASS_CQ && flags == (FI_TRANSMIT | FI_RECV)) {
        endpoint->completions = (struct completions *)other;
        endpoint->completions->endpoint = endpoint;
    }
    return 0;
}

static int enable(struct fid *fid, int command, void *argument)
{
    struct endpoint *endpoint = (struct endpoint *)fid;
    BEGIN("fi_enable");
    if (command != FI_ENABLE || argument || !endpoint->addresses || !endpoint->completions)
        violation("an endpoint is enabled without its address vector or its queue");
    if (!endpoint->events && strcmp(endpoint->domain->provider->name, "efa-like") == 0)
        violation("EFA aborts at a peer's failure, unless its endpoint has an event queue");
    endpoint->is_enabled = true;
    return 0;
}

static int set_option(fid_t fid, int level, int name, const void *value, size_t bytes)
{
    const struct endpoint *endpoint = (struct endpoint *)fid;
    if (level != FI_OPT_ENDPOINT || name != CUDA_API_PERMITTED || fi_version() < FI_VERSION(1, 18))
        return -FI_ENOPROTOOPT;
    if (bytes != sizeof(bool) || endpoint->is_enabled)
        violation("FI_OPT_CUDA_API_PERMITTED takes a bool, before the endpoint is enabled");
    return endpoint->domain->provider->calls_cuda && !*(const bool *)value ? -FI_EOPNOTSUPP : 0;
}

static int get_name(fid_t fid, void *address, size_t *bytes)
{
    const struct endpoint *endpoint = (struct endpoint *)fid;
    BEGIN("fi_getname");
    if (!endpoint->is_enabled || *bytes < sizeof(endpoint->number))
        violation("an endpoint has no name until it is enabled");
    *bytes = sizeof(endpoint->number);
    memcpy(address, &endpoint->number, *bytes);
    return 0;
}

static int close_endpoint(struct fid *fid)
{
    struct endpoint *endpoint = (struct endpoint *)fid;
    struct endpoint **place = &endpoints;
    HOLD_LOCK;
    while (*place != endpoint)
        place = &(*place)->next;
    *place = endpoint->next;
    abandon_transfers(endpoint);
    if (endpoint->addresses)
        endpoint->addresses->users--;
    if (endpoint->events)
        endpoint->events->users--;
    if (endpoint->completions)
        endpoint->completions->endpoint = NULL;
    endpoint->domain->children--;
    return destroy(fid, endpoint->regions);
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context)
{
    static struct fi_ops calls = {.close = close_endpoint, .bind = bind_to_endpoint, .control = enable};
    static struct fi_ops_ep own_calls = {.setopt = set_option};
    static struct fi_ops_cm naming_calls = {.getname = get_name};
    static uint64_t last_number;
    (void)info, (void)context;
    BEGIN("fi_endpoint");
    struct endpoint *made = create(sizeof(*made), FI_CLASS_EP, &calls);
    made->fid = (struct fid_ep){made->fid.fid, &own_calls, &naming_calls, &message_calls, .rma = &rma_calls};
    made->domain = (struct domain *)domain;
    made->domain->children++;
    made->number = ++last_number;
    made->next = endpoints;
    endpoints = made;
    *ep = &made->fid;
    return 0;
}

/* ---- Domains and fabrics ---- */

static int close_domain(struct fid *fid)
{
    struct domain *domain = (struct domain *)fid;
    HOLD_LOCK;
    for (struct region *region; (region = domain->closed); free(region))
        domain->closed = region->next;
    domain->fabric->children--;
    return destroy(fid, domain->children);
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain,
                       void *context)
{
    static struct fi_ops calls = {.close = close_domain};
    static struct fi_ops_domain own_calls = {
        .av_open = open_addresses, .cq_open = open_completions, .endpoint = open_endpoint};
    (void)context;
    BEGIN("fi_domain");
    struct domain *made = create(sizeof(*made), FI_CLASS_DOMAIN, &calls);
    made->fid.ops = &own_calls;
    made->fid.mr = &region_calls;
    made->provider = provider_named(info->fabric_attr->prov_name);
    made->has_hmem = (info->caps & FI_HMEM) != 0;
    made->fabric = (struct fabric *)fabric;
    made->fabric->children++;
    *domain = &made->fid;
    return 0;
}

static int close_fabric(struct fid *fid)
{
    HOLD_LOCK;
    return destroy(fid, ((struct fabric *)fid)->children);
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context)
{
    static struct fi_ops calls = {.close = close_fabric};
    static struct fi_ops_fabric own_calls = {.domain = open_domain, .eq_open = open_events};
    (void)attr, (void)context;
    BEGIN("fi_fabric");
    struct fabric *made = create(sizeof(*made), FI_CLASS_FABRIC, &calls);
    made->fid.ops = &own_calls;
    *fabric = &made->fid;
    return 0;
}
