/*
 * NCCL's configuration files: NCCL_CONF_FILE or else ~/.nccl.conf, and then /etc/nccl.conf. They are read
 * once in a process. The environment comes before them, and is never changed.
 */
#ifndef FERRY_NCCL_CONF_H
#define FERRY_NCCL_CONF_H

#include <ferry/ferry.h>

/* Fails if the user's file or one of its lines cannot be read, and for a shortage, which may pass. */
int ferry_nccl_conf_read(void);

/* Logs the files' values and faults, once. Call it after a successful read, when the log is ready. */
void ferry_nccl_conf_log(void);

/* A variable's value in the environment or else in the files, or NULL. */
const char *ferry_nccl_getenv(const char *name);

/* Logs a warning about a variable, with the file and the line if it came from there. */
void ferry_nccl_warn_of(const char *name, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Sets the options for which the files have a FERRY_ variable, and the environment has none. */
void ferry_nccl_conf_apply(ferry_options *options);

#endif
