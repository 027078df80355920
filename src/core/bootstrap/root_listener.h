/*
 * The bootstrap roots of a process share their listeners and one thread, since programs make ids that they
 * never use. A client first names its id. The id's root is opened when its first client comes.
 */
#ifndef FERRY_CORE_BOOTSTRAP_ROOT_LISTENER_H
#define FERRY_CORE_BOOTSTRAP_ROOT_LISTENER_H

#include "core/bootstrap/oob.h"

struct ferry_root_entry;

/* Both run on the listener's thread. */
struct ferry_root_ops {
    /* `config` is as it was added. After a success, `close` is called once with `root`. */
    int (*open)(struct ferry_root_entry *entry, struct ferry_oob_config config, void **root,
                struct ferry_oob **oob);
    void (*close)(void *root);
};

/* Serves the id whose key is the config's abort key, until it ends. `addresses` gets where. */
int ferry_root_listener_add(const struct ferry_root_ops *ops, const struct ferry_oob_config *config,
                            const char *interfaces, struct ferry_address_list *addresses);

/* These do not wait. The second does nothing unless this process made the id. */
void ferry_root_listener_end(struct ferry_root_entry *entry);
void ferry_root_listener_end_by_key(struct ferry_token key);

/* The client's step before its handshake. FERRY_ERR_DENIED if a stranger listens there. */
int ferry_root_listener_select(int fd, struct ferry_token key, uint64_t deadline, bool *is_known);

#endif
