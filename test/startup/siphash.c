/*
 * Checks the handshake's MAC against vectors_sip128 in vectors.h of the reference code,
 * github.com/veorq/SipHash.
 */
#include <stdio.h>
#include <string.h>

#include "base/secret.h"
#include "test/support/check.h"

TEST(the_mac_is_siphash_2_4_128)
{
    /* The key is the bytes 0 to 15 and the message counts from 0 too. The lengths lie around block ends. */
    static const struct {
        size_t length;
        const char *mac;
    } vectors[] = {
        {0, "a3817f04ba25a8e66df67214c7550293"},  {1, "da87c1d86b99af44347659119b22fc45"},
        {7, "a1f1ebbed8dbc153c0b84aa61ff08239"},  {8, "3b62a9ba6258f5610f83e264f31497b4"},
        {9, "264499060ad9baabc47f8b02bb6d71ed"},  {15, "5493e99933b0a8117e08ec0f97cfc3d9"},
        {16, "6ee2a4ca67b054bbfd3315bf85230577"}, {63, "5150d1772f50834a503e069a973fbd7c"},
    };
    unsigned char counting[64];
    struct ferry_token key;
    for (size_t i = 0; i < sizeof(counting); i++)
        counting[i] = (unsigned char)i;
    memcpy(&key, counting, sizeof(key));
    for (size_t i = 0; i < sizeof(vectors) / sizeof(vectors[0]); i++) {
        const struct ferry_token mac = ferry_token_mac(key, counting, vectors[i].length);
        char text[33];
        for (size_t at = 0; at < sizeof(mac); at++)
            snprintf(text + 2 * at, 3, "%02x", ((const unsigned char *)&mac)[at]);
        if (strcmp(text, vectors[i].mac) != 0)
            test_fail(__FILE__, __LINE__, "%zu bytes give %s, not %s", vectors[i].length, text,
                      vectors[i].mac);
    }
}
