/* Random tokens, and proving that one holds a key without showing it. */
#ifndef FERRY_BASE_SECRET_H
#define FERRY_BASE_SECRET_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* 128 bits: a key, a nonce, a proof or a name. */
struct ferry_token {
    uint64_t word[2];
};

static inline bool ferry_token_equal(struct ferry_token a, struct ferry_token b)
{
    return ((a.word[0] ^ b.word[0]) | (a.word[1] ^ b.word[1])) == 0;
}

int ferry_token_random(struct ferry_token *token);

/* SipHash-2-4 with its 128-bit output. */
struct ferry_token ferry_token_mac(struct ferry_token key, const void *data, size_t bytes);

struct ferry_token ferry_token_of_text(const char *text);

/* A key derived from both. With an empty secret it is `key` itself. */
struct ferry_token ferry_token_with_secret(struct ferry_token key, const char *secret);

/* Differs between processes, forked ones too. Process ids repeat across containers. */
struct ferry_token ferry_process_token(void);

/*
 * The same for processes that can reach each other's local sockets: one boot, one network namespace. All
 * zeros, with the reason as the last error, if a shortage keeps that from being read.
 */
struct ferry_token ferry_node_token(void);

#endif
