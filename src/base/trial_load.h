/*
 * A library's constructors, or those of its plug-ins, may abort or exit. So Ferry first loads it in a child
 * process. That is a new program, since a fork would run the application's fork handlers and copy its page
 * tables: it is the dynamic linker with Ferry preloaded, or the application if Ferry is linked into that. One
 * of Ferry's constructors takes it over, by its argument, and main() never runs.
 */
#ifndef FERRY_BASE_TRIAL_LOAD_H
#define FERRY_BASE_TRIAL_LOAD_H

#include "base/status.h"

struct ferry_trial_load {
    const char *soname;
    void (*load_plug_ins)(void *library);
    bool has_passed; /* as a library that is not installed does, which is asked for again and again */
    struct ferry_error verdict;
};

/* Defines the variable `name`. */
#define FERRY_TRIAL_LOAD(name, soname, load_plug_ins)                                     \
    static struct ferry_trial_load name = {soname, load_plug_ins, false, {FERRY_OK, ""}}; \
    __attribute__((constructor(101))) static void run_##name(int count, char **words)     \
    {                                                                                     \
        ferry_trial_load_take_over(&(name), count, words);                                \
    }

/*
 * FERRY_ERR_UNSUPPORTED if the library has ended the child, now or earlier. A trial that cannot be made is
 * no failure, and a library that is loaded already needs none. Call it in a step of ferry_once_run().
 */
int ferry_trial_load(struct ferry_trial_load *trial);

/* Returns only if this process is not the child of that trial. */
void ferry_trial_load_take_over(const struct ferry_trial_load *trial, int count, char **words);

#endif
