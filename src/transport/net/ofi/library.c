#include "transport/net/ofi/library.h"

#include <dlfcn.h>
#include <string.h>

#include "base/once.h"
#include "base/symbol.h"
#include "base/trial_load.h"

struct ferry_ofi_library ferry_fi;

/* ---- Signal handlers ---- */

void ferry_ofi_save_handlers(struct ferry_ofi_handlers *handlers)
{
    memset(handlers, 0, sizeof(*handlers));
    for (int number = 1; number < SIGRTMIN; number++)
        sigaction(number, NULL, &handlers->actions[number]);
}

/* The application may have installed one of its own meanwhile. */
static bool is_a_providers(const struct sigaction *action)
{
    static const char *const libraries[] = {"/libfabric.", "-fi.so", "/libinfinipath.", "/libpsm"};
    void *address;
    Dl_info place;
    memcpy(&address, &action->sa_handler, sizeof(address));
    const bool is_known = dladdr(address, &place) != 0 && place.dli_fname;
    for (size_t i = 0; is_known && i < FERRY_COUNT(libraries); i++)
        if (strstr(place.dli_fname, libraries[i]))
            return true;
    return false;
}

void ferry_ofi_restore_handlers(const struct ferry_ofi_handlers *handlers)
{
    struct sigaction now;
    for (int number = 1; number < SIGRTMIN; number++)
        if (sigaction(number, NULL, &now) == 0 && now.sa_handler != handlers->actions[number].sa_handler &&
            is_a_providers(&now))
            sigaction(number, &handlers->actions[number], NULL);
}

/* ---- Loading ---- */

/* This loads and starts every provider, and asks none for its devices. */
static void load_providers(void *library)
{
    __typeof__(fi_getparams) *list = NULL;
    ferry_symbol_find(library, "fi_getparams", &list, &(const char *){NULL});
    if (list)
        list(&(struct fi_param *){NULL}, &(int){0});
}

FERRY_TRIAL_LOAD(trial, "libfabric.so.1", load_providers)

static int load(void)
{
    struct ferry_ofi_handlers handlers;
    const char *missing = NULL;
    const int status = ferry_trial_load(&trial);
    if (status != FERRY_OK)
        return status;
    ferry_ofi_save_handlers(&handlers);
    void *library = dlopen("libfabric.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "cannot load libfabric (%s); install it, or set LD_LIBRARY_PATH", dlerror());
    ferry_ofi_restore_handlers(&handlers);
#define FIND(name) ferry_symbol_find(library, "fi_" #name, &ferry_fi.name, &missing);
    FERRY_OFI_CALLS(FIND)
    if (missing)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "libfabric.so.1 has no %s; Ferry needs 1.17 or later",
                          missing);
    const uint32_t version = ferry_fi.version();
    if (version < FI_VERSION(1, 17))
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "this is libfabric %u.%u; Ferry needs 1.17 or later",
                          FI_MAJOR(version), FI_MINOR(version));
    /* EFA uses its NIC's RDMA only for callers of 1.18 or later. */
    ferry_fi.api = version < FI_VERSION(1, 18) ? version : FI_VERSION(1, 18);
    return FERRY_OK;
}

int ferry_ofi_load(void)
{
    static struct ferry_once once;
    return ferry_once_run(&once, load);
}
