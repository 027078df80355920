#include "test/observe/report_reader.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { PATIENCE_MS = 30000 };

struct stage *stage;

void run_on_stage(int size, const ferry_options *options, void (*body)(struct rank *))
{
    stage = mmap(NULL, sizeof(*stage), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(stage != MAP_FAILED);
    run_ranks(size, options, body);
}

void await_cue(int cue)
{
    while (stage->cues < cue)
        test_sleep_ms(1);
}

void await_report(const struct watch *watch)
{
    for (const uint64_t began = test_now_ms();; test_sleep_ms(20)) {
        char *text = NULL;
        const char *const *phrase = watch->phrases;
        CHECK_OK(ferry_hang_report(watch->comm, &text));
        while (*phrase && strstr(text, *phrase))
            phrase++;
        if (*phrase && test_now_ms() - began > PATIENCE_MS)
            test_fail(__FILE__, __LINE__, "no \"%s\" in:\n%s", *phrase, text);
        if (!*phrase && getenv("TEST_SHOW_REPORTS"))
            fputs(text, stderr);
        free(text);
        if (!*phrase)
            return;
    }
}

static void *run(void *watch)
{
    await_report(watch);
    stage->cues++;
    return NULL;
}

void watch_start(struct watch *watch)
{
    CHECK_EQUAL(pthread_create(&watch->thread, NULL, run, watch), 0);
}

void watch_finish(struct watch *watch)
{
    CHECK_EQUAL(pthread_join(watch->thread, NULL), 0);
}
