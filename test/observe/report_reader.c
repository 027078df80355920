/* Polls ferry_hang_report() until it contains the expected phrases. */
#include "test/observe/report_reader.h"

#include <stdio.h>
#include <stdlib.h>

enum { TIMEOUT_MS = 30000 };

struct shared_state *shared;

void run_with_shared_state(int size, const ferry_options *options, void (*body)(struct rank *))
{
    shared = test_shared_memory(sizeof(*shared));
    run_ranks(size, options, body);
}

void await_step(int step)
{
    while (shared->step_count < step)
        test_sleep_ms(1);
}

void await_report(const struct report_reader *reader)
{
    for (const uint64_t began = test_now_ms();; test_sleep_ms(20)) {
        char *text = NULL;
        const char *const *phrase = reader->phrases;
        CHECK_OK(ferry_hang_report(reader->comm, &text));
        while (*phrase && strstr(text, *phrase))
            phrase++;
        if (*phrase && test_now_ms() - began > TIMEOUT_MS)
            test_fail(__FILE__, __LINE__, "no \"%s\" in:\n%s", *phrase, text);
        if (!*phrase && getenv("TEST_SHOW_REPORTS"))
            fputs(text, stderr);
        free(text);
        if (!*phrase)
            return;
    }
}

static void *run(void *reader)
{
    await_report(reader);
    shared->step_count++;
    return NULL;
}

void reader_start(struct report_reader *reader)
{
    CHECK_EQUAL(pthread_create(&reader->thread, NULL, run, reader), 0);
}

void reader_finish(struct report_reader *reader)
{
    CHECK_EQUAL(pthread_join(reader->thread, NULL), 0);
}
