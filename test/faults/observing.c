/* Fault injection scenarios for the hang report and the trace. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <ferry/observe.h>

#include "test/faults/scenarios.h"

/* ---- The trace ---- */

static void name_range(char *name, size_t capacity, int id)
{
    snprintf(name, capacity, "the range of rank %d", id);
}

static void check_trace(const struct rank *rank, const char *path)
{
    static char text[1 << 20];
    char name[40];
    FILE *file = fopen(path, "r");
    CHECK(file);
    text[fread(text, 1, sizeof(text) - 1, file)] = '\0';
    fclose(file);
    for (int id = 0; id < rank->size; id++) {
        name_range(name, sizeof(name), id);
        CHECK(strstr(text, name));
    }
}

/* Rank 1 adds to the file of rank 0. */
void write_trace(struct rank *rank)
{
    static const char path[] = "both.json";
    char name[40];
    name_range(name, sizeof(name), rank->id);
    STEP(rank, ferry_observe(rank->comm, FERRY_OBSERVE_COUNTERS | FERRY_OBSERVE_TRACE));
    const ferry_range range = ferry_range_begin(rank->comm, name);
    ferry_range_end(&range);
    for (int id = 0; id < rank->size; id++)
        STEP(rank, rank->id == id ? ferry_trace_write(rank->comm, path) : FERRY_OK);
    if (rank->id == 0 && !rank->has_failed)
        check_trace(rank, path);
    if (rank->id == 0)
        remove(path);
}

/* ---- The hang report ---- */

/* The receive ends when the message arrives, or when the socket breaks. */
static void *await_message(void *argument)
{
    const struct rank *rank = argument;
    ferry_recv(rank->comm, rank->next, rank->pass, NULL, 0, NULL);
    return NULL;
}

/* A wait shows only once it has lasted for a while. */
static int report_until_it_shows(const struct rank *rank)
{
    for (;; test_sleep_ms(20)) {
        char *text = NULL;
        const int status = ferry_hang_report(rank->comm, &text);
        CHECK((status == FERRY_OK) == (text != NULL));
        const bool shows = text && strstr(text, "=>");
        resource_add(HEAP_BLOCKS, -(text != NULL));
        free(text);
        if (status != FERRY_OK || shows)
            return status;
    }
}

void report_hang(struct rank *rank)
{
    pthread_t waiter;
    CHECK_EQUAL(pthread_create(&waiter, NULL, await_message, rank), 0);
    STEP(rank, report_until_it_shows(rank));
    UNDO(rank, ferry_send(rank->comm, rank->previous, rank->pass, NULL, 0));
    pthread_join(waiter, NULL);
}
