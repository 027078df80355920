/* Functions of libraries that are loaded at run time. */
#ifndef FERRY_BASE_SYMBOL_H
#define FERRY_BASE_SYMBOL_H

#include <dlfcn.h>
#include <string.h>

/* `function` is the address of a pointer to one. Unless it is found, `missing` gets its name. */
static inline void ferry_symbol_find(void *library, const char *name, void *function, const char **missing)
{
    void *symbol = dlsym(library, name);
    memcpy(function, &symbol, sizeof(symbol));
    if (!symbol)
        *missing = name;
}

#endif
