/* A non-blocking stream, straight from the CUDA driver. Any error exits the program. */
#ifndef FERRY_BENCH_BARE_BARE_STREAM_H
#define FERRY_BENCH_BARE_BARE_STREAM_H

#include <stddef.h>
#include <stdint.h>

struct bare_stream;

/* In the calling thread's context. Any other thread adopts the stream before it uses it. */
struct bare_stream *bare_stream_create(void);
void bare_stream_adopt(const struct bare_stream *stream);
void bare_stream_destroy(struct bare_stream *stream);

void bare_stream_copy(const struct bare_stream *stream, void *to, const void *from, size_t bytes);
void bare_stream_write(const struct bare_stream *stream, uint64_t *word, uint64_t value);

/* Spins, so that the time is the stream's own. */
void bare_stream_await(const struct bare_stream *stream, uint64_t timeout_ns);

#endif
