#include "core/bootstrap/handshake.h"

#include <string.h>

#include "base/status.h"

static const struct ferry_greeting ours = {.magic = {'F', 'E', 'R', 'Y'}, .version = FERRY_PROTOCOL_VERSION};

enum finding { ACCEPTED, WRONG_KEY, WRONG_JOB, NOT_ADDED };

struct verdict {
    int32_t finding, size;
    struct ferry_token proof;
    uint64_t stay;
};

enum { KNOCK_BYTES = offsetof(struct ferry_credentials, from) };

static struct ferry_token knock(struct ferry_token key, const struct ferry_credentials *claim)
{
    return ferry_token_mac(key, &claim->greeting, sizeof(claim->greeting));
}

/* Covers both nonces and the claim, and differs by role, so that no proof can be replayed or reflected. */
static struct ferry_token prove(struct ferry_token key, struct ferry_token listener_nonce,
                                const struct ferry_credentials *claim, bool as_listener)
{
    struct ferry_credentials covered = *claim;
    covered.padding = as_listener;
    covered.proof = listener_nonce;
    return ferry_token_mac(key, &covered, sizeof(covered));
}

static struct ferry_token vouch(struct ferry_token secret, struct ferry_token listener_nonce,
                                const struct ferry_credentials *claim)
{
    const struct ferry_token nonces[] = {listener_nonce, claim->greeting.nonce};
    return ferry_token_mac(secret, nonces, sizeof(nonces));
}

static int check_greeting(const struct ferry_greeting *greeting)
{
    if (memcmp(greeting->magic, ours.magic, sizeof(ours.magic)) != 0)
        return ferry_fail(FERRY_ERR_DENIED, "it does not speak Ferry's protocol");
    if (greeting->version != ours.version)
        return ferry_fail(FERRY_ERR_DENIED, "it speaks protocol version %u, and this rank version %u",
                          greeting->version, ours.version);
    return FERRY_OK;
}

/* `own_secret` is NULL among members. */
static int call(int fd, struct ferry_token key, const struct ferry_token *own_secret,
                struct ferry_credentials claim, uint64_t deadline, struct verdict *verdict)
{
    struct ferry_greeting greeting;
    int status = ferry_token_random(&claim.greeting.nonce);
    if (status != FERRY_OK)
        return status;
    claim.knock = knock(key, &claim);
    status = ferry_socket_send_all(fd, &claim, KNOCK_BYTES, deadline);
    if (status == FERRY_OK)
        status = ferry_socket_receive_all(fd, &greeting, sizeof(greeting), deadline);
    if (status == FERRY_OK)
        status = check_greeting(&greeting);
    if (status != FERRY_OK)
        return status;
    if (own_secret)
        claim.voucher = vouch(*own_secret, greeting.nonce, &claim);
    claim.proof = prove(key, greeting.nonce, &claim, false);
    status =
        ferry_socket_send_all(fd, (const char *)&claim + KNOCK_BYTES, sizeof(claim) - KNOCK_BYTES, deadline);
    if (status == FERRY_OK)
        status = ferry_socket_receive_all(fd, verdict, sizeof(*verdict), deadline);
    if (status == FERRY_OK && !ferry_token_equal(verdict->proof, prove(key, greeting.nonce, &claim, true)))
        return ferry_fail(FERRY_ERR_DENIED, "it holds another secret");
    return status;
}

int ferry_handshake_call(int fd, const struct ferry_identity *self, int peer, uint64_t deadline)
{
    const struct ferry_credentials claim = {
        .greeting = ours, .from = self->rank, .to = peer, .size = self->size};
    struct verdict verdict;
    int status = call(fd, self->key, NULL, claim, deadline, &verdict);
    if (status == FERRY_OK && verdict.finding != ACCEPTED)
        return ferry_fail(FERRY_ERR_DENIED, "its job has %d ranks, and this is rank %d of %d", verdict.size,
                          self->rank, self->size);
    return status;
}

int ferry_handshake_call_added_peer(int fd, struct ferry_token own_secret, const struct ferry_pass *pass,
                                    uint64_t deadline, uint64_t *added_peers_stay)
{
    const struct ferry_credentials claim = {.greeting = ours, .from = FERRY_ADDED_PEER, .stay = pass->stay};
    struct verdict verdict;
    int status = call(fd, pass->secret, &own_secret, claim, deadline, &verdict);
    if (status != FERRY_OK)
        return status;
    *added_peers_stay = verdict.stay;
    return verdict.finding == ACCEPTED ? FERRY_OK : FERRY_AGAIN;
}

/* What the listener says is so short that a fresh socket always takes it whole. */
static int say(int fd, const void *data, size_t bytes)
{
    if (ferry_socket_send(fd, data, bytes, -1) != (ssize_t)bytes)
        return ferry_fail(FERRY_ERR_PEER_GONE, "it hung up");
    return FERRY_OK;
}

int ferry_handshake_confirm(int fd)
{
    return say(fd, "", 1);
}

int ferry_handshake_hear_confirmation(int fd)
{
    const ssize_t moved = ferry_socket_receive(fd, &(char){0}, 1, NULL);
    return moved < 0 ? (int)moved : FERRY_OK;
}

int ferry_handshake_greet(int fd, struct ferry_accept_state *visit)
{
    struct ferry_greeting greeting = ours;
    int status = ferry_token_random(&greeting.nonce);
    *visit = (struct ferry_accept_state){.nonce = greeting.nonce};
    return status == FERRY_OK ? say(fd, &greeting, sizeof(greeting)) : status;
}

int ferry_handshake_continue(int fd, struct ferry_accept_state *visit)
{
    const struct ferry_credentials *claim = &visit->claim;
    ssize_t moved = ferry_socket_receive(fd, (char *)&visit->claim + visit->claim_bytes,
                                         sizeof(*claim) - visit->claim_bytes, NULL);
    if (moved < 0)
        return (int)moved;
    visit->claim_bytes += (size_t)moved;
    return visit->claim_bytes < sizeof(*claim) ? FERRY_AGAIN : check_greeting(&claim->greeting);
}

bool ferry_handshake_has_knocked(const struct ferry_accept_state *visit, struct ferry_token key)
{
    return visit->claim_bytes >= KNOCK_BYTES &&
           ferry_token_equal(visit->claim.knock, knock(key, &visit->claim));
}

/* A caller without the key learns nothing but that. */
static int pronounce(int fd, const struct ferry_accept_state *visit, struct ferry_token key,
                     struct verdict verdict)
{
    if (!ferry_token_equal(visit->claim.proof, prove(key, visit->nonce, &visit->claim, false))) {
        say(fd, &(struct verdict){.finding = WRONG_KEY}, sizeof(struct verdict));
        return ferry_fail(FERRY_ERR_DENIED, "it holds another secret");
    }
    verdict.proof = prove(key, visit->nonce, &visit->claim, true);
    return say(fd, &verdict, sizeof(verdict));
}

int ferry_handshake_judge(int fd, const struct ferry_accept_state *visit, const struct ferry_identity *self)
{
    const struct ferry_credentials *claim = &visit->claim;
    const bool fits =
        claim->size == self->size && claim->to == self->rank && claim->from >= 0 && claim->from < self->size;
    const struct verdict verdict = {.finding = fits ? ACCEPTED : WRONG_JOB, .size = self->size};
    int status = pronounce(fd, visit, self->key, verdict);
    if (status == FERRY_OK && !fits)
        return ferry_fail(FERRY_ERR_DENIED, "it is rank %d of %d, and this job has %d", claim->from,
                          claim->size, self->size);
    return status;
}

bool ferry_handshake_fits(const struct ferry_accept_state *visit, const struct ferry_pass *pass)
{
    return (pass->added_peers_stay == 0 || pass->added_peers_stay == visit->claim.stay) &&
           ferry_token_equal(visit->claim.voucher, vouch(pass->secret, visit->nonce, &visit->claim));
}

int ferry_handshake_judge_added_peer(int fd, const struct ferry_accept_state *visit,
                                     struct ferry_token own_secret, const struct ferry_pass *pass)
{
    const struct verdict verdict = {.finding = pass ? ACCEPTED : NOT_ADDED, .stay = pass ? pass->stay : 0};
    int status = pronounce(fd, visit, own_secret, verdict);
    return status == FERRY_OK && !pass ? ferry_fail(FERRY_ERR_PEER_GONE, "it has not been added") : status;
}
