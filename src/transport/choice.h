/* A choice of transport, as in FERRY_TRANSPORT: a name, "auto", or "^" and a list of those never to use. */
#ifndef FERRY_TRANSPORT_CHOICE_H
#define FERRY_TRANSPORT_CHOICE_H

#include "transport/transport.h"

/* Whether it asks for one transport, rather than for the best that works. */
bool ferry_choice_is_named(const char *choice);

/* Fails if a list of exclusions is empty, or has a name that no build of Ferry knows. */
int ferry_choice_check(const char *choice);

/* Fails if it excludes the transport. */
int ferry_choice_allows(const char *choice, const struct ferry_transport *transport);

/* Fails unless it leaves a transport that maps memory, which for kernels is GPU memory. */
int ferry_choice_allows_mapping(const char *choice, bool for_kernels);

#endif
