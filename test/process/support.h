/* Helpers for the tests of how Ferry behaves inside its host process. */
#ifndef FERRY_TEST_PROCESS_SUPPORT_H
#define FERRY_TEST_PROCESS_SUPPORT_H

#include "test/startup/added_peer.h"

/* Starts a job of one rank, sends itself a message and a signal, and ends it. */
void run_alone(void);

/* Makes a folder under /tmp, which is removed when this process exits, and changes to it. */
const char *enter_new_folder(void);

/* The contents of the only file that matches. The text is good until the next call. */
const char *read_only_file(const char *pattern);

#endif
