/* What the application can learn of the transports, and of their providers. */
#include <stdio.h>

#include "base/sized.h"
#include "base/text.h"
#include "core/connection/connection.h"

int ferry_transport_describe(ferry_comm *comm, const char *name, char *text, size_t capacity)
{
    if (!comm || !name || !text)
        return ferry_fail_null(!comm ? "comm" : name ? "text" : "name");
    const int refusal = ferry_comm_check_process(comm);
    if (refusal != FERRY_OK)
        return refusal;
    const int index = ferry_transport_find(name);
    const struct ferry_transport *transport = ferry_transport_at(index);
    snprintf(text, capacity, "%s", "");
    if (!transport)
        return index;
    if (!transport->network)
        return ferry_mapped_status(comm, index);
    for (uint32_t number = 0; number < ferry_iface_nic_count(comm, transport); number++) {
        struct ferry_iface *iface = NULL;
        int status = ferry_iface_get(comm, transport, true, NULL, number, &iface);
        if (status != FERRY_OK)
            return status;
        if (capacity > 0)
            ferry_append(text, capacity, "%s%s", number > 0 ? "; " : "",
                         ferry_network_description(iface->state));
    }
    return FERRY_OK;
}

int ferry_transport_status(ferry_comm *comm, const char *name)
{
    char none[1];
    return ferry_transport_describe(comm, name, none, sizeof(none));
}

int ferry_provider_query_sized(ferry_comm *comm, const char *transport, int index, ferry_provider_info *info,
                               size_t size)
{
    ferry_provider_info found = {.name = ""};
    if (!comm || !transport || !info)
        return ferry_fail_null(!comm ? "comm" : transport ? "info" : "transport");
    if (index < 0)
        return ferry_fail(FERRY_ERR_ARGUMENT, "index is %d; allowed: 0 or more", index);
    int status = ferry_comm_check_process(comm);
    if (status == FERRY_OK)
        status = ferry_transport_find(transport);
    if (status < 0)
        return status;
    const struct ferry_transport *table = ferry_transport_at(status);
    const struct ferry_transport_host host = ferry_transport_host_of(comm);
    status = table->try_provider ? table->try_provider(&host, index, &found) : FERRY_OK;
    ferry_copy_sized(info, size, &found, sizeof(found));
    return status;
}
