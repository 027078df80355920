/* Helpers for the cases that run on the mock libfabric. */
#ifndef FERRY_TEST_LIBFABRIC_FIXTURE_H
#define FERRY_TEST_LIBFABRIC_FIXTURE_H

#include "test/conformance/pair.h"
#include "test/libfabric/mock/mock.h"

/* A communicator of one rank, which has yet to start the transport. */
static inline ferry_comm *alone_with(const char *providers)
{
    ferry_options options = suite_options();
    ferry_comm *comm = NULL;
    set("FABRIC_PROVIDERS", providers);
    CHECK_OK(ferry_options_set(&options, "FERRY_TRANSPORT", "auto"));
    CHECK_OK(ferry_comm_create(&options, &comm));
    return comm;
}

static inline void finish(ferry_comm *comm)
{
    CHECK_OK(ferry_comm_destroy(comm));
    CHECK_EQUAL(fabric_mock_counts().objects, 0);
}

static inline void check_choice(const char *providers, const char *words)
{
    char text[400];
    ferry_comm *comm = alone_with(providers);
    CHECK_OK(ferry_transport_describe(comm, "libfabric", text, sizeof(text)));
    CHECK_HAS(text, words);
    finish(comm);
}

static inline void check_refusal(const char *providers, int status, const char *words)
{
    ferry_comm *comm = alone_with(providers);
    CHECK_FAILS(ferry_transport_status(comm, "libfabric"), status, words);
    finish(comm);
}

#endif
