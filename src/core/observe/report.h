/* The hang report's text. */
#ifndef FERRY_CORE_OBSERVE_REPORT_H
#define FERRY_CORE_OBSERVE_REPORT_H

#include "core/state/comm.h"

/* A brief one has only a few channels, and none that is at rest. free() releases the text. */
int ferry_report_compose(ferry_comm *comm, bool is_brief, char **text);

#endif
