#include "transport/net/ofi/am.h"

static void deliver(struct ferry_ofi_post_office *office, const struct ferry_ofi_message *message,
                    size_t bytes)
{
    const bool is_whole = bytes >= sizeof(message->letter) && bytes <= sizeof(*message);
    struct ferry_ofi_mailbox *mailbox =
        is_whole ? ferry_directory_find(&office->directory, message->letter.to, FERRY_OFI_MAILBOX) : NULL;
    /* A letter may well come after its link has ended. */
    if ((mailbox ? !mailbox->receive(mailbox, message, bytes) : !is_whole) && office->refused++ == 0)
        ferry_log(FERRY_LOG_WARN,
                  "refusing messages over libfabric that are malformed, or have no key to the memory");
}

static void put_back(struct ferry_ofi_holder **unposted, struct ferry_ofi_holder *holder)
{
    holder->next_unposted = *unposted;
    *unposted = holder;
}

/* A message that has failed on its way is sent again, or its sender fails. */
static void empty_tray(struct ferry_ofi_request *request, size_t bytes, long code, const char *words)
{
    struct ferry_ofi_holder *tray = (struct ferry_ofi_holder *)request;
    struct ferry_ofi_post_office *office = tray->office;
    (void)words;
    if (code == 0)
        deliver(office, &office->contents.messages[tray - office->trays], bytes);
    put_back(&office->unposted_trays, tray);
}

static void reuse_envelope(struct ferry_ofi_request *request, size_t bytes, long code, const char *words)
{
    struct ferry_ofi_holder *envelope = (struct ferry_ofi_holder *)request;
    (void)bytes, (void)words;
    if (code != 0)
        ferry_ofi_endpoint_warn(envelope->office->endpoint, code, "a message");
    put_back(&envelope->office->unposted_envelopes, envelope);
}

long ferry_ofi_mail_repost(struct ferry_ofi_post_office *office)
{
    for (struct ferry_ofi_holder *tray; (tray = office->unposted_trays);
         office->unposted_trays = tray->next_unposted) {
        const long code =
            fi_recv(office->endpoint->handle, &office->contents.messages[tray - office->trays],
                    sizeof(struct ferry_ofi_message), office->mr.descriptor, FI_ADDR_UNSPEC, &tray->request);
        if (code != 0)
            return code;
    }
    return 0;
}

int ferry_ofi_mail_expect(struct ferry_ofi_post_office *office, struct ferry_ofi_endpoint *endpoint)
{
    const size_t most_bytes = endpoint->info->ep_attr->max_msg_size;
    office->endpoint = endpoint;
    office->unposted_trays = office->unposted_envelopes = NULL;
    if (most_bytes < FERRY_OFI_MESSAGE_BYTES)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "provider %s sends at most %zu bytes; Ferry needs %d",
                          endpoint->provider, most_bytes, FERRY_OFI_MESSAGE_BYTES);
    const int status = ferry_ofi_register(endpoint, &office->contents, sizeof(office->contents),
                                          FI_SEND | FI_RECV, FERRY_NONE, &office->mr);
    if (status != FERRY_OK)
        return status;
    for (size_t i = 0; i < FERRY_OFI_TRAYS; i++) {
        office->trays[i] = (struct ferry_ofi_holder){.request.end = empty_tray, .office = office};
        put_back(&office->unposted_trays, &office->trays[i]);
    }
    for (size_t i = 0; i < FERRY_OFI_ENVELOPES; i++) {
        office->envelopes[i] = (struct ferry_ofi_holder){.request.end = reuse_envelope, .office = office};
        put_back(&office->unposted_envelopes, &office->envelopes[i]);
    }
    const long code = ferry_ofi_mail_repost(office);
    return code == 0 || code == -FI_EAGAIN
               ? FERRY_OK
               : ferry_ofi_fail(endpoint->provider, code, "fi_recv on %s", endpoint->nic);
}

int ferry_ofi_mailbox_open(struct ferry_ofi_post_office *office, struct ferry_ofi_mailbox *mailbox,
                           bool (*receive)(struct ferry_ofi_mailbox *, const struct ferry_ofi_message *,
                                           size_t))
{
    *mailbox = (struct ferry_ofi_mailbox){.addressee.kind = FERRY_OFI_MAILBOX, .receive = receive};
    const int status = ferry_token_random(&mailbox->addressee.key);
    if (status == FERRY_OK)
        ferry_directory_list(&office->directory, &mailbox->addressee);
    return status;
}

static long send_in_envelope(struct ferry_ofi_post_office *office, fi_addr_t to,
                             struct ferry_ofi_letter letter)
{
    struct ferry_ofi_holder *envelope = office->unposted_envelopes;
    if (!envelope)
        return -FI_EAGAIN;
    struct ferry_ofi_letter *kept = &office->contents.letters[envelope - office->envelopes];
    const struct fi_msg message = {.msg_iov = &(struct iovec){kept, sizeof(*kept)},
                                   .desc = &office->mr.descriptor,
                                   .iov_count = 1,
                                   .addr = to,
                                   .context = &envelope->request};
    *kept = letter;
    const long code = fi_sendmsg(office->endpoint->handle, &message, FI_COMPLETION | FI_INJECT_COMPLETE);
    if (code == 0)
        office->unposted_envelopes = envelope->next_unposted;
    return code;
}

/* With FI_HMEM, some providers inject nothing. */
bool ferry_ofi_mail_letter(struct ferry_ofi_post_office *office, fi_addr_t to, struct ferry_ofi_letter letter)
{
    struct ferry_ofi_endpoint *endpoint = office->endpoint;
    if (!endpoint->handle)
        return true;
    const long code = endpoint->info->tx_attr->inject_size >= sizeof(letter)
                          ? fi_inject(endpoint->handle, &letter, sizeof(letter), to)
                          : send_in_envelope(office, to, letter);
    if (code != 0 && code != -FI_EAGAIN)
        ferry_ofi_endpoint_warn(endpoint, code, "a message");
    return code != -FI_EAGAIN;
}
