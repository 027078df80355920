#include "base/secret.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/shortage.h"
#include "base/status.h"
#include "base/text.h"

int ferry_token_random(struct ferry_token *token)
{
    while (getrandom(token, sizeof(*token), 0) != (ssize_t)sizeof(*token))
        if (errno != EINTR)
            return ferry_fail_errno("cannot get random bytes");
    return FERRY_OK;
}

static uint64_t rotate(uint64_t word, int bits)
{
    return word << bits | word >> (64 - bits);
}

static void sip_rounds(uint64_t v[4], int rounds)
{
    while (rounds-- > 0) {
        v[0] += v[1];
        v[2] += v[3];
        v[1] = rotate(v[1], 13) ^ v[0];
        v[3] = rotate(v[3], 16) ^ v[2];
        v[2] += v[1];
        v[0] = rotate(v[0], 32) + v[3];
        v[1] = rotate(v[1], 17) ^ v[2];
        v[3] = rotate(v[3], 21) ^ v[0];
        v[2] = rotate(v[2], 32);
    }
}

struct ferry_token ferry_token_mac(struct ferry_token key, const void *data, size_t bytes)
{
    uint64_t v[4] = {key.word[0] ^ 0x736f6d6570736575, key.word[1] ^ 0x646f72616e646f6d ^ 0xee,
                     key.word[0] ^ 0x6c7967656e657261, key.word[1] ^ 0x7465646279746573};
    for (size_t at = 0; at <= bytes; at += 8) {
        size_t left = bytes - at;
        uint64_t block = left < 8 ? (uint64_t)bytes << 56 : 0;
        memcpy(&block, (const char *)data + at, left < 8 ? left : 8);
        v[3] ^= block;
        sip_rounds(v, 2);
        v[0] ^= block;
    }
    struct ferry_token mac;
    v[2] ^= 0xee;
    for (int i = 0; i < 2; i++) {
        sip_rounds(v, 4);
        mac.word[i] = v[0] ^ v[1] ^ v[2] ^ v[3];
        v[1] ^= 0xdd;
    }
    return mac;
}

struct ferry_token ferry_token_of_text(const char *text)
{
    return ferry_token_mac((struct ferry_token){{0, 0}}, text, strlen(text));
}

struct ferry_token ferry_token_with_secret(struct ferry_token key, const char *secret)
{
    return secret[0] ? ferry_token_mac(ferry_token_of_text(secret), &key, sizeof(key)) : key;
}

static struct ferry_token process_token;

/* The kernel's bytes from exec will do if there are no others: a fork has the same, but another id. */
static void draw_process_token(void)
{
    const pid_t pid = getpid();
    if (getrandom(&process_token, sizeof(process_token), GRND_NONBLOCK) == sizeof(process_token))
        return;
    memcpy(&process_token, (const void *)getauxval(AT_RANDOM), sizeof(process_token));
    process_token = ferry_token_mac(process_token, &pid, sizeof(pid));
}

static void draw_now_and_after_forks(void)
{
    draw_process_token();
    pthread_atfork(NULL, NULL, draw_process_token);
}

struct ferry_token ferry_process_token(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, draw_now_and_after_forks);
    return process_token;
}

/* Another name would put the rank on a node of its own, and its traffic on the network. */
static struct ferry_token unknown_node(void)
{
    ferry_set_error_errno("cannot find out which node this is");
    return (struct ferry_token){{0, 0}};
}

struct ferry_token ferry_node_token(void)
{
    char name[160] = "";
    struct stat namespace;
    errno = 0;
    if (!ferry_read_line("/proc/sys/kernel/random/boot_id", name, sizeof(name)) &&
        (ferry_errno_is_shortage() || gethostname(name, sizeof(name) - 1) != 0))
        return unknown_node();
    if (stat("/proc/thread-self/ns/net", &namespace) == 0 || stat("/proc/self/ns/net", &namespace) == 0)
        ferry_append(name, sizeof(name), " %lu", (unsigned long)namespace.st_ino);
    else if (ferry_errno_is_shortage())
        return unknown_node();
    return ferry_token_of_text(name);
}
