#include "transport/net/nics.h"

#include <glob.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"

#define CLASSES "/sys/class/"

/* If that cannot be found out, the safe answer is that there are some. */
int ferry_check_rdma_devices(void)
{
    glob_t found = {0};
    const bool has_some = glob(CLASSES "{infiniband,cxi}/*", GLOB_BRACE, NULL, &found) != GLOB_NOMATCH;
    globfree(&found);
    return has_some ? FERRY_OK : ferry_fail(FERRY_ERR_UNSUPPORTED, "there is no RDMA device");
}

bool ferry_find_working_rdma_device(char *name, size_t capacity)
{
    glob_t found = {0};
    char state[32];
    bool works = false;
    const bool has_some = glob(CLASSES "{infiniband/*/ports/*/state,cxi/*}", GLOB_BRACE, NULL, &found) == 0;
    for (size_t i = 0; has_some && i < found.gl_pathc && !works; i++) {
        const char *path = found.gl_pathv[i];
        const char *device = strchr(path + strlen(CLASSES), '/') + 1;
        works =
            !strchr(device, '/') || (ferry_read_line(path, state, sizeof(state)) && strstr(state, " ACTIVE"));
        snprintf(name, capacity, "%.*s", (int)strcspn(device, "/"), device);
    }
    globfree(&found);
    return works;
}

bool ferry_pick_nic(const struct ferry_transport_host *host, const char *list, char *name, size_t capacity)
{
    unsigned index =
        (unsigned)MAX(host->local_rank, 0) * (unsigned)host->options->nic_count + host->nic_index;
    unsigned count = 1;
    list = host->nic[0] ? host->nic : list;
    if (!list[0])
        return false;
    for (const char *at = list; *at; at++)
        count += *at == ',';
    for (index %= count; index > 0; index--)
        list += strcspn(list, ",") + 1;
    list += strspn(list, " ");
    snprintf(name, capacity, "%.*s", (int)strcspn(list, ", "), list);
    return true;
}
