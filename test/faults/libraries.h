/*
 * Fault injection for the libraries that Ferry loads at run time. It does nothing for one that the build
 * lacks.
 */
#ifndef FERRY_TEST_FAULTS_LIBRARIES_H
#define FERRY_TEST_FAULTS_LIBRARIES_H

void cuda_intercept(void);
long cuda_objects(void);
long verbs_objects(void);
void libfabric_intercept(void);
long libfabric_objects(void);

/* A symbol, the wrapper that dlsym() returns in its place (or NULL), and where to store the real function. */
struct substitute {
    const char *symbol;
    void (*function)(void);
    void *real;
};

#define SUBSTITUTE(symbol)                                       \
    {                                                            \
#symbol, (void (*)(void))faulty_##symbol, &real_##symbol \
    }

/* Both end with an empty entry. */
extern const struct substitute verbs_substitutes[], ucx_substitutes[];

#endif
