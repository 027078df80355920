/*
 * Which transports copy by calling the CUDA driver, where a copy can wait for the very kernel that awaits it.
 * The public API cannot say so. A transport declares it here, and the collectives avoid such copies.
 */
#ifndef FERRY_DEVICE_DRIVER_USE_H
#define FERRY_DEVICE_DRIVER_USE_H

enum ferry_driver_use {
    FERRY_DRIVER_UNUSED,         /* the default */
    FERRY_DRIVER_FOR_GPU_MEMORY, /* possibly, unless FERRY_GPU_DIRECT names a method */
    FERRY_DRIVER_FOR_ALL_MEMORY,
};

struct ferry_driver_user {
    const char *transport;
    enum ferry_driver_use use;
    const struct ferry_driver_user *next;
};

/* Filled as the library loads, and constant from then on. */
extern const struct ferry_driver_user *ferry_driver_users;

/* Goes beside the transport's table. */
#define FERRY_USES_DRIVER(table, use)                                             \
    __attribute__((constructor)) static void declare_driver_use(void)             \
    {                                                                             \
        static struct ferry_driver_user user;                                     \
        user = (struct ferry_driver_user){(table).name, use, ferry_driver_users}; \
        ferry_driver_users = &user;                                               \
    }

enum ferry_driver_use ferry_driver_use_of(const char *transport);

#endif
