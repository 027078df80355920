/*
 * Injects faults into Ferry's set-up calls to UCX, and counts UCX objects. No fault is injected inside UCX.
 */
#include "test/faults/libraries.h"

#include <stddef.h>

#ifdef FERRY_HAS_UCX

#include <ucp/api/ucp.h>

#include "test/faults/injector.h"
#include "test/faults/resources.h"

#define FAULTY(symbol, objects, parameters, arguments)               \
    static __typeof__(symbol) *real_##symbol;                        \
    static ucs_status_t faulty_##symbol parameters                   \
    {                                                                \
        if (SHOULD_FAIL(#symbol, FAULT_OF_CALL, "Out of memory"))    \
            return UCS_ERR_NO_MEMORY;                                \
        const ucs_status_t status = real_##symbol arguments;         \
        resource_add(UCX_OBJECTS, status == UCS_OK ? (objects) : 0); \
        return status;                                               \
    }

#define COUNTED_DESTROY(symbol, parameters, arguments) \
    static __typeof__(symbol) *real_##symbol;          \
    static void faulty_##symbol parameters             \
    {                                                  \
        resource_add(UCX_OBJECTS, -1);                 \
        real_##symbol arguments;                       \
    }

/* clang-format off */
FAULTY(ucp_config_read, 1, (const char *prefix, const char *file, ucp_config_t **to), (prefix, file, to))
FAULTY(ucp_config_modify, 0, (ucp_config_t *config, const char *name, const char *value), (config, name, value))
FAULTY(ucp_init_version, 1,
       (unsigned major, unsigned minor, const ucp_params_t *wanted, const ucp_config_t *config, ucp_context_h *to),
       (major, minor, wanted, config, to))
FAULTY(ucp_context_query, 0, (ucp_context_h context, ucp_context_attr_t *to), (context, to))
FAULTY(ucp_worker_create, 1, (ucp_context_h context, const ucp_worker_params_t *wanted, ucp_worker_h *to),
       (context, wanted, to))
FAULTY(ucp_worker_query, (to->field_mask & UCP_WORKER_ATTR_FIELD_ADDRESS) != 0,
       (ucp_worker_h worker, ucp_worker_attr_t *to), (worker, to))
FAULTY(ucp_worker_get_efd, 0, (ucp_worker_h worker, int *fd), (worker, fd))
FAULTY(ucp_worker_set_am_recv_handler, 0, (ucp_worker_h worker, const ucp_am_handler_param_t *wanted),
       (worker, wanted))
FAULTY(ucp_mem_map, 1, (ucp_context_h context, const ucp_mem_map_params_t *wanted, ucp_mem_h *to),
       (context, wanted, to))
FAULTY(ucp_rkey_pack, 1, (ucp_context_h context, ucp_mem_h memory, void **to, size_t *bytes),
       (context, memory, to, bytes))
FAULTY(ucp_ep_rkey_unpack, 1, (ucp_ep_h endpoint, const void *packed, ucp_rkey_h *to), (endpoint, packed, to))
COUNTED_DESTROY(ucp_config_release, (ucp_config_t *config), (config))
COUNTED_DESTROY(ucp_cleanup, (ucp_context_h context), (context))
COUNTED_DESTROY(ucp_worker_destroy, (ucp_worker_h worker), (worker))
COUNTED_DESTROY(ucp_worker_release_address, (ucp_worker_h worker, ucp_address_t *address), (worker, address))
COUNTED_DESTROY(ucp_rkey_buffer_release, (void *packed), (packed))
COUNTED_DESTROY(ucp_rkey_destroy, (ucp_rkey_h key), (key))
/* clang-format on */

static __typeof__(ucp_ep_create) *real_ucp_ep_create;
static __typeof__(ucp_ep_close_nbx) *real_ucp_ep_close_nbx;
static __typeof__(ucp_request_free) *real_ucp_request_free;
static __typeof__(ucp_mem_unmap) *real_ucp_mem_unmap;

/*
 * UCX numbers an endpoint before it can fail to make it, and pairs those of two ranks by their numbers. If it
 * is a passive endpoint's, the poster's error can name only the device.
 */
static ucs_status_t faulty_ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t *wanted, ucp_ep_h *to)
{
    const ucp_request_param_t by_force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                          .flags = UCP_EP_CLOSE_FLAG_FORCE};
    const ucs_status_t status = real_ucp_ep_create(worker, wanted, to);
    if (status != UCS_OK || !SHOULD_FAIL("ucp_ep_create", FAULT_OF_CALL, " over lo "))
        return status;
    void *request = real_ucp_ep_close_nbx(*to, &by_force);
    if (UCS_PTR_IS_PTR(request))
        real_ucp_request_free(request);
    return UCS_ERR_NO_MEMORY;
}

static ucs_status_t faulty_ucp_mem_unmap(ucp_context_h context, ucp_mem_h memory)
{
    const ucs_status_t status = real_ucp_mem_unmap(context, memory);
    resource_add(UCX_OBJECTS, -1);
    return SHOULD_FAIL("ucp_mem_unmap", FAULT_OF_CALL, "Out of memory") ? UCS_ERR_NO_MEMORY : status;
}

/* clang-format off */
const struct substitute ucx_substitutes[] = {
    SUBSTITUTE(ucp_config_read), SUBSTITUTE(ucp_config_modify), SUBSTITUTE(ucp_init_version),
    SUBSTITUTE(ucp_context_query), SUBSTITUTE(ucp_worker_create), SUBSTITUTE(ucp_worker_query),
    SUBSTITUTE(ucp_worker_get_efd), SUBSTITUTE(ucp_worker_set_am_recv_handler), SUBSTITUTE(ucp_ep_create),
    SUBSTITUTE(ucp_mem_map), SUBSTITUTE(ucp_mem_unmap), SUBSTITUTE(ucp_rkey_pack), SUBSTITUTE(ucp_ep_rkey_unpack),
    SUBSTITUTE(ucp_config_release), SUBSTITUTE(ucp_cleanup), SUBSTITUTE(ucp_worker_destroy),
    SUBSTITUTE(ucp_worker_release_address), SUBSTITUTE(ucp_rkey_buffer_release), SUBSTITUTE(ucp_rkey_destroy),
    {"ucp_ep_close_nbx", NULL, &real_ucp_ep_close_nbx}, {"ucp_request_free", NULL, &real_ucp_request_free},
    {NULL, NULL, NULL},
};
/* clang-format on */

#else

const struct substitute ucx_substitutes[] = {{NULL, NULL, NULL}};

#endif
