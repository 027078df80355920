/* Checks the multimap, which holds unread messages and half-open channels, against a plain array. */
#include <stdlib.h>

#include "base/multimap.h"
#include "test/support/check.h"

enum { NODES = 600, TAGS = 100, STEPS = 20000 };

static struct ferry_multimap_node nodes[NODES];
static int places[NODES]; /* in the order of its key's queue; 0 while it is in none */

static const struct ferry_multimap_node *first_by_search(struct ferry_multimap_key key)
{
    int first = -1;
    for (int i = 0; i < NODES; i++)
        if (places[i] != 0 && nodes[i].key.kind == key.kind && nodes[i].key.tag == key.tag &&
            (first < 0 || places[i] < places[first]))
            first = i;
    return first < 0 ? NULL : &nodes[first];
}

static void release(struct ferry_multimap_node *node)
{
    CHECK(places[node - nodes] != 0);
    places[node - nodes] = 0;
}

TEST(each_key_keeps_its_order_through_any_adding_and_removing)
{
    struct ferry_multimap map = {.buckets = NULL};
    unsigned seed = 1;
    for (int step = 1; step <= STEPS; step++) {
        const int i = rand_r(&seed) % NODES;
        const struct ferry_multimap_key key =
            places[i] != 0 ? nodes[i].key
                           : (struct ferry_multimap_key){(uint32_t)rand_r(&seed) % 2,
                                                         (uint64_t)(rand_r(&seed) % TAGS) << 32};
        if (places[i] != 0) {
            ferry_multimap_remove(&map, &nodes[i]);
            places[i] = 0;
        } else if (rand_r(&seed) % 4 == 0) {
            ferry_multimap_prepend(&map, key, &nodes[i]);
            places[i] = -step;
        } else {
            ferry_multimap_append(&map, key, &nodes[i]);
            places[i] = step;
        }
        CHECK(ferry_multimap_first(&map, key) == first_by_search(key));
        if (step % 5000 == 0) {
            ferry_multimap_drain(&map, release);
            CHECK(map.keys == 0 && !map.buckets);
            for (int node = 0; node < NODES; node++)
                CHECK_EQUAL(places[node], 0);
        }
    }
}
