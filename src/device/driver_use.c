#include "device/driver_use.h"

#include <string.h>

const struct ferry_driver_user *ferry_driver_users;

enum ferry_driver_use ferry_driver_use_of(const char *transport)
{
    for (const struct ferry_driver_user *user = ferry_driver_users; user; user = user->next)
        if (strcmp(user->transport, transport) == 0)
            return user->use;
    return FERRY_DRIVER_UNUSED;
}
