/* Ferry's descriptors share one table with the application's. */
#ifndef FERRY_BASE_DESCRIPTOR_H
#define FERRY_BASE_DESCRIPTOR_H

#include <stdbool.h>

/*
 * A new descriptor would take the number of a closed standard one, and receive what the program prints. This
 * fills those numbers with placeholders, which fail reads and writes as a closed descriptor does, and are
 * closed on exec. Call it before a library makes descriptors.
 */
void ferry_descriptors_reserve_standard(void);

/* The descriptor that `call` returns, which is never a standard one, or -1 with errno set. */
#define FERRY_NEW_DESCRIPTOR(call) \
    (ferry_descriptors_reserve_standard(), ferry_descriptor_above_standard(call))
int ferry_descriptor_above_standard(int fd);

/*
 * The same for one that no forked child may hold: there it becomes a placeholder, until ferry_close() or
 * ferry_descriptor_keep_on_fork(). Forks wait for `call`, so it must not block.
 */
#define FERRY_CLOSE_ON_FORK(call) \
    (ferry_descriptors_block_forks(), ferry_descriptors_unblock_forks(FERRY_NEW_DESCRIPTOR(call)))
void ferry_descriptors_block_forks(void);
int ferry_descriptors_unblock_forks(int close_on_fork);

/* For a descriptor that something other than ferry_close() is about to close. */
void ferry_descriptor_keep_on_fork(int fd);

/* Closes it unless it is -1, and makes it -1. */
void ferry_close(int *fd);

/* If this new one is near the soft limit, raises that to the hard one. Returns whether more will fit. */
bool ferry_descriptors_make_room(int newest);

/* For a descriptor that a driver has exported with `status`, and need not have marked to close on exec. */
int ferry_close_on_exec(int status, int fd);

#endif
