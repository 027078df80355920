#include "core/bootstrap/rendezvous.h"

#include <string.h>

#include "base/interface.h"
#include "base/settings.h"
#include "core/bootstrap/oob_private.h"

int ferry_check_rank(int rank, int size)
{
    if (size < 1 || size > FERRY_MAX_RANKS)
        return ferry_fail(FERRY_ERR_ARGUMENT, "size is %d; allowed: 1 to %d", size, FERRY_MAX_RANKS);
    if (rank < 0 || rank >= size)
        return ferry_fail(FERRY_ERR_ARGUMENT, "rank is %d; allowed: 0 to %d", rank, size - 1);
    return FERRY_OK;
}

int ferry_rendezvous_resolve(const char *address, const ferry_options *options, uint64_t deadline,
                             struct ferry_rendezvous *rendezvous)
{
    const int status = ferry_address_resolve(address, deadline, &rendezvous->address);
    if (status == FERRY_OK)
        rendezvous->listen_on =
            ferry_interface_addresses_for(address, rendezvous->address, options->socket_ifname);
    return status;
}

int ferry_rendezvous_at(const char *address, const char *secret, int rank, int size,
                        const ferry_options *options, struct ferry_rendezvous *rendezvous)
{
    if (!address || !secret)
        return ferry_fail_null(address ? "secret" : "address");
    if (!secret[0])
        return ferry_fail(FERRY_ERR_ARGUMENT, "secret is empty; all ranks need the same private text");
    *rendezvous = (struct ferry_rendezvous){.self = {rank, size, ferry_token_of_text(secret)},
                                            .job_name = FERRY_ANY_JOB_NAME};
    int status = ferry_check_rank(rank, size);
    if (status != FERRY_OK)
        return status;
    return ferry_rendezvous_resolve(address, options, ferry_deadline(ferry_options_timeout_ns(options)),
                                    rendezvous);
}

static const char *key_advice_of(const struct ferry_rendezvous *rendezvous)
{
    return rendezvous->key_advice[0]
               ? rendezvous->key_advice
               : "set the same FERRY_SECRET on all ranks or on none (Open MPI needs -x FERRY_SECRET)";
}

int ferry_rendezvous_explain(const struct ferry_rendezvous *rendezvous, int status)
{
    if (status == FERRY_ERR_DENIED && strstr(ferry_last_error(), FERRY_HAS_ANOTHER_KEY))
        return ferry_fail(status, "%s; %s", ferry_last_error(), key_advice_of(rendezvous));
    return status;
}

int ferry_rendezvous_open(struct ferry_rendezvous *rendezvous, uint64_t timeout_ns, uint64_t keepalive_ns,
                          struct ferry_oob **oob)
{
    const bool has_id = ferry_address_list_count(&rendezvous->id_addresses) > 0;
    /* An id's listener exists before the id does, so there a refusal means that rank 0 has gone. */
    struct ferry_oob_config config = {.self = rendezvous->self,
                                      .abort_key = rendezvous->abort_key,
                                      .timeout_ns = timeout_ns,
                                      .keepalive_ns = keepalive_ns,
                                      .listeners = rendezvous->listeners,
                                      .awaits_listeners = !has_id,
                                      .refuses_second_claims = rendezvous->self.rank == 0,
                                      .job_name = rendezvous->job_name,
                                      .key_advice = key_advice_of(rendezvous)};
    int status = FERRY_OK;
    if (rendezvous->self.rank == 0 && rendezvous->self.size > 1 && !has_id)
        status = ferry_rendezvous_listen(rendezvous, &config.listeners);
    else if (ferry_address_list_count(&rendezvous->hosts) > 0)
        status = ferry_rendezvous_find(rendezvous, ferry_deadline(timeout_ns));
    if (status == FERRY_OK)
        status = ferry_oob_create(&config, oob);
    if (status == FERRY_OK)
        ferry_oob_set_addresses(
            *oob, 0, has_id ? rendezvous->id_addresses : ferry_address_list_of(rendezvous->address));
    return status;
}

static void await_late_ranks(struct ferry_oob *oob)
{
    const uint64_t deadline = ferry_deadline(FERRY_GRACE_NS);
    pthread_mutex_lock(&oob->lock);
    for (int rank = 1; rank < oob->config.self.size; rank++)
        while (!oob->peers[rank].socks && !oob->peers[rank].gone && !ferry_expired(deadline))
            ferry_cond_wait(&oob->changed, &oob->lock, deadline);
    pthread_mutex_unlock(&oob->lock);
}

void ferry_rendezvous_close(struct ferry_oob *oob, int status)
{
    if (status == FERRY_ERR_PEER_GONE && oob->config.self.rank == 0 && oob->config.awaits_listeners)
        await_late_ranks(oob);
    ferry_oob_destroy(oob);
}

static int choose_addresses(const struct ferry_rendezvous *rendezvous, const char *interface,
                            struct ferry_oob *oob, struct ferry_address_list *addresses)
{
    struct ferry_address own;
    struct ferry_token token;
    if (rendezvous->address.any.sa_family == AF_UNIX) {
        const int status = ferry_token_random(&token);
        if (status == FERRY_OK)
            *addresses = ferry_address_list_of(ferry_address_local(token));
        return status;
    }
    /* If rank 0 listens on loopback alone, all ranks are on its node. */
    if (ferry_address_is_loopback(&rendezvous->address) &&
        ferry_address_list_count(&rendezvous->listen_on) == 1) {
        *addresses = ferry_address_list_of(ferry_address_with_port(rendezvous->address, 0));
        return FERRY_OK;
    }
    ferry_oob_socket_ends(oob, 0, &own, NULL);
    return ferry_interface_addresses(interface, &own, addresses);
}

int ferry_rendezvous_prepare_tree(const struct ferry_rendezvous *rendezvous, const char *interface,
                                  struct ferry_oob *oob)
{
    struct ferry_address_list addresses = {{0}};
    if (rendezvous->self.size <= FERRY_FAN_OUT + 1)
        return FERRY_OK;
    if (rendezvous->self.rank == 0)
        return ferry_oob_exchange_addresses(oob, FERRY_OK, &addresses);
    int status = ferry_oob_reach(oob, 0, ferry_deadline(oob->config.timeout_ns));
    if (status == FERRY_ERR_TIMEOUT)
        return status;
    if (status == FERRY_OK)
        status = choose_addresses(rendezvous, interface, oob, &addresses);
    if (status == FERRY_OK)
        status = ferry_oob_listen(oob, &addresses);
    return ferry_oob_exchange_addresses(oob, status, &addresses);
}
