/* The process's buffers, by name and by address, and their references. Makes no driver call. */
#ifndef FERRY_DEVICE_REGISTRY_H
#define FERRY_DEVICE_REGISTRY_H

#include "device/buffer.h"

/* Returns the buffer, or a new reference to one of the same name that came first; NULL without memory. */
struct ferry_buffer *ferry_registry_add(struct ferry_buffer *buffer);

/* Drops a reference. After the last, the buffer is the caller's to destroy, and this returns true. */
bool ferry_registry_drop(struct ferry_buffer *buffer);

/* These two give a new reference, or NULL. The second finds only what the user holds. */
struct ferry_buffer *ferry_registry_find(const struct ferry_buffer_name *name, int gpu);
struct ferry_buffer *ferry_registry_around(const void *pointer);

/* Whether Ferry made the memory there. */
bool ferry_registry_holds(const void *pointer);

/* Passes the caller's reference to the user, and takes it back: NULL if the user holds none at `base`. */
void ferry_registry_give_to_user(struct ferry_buffer *buffer);
struct ferry_buffer *ferry_registry_take_from_user(const void *base);

/* Gives a buffer that has no owner one, or with NULL takes its owner away. */
void ferry_registry_set_owner(struct ferry_buffer *buffer, const void *owner);

/* A new reference to the owner's buffer with the next serial after `serial`, or NULL. */
struct ferry_buffer *ferry_registry_next_owned(const void *owner, uint64_t serial);

/* For a buffer's parts. */
void ferry_registry_lock(void);
void ferry_registry_unlock(void);

#endif
