/* Which providers there are, in which order to try them, and which NIC of one to take. */
#ifndef FERRY_TRANSPORT_NET_OFI_PROVIDER_H
#define FERRY_TRANSPORT_NET_OFI_PROVIDER_H

#include "transport/net/ofi/library.h"
#include "transport/transport.h"

enum { FERRY_OFI_NAME_BYTES = 64, FERRY_OFI_MAX_PROVIDERS = 32 };

/* Best first. */
enum ferry_ofi_tier {
    FERRY_OFI_HARDWARE,
    FERRY_OFI_TCP,
    FERRY_OFI_LAST_RESORT,
    FERRY_OFI_ONE_NODE,
    FERRY_OFI_TIERS
};

/* It takes a core provider, or a stack such as "tcp;ofi_rxm". */
enum ferry_ofi_tier ferry_ofi_tier_of(const char *provider);

/* Sockets reach no GPU memory, and their NICs are IP interfaces. */
bool ferry_ofi_uses_sockets(const char *provider);

/* It is for hardware, but takes TCP or UDP by itself where the hardware does not work. */
bool ferry_ofi_falls_back_to_sockets(const char *provider);

struct ferry_ofi_providers {
    unsigned count;
    char names[FERRY_OFI_MAX_PROVIDERS][FERRY_OFI_NAME_BYTES];
};

/* The core providers that the library has, whether or not they work here: by tier, then in its own order. */
int ferry_ofi_list_providers(struct ferry_ofi_providers *providers);

/* ferry_ofi_choose_nic() returns this if the provider has no device here. */
#define FERRY_OFI_ABSENT FERRY_ERR_CLOSED

/*
 * The description of the provider's endpoint on this rank's NIC, for ferry_fi.freeinfo(). Or else says what
 * the provider lacks. Only `with_gpu` asks for FI_HMEM.
 */
int ferry_ofi_choose_nic(const char *provider, const struct ferry_transport_host *host, bool with_gpu,
                         struct fi_info **info);

#endif
