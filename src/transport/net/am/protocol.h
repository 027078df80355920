/*
 * The active messages between the two ends of a link: the poster's txq and the target's passive endpoint.
 *
 * A txq sends its ops in numbered batches, of which FERRY_AM_WINDOW may be in flight. Small puts and adds
 * share one PACKED message. The rest go by RMA or, where there is none, as PUT and GET messages. The target
 * sends one ACK for a batch's PACKED and PUT messages, once it has applied them all. Nothing depends on the
 * order in which messages arrive. A change here needs a new FERRY_PROTOCOL_VERSION.
 */
#ifndef FERRY_TRANSPORT_NET_AM_PROTOCOL_H
#define FERRY_TRANSPORT_NET_AM_PROTOCOL_H

#include "base/secret.h"

enum { FERRY_AM_WINDOW = 8 };

enum ferry_am_kind {
    /* To a passive endpoint. */
    FERRY_AM_PACKED, /* has the items of packing.h, and asks for the word at `address` unless that is 0 */
    FERRY_AM_PUT,
    FERRY_AM_GET,
    FERRY_AM_FIN, /* the txq has nothing in flight, and will send nothing more */
    /* To a txq. */
    FERRY_AM_ACK,  /* has the word that PACKED asked for */
    FERRY_AM_NAK,  /* part of the batch was malformed or not allowed */
    FERRY_AM_DATA, /* answers a GET, with a payload or else with `value` */
    FERRY_AM_STOP, /* asks for a FIN */
};

struct ferry_am_header {
    struct ferry_token to;  /* the key of the txq or passive endpoint */
    struct ferry_token key; /* of the memory that `address` lies in */
    uint64_t serial;        /* of the batch, from 1 */
    union {
        uint64_t address; /* in the target's process */
        uint64_t value;   /* in a reply */
    };
    uint32_t bytes; /* that a GET asks for */
    uint16_t kind;
    uint8_t index; /* of a GET within its batch, which DATA repeats */
    uint8_t count; /* of the batch's PACKED and PUT messages */
};

#endif
