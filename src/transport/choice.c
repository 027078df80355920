#include "transport/choice.h"

#include <stdio.h>
#include <string.h>

#include "base/text.h"

#define SEPARATORS ", "

enum { NAME_BYTES = 32 };

/* Copies the list's first name, and returns the rest of the list, or NULL if it has no name. */
static const char *take_name(const char *list, char name[NAME_BYTES])
{
    list += strspn(list, SEPARATORS);
    const size_t length = strcspn(list, SEPARATORS);
    snprintf(name, NAME_BYTES, "%.*s", (int)length, list);
    return length > 0 ? list + length : NULL;
}

static bool excludes(const char *choice, const char *transport)
{
    char name[NAME_BYTES];
    if (choice[0] != '^')
        return false;
    for (const char *rest = choice + 1; (rest = take_name(rest, name));)
        if (ferry_text_equal(name, transport))
            return true;
    return false;
}

bool ferry_choice_is_named(const char *choice)
{
    return choice[0] != '^' && !ferry_text_equal(choice, "auto");
}

int ferry_choice_check(const char *choice)
{
    /* So that one setting serves builds with and without these. */
    static const char optional[] = "^verbs,ucx,libfabric";
    char name[NAME_BYTES];
    if (choice[0] != '^')
        return FERRY_OK;
    if (!take_name(choice + 1, name))
        return ferry_fail(FERRY_ERR_ARGUMENT, "no transport follows the ^");
    for (const char *rest = choice + 1; (rest = take_name(rest, name));)
        if (!excludes(optional, name) && ferry_transport_find(name) < 0)
            return FERRY_ERR_ARGUMENT;
    return FERRY_OK;
}

int ferry_choice_allows(const char *choice, const struct ferry_transport *transport)
{
    return excludes(choice, transport->name)
               ? ferry_fail(FERRY_ERR_UNSUPPORTED, "it is excluded by %s", choice)
               : FERRY_OK;
}

int ferry_choice_allows_mapping(const char *choice, bool for_kernels)
{
    const struct ferry_transport *transport;
    bool maps = false;
    for (int index = 0; (transport = ferry_transport_at(index)); index++) {
        const bool is_left = ferry_choice_is_named(choice) ? ferry_text_equal(choice, transport->name)
                                                           : !excludes(choice, transport->name);
        if (!is_left || !(transport->capabilities & FERRY_CAP_MAPS))
            continue;
        if (!for_kernels || (transport->capabilities & FERRY_CAP_GPU_MEMORY))
            return FERRY_OK;
        maps = true;
    }
    return ferry_fail(FERRY_ERR_UNSUPPORTED, "FERRY_TRANSPORT is %s, which maps no memory%s", choice,
                      maps ? " for kernels" : "");
}
