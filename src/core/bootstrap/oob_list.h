/* The list of a process's list, so that an id's abort and the process's exit find them without a handle. */
#ifndef FERRY_CORE_BOOTSTRAP_OOB_LIST_H
#define FERRY_CORE_BOOTSTRAP_OOB_LIST_H

#include "core/bootstrap/oob.h"

void ferry_oob_list_add(struct ferry_oob *oob);
void ferry_oob_list_remove(struct ferry_oob *oob);

void ferry_oob_abort_by_key(struct ferry_token abort_key);
void ferry_oob_list_clear_key(struct ferry_oob *oob);

#endif
