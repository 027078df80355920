#include "transport/libfabric/mail.h"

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

static void put_back(struct ferry_ofi_tray *tray)
{
    tray->next_unposted = tray->office->unposted;
    tray->office->unposted = tray;
}

/* A message that has failed on its way is sent again, or its sender fails. */
static void empty_tray(struct ferry_ofi_request *request, size_t bytes, long code, const char *words)
{
    struct ferry_ofi_tray *tray = (struct ferry_ofi_tray *)request;
    (void)words;
    if (code == 0)
        deliver(tray->office, &tray->office->messages[tray - tray->office->trays], bytes);
    put_back(tray);
}

long ferry_ofi_mail_repost(struct ferry_ofi_post_office *office)
{
    for (struct ferry_ofi_tray *tray; (tray = office->unposted); office->unposted = tray->next_unposted) {
        const long code =
            fi_recv(office->endpoint->handle, &office->messages[tray - office->trays],
                    sizeof(office->messages[0]), office->region.descriptor, FI_ADDR_UNSPEC, &tray->request);
        if (code != 0)
            return code;
    }
    return 0;
}

int ferry_ofi_mail_expect(struct ferry_ofi_post_office *office, struct ferry_ofi_endpoint *endpoint)
{
    const struct fi_info *info = endpoint->info;
    office->endpoint = endpoint;
    office->unposted = NULL;
    if (info->ep_attr->max_msg_size < FERRY_OFI_MESSAGE_BYTES ||
        info->tx_attr->inject_size < sizeof(struct ferry_ofi_letter))
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "provider %s sends at most %zu bytes and injects %zu; Ferry needs %d and %zu",
                          endpoint->provider, info->ep_attr->max_msg_size, info->tx_attr->inject_size,
                          FERRY_OFI_MESSAGE_BYTES, sizeof(struct ferry_ofi_letter));
    const int status = ferry_ofi_register(endpoint, office->messages, sizeof(office->messages), FI_RECV,
                                          FERRY_NONE, &office->region);
    if (status != FERRY_OK)
        return status;
    for (struct ferry_ofi_tray *tray = office->trays; tray < office->trays + FERRY_OFI_TRAYS; tray++) {
        *tray = (struct ferry_ofi_tray){.request.end = empty_tray, .office = office};
        put_back(tray);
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

bool ferry_ofi_mail_letter(struct ferry_ofi_endpoint *endpoint, fi_addr_t to, struct ferry_ofi_letter letter)
{
    const long code = endpoint->handle ? fi_inject(endpoint->handle, &letter, sizeof(letter), to) : 0;
    if (code != 0 && code != -FI_EAGAIN)
        ferry_ofi_endpoint_complain(endpoint, code, "fi_inject");
    return code != -FI_EAGAIN;
}
