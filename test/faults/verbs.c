/* Injects faults into set-up calls to the mock libibverbs. VERBS_FAIL_POSTS covers posting. */
#include "test/faults/libraries.h"

#include <stddef.h>

#ifdef TEST_HAS_VERBS_MOCK

#include <errno.h>

#include "test/faults/injector.h"
#include "test/verbs/mock/mock.h"

#define CAUSE "Cannot allocate memory"

#define FAULTY(type, symbol, failure, parameters, arguments) \
    static __typeof__(symbol) *real_##symbol;                \
    static type faulty_##symbol parameters                   \
    {                                                        \
        if (!SHOULD_FAIL(#symbol, FAULT_OF_CALL, CAUSE))     \
            return real_##symbol arguments;                  \
        errno = ENOMEM;                                      \
        return failure;                                      \
    }

/* It fails only after it has destroyed the object, or the leak would be the NIC's. */
#define FAULTY_DESTROY(symbol, type)                                         \
    static __typeof__(symbol) *real_##symbol;                                \
    static int faulty_##symbol(struct type *object)                          \
    {                                                                        \
        const int result = real_##symbol(object);                            \
        return SHOULD_FAIL(#symbol, FAULT_OF_CALL, CAUSE) ? ENOMEM : result; \
    }

/* clang-format off */
FAULTY(struct ibv_device **, ibv_get_device_list, NULL, (int *count), (count))
FAULTY(struct ibv_context *, ibv_open_device, NULL, (struct ibv_device *device), (device))
FAULTY(int, ibv_query_device, ENOMEM, (struct ibv_context *nic, struct ibv_device_attr *to), (nic, to))
FAULTY(int, ibv_query_port, ENOMEM, (struct ibv_context *nic, uint8_t port, struct _compat_ibv_port_attr *to),
       (nic, port, to))
FAULTY(int, _ibv_query_gid_ex, ENOMEM,
       (struct ibv_context *nic, uint32_t port, uint32_t index, struct ibv_gid_entry *to, uint32_t flags, size_t size),
       (nic, port, index, to, flags, size))
FAULTY(int, ibv_query_pkey, -1, (struct ibv_context *nic, uint8_t port, int index, __be16 *to), (nic, port, index, to))
FAULTY(struct ibv_pd *, ibv_alloc_pd, NULL, (struct ibv_context *nic), (nic))
FAULTY(struct ibv_mr *, ibv_reg_mr, NULL, (struct ibv_pd *domain, void *base, size_t bytes, int access),
       (domain, base, bytes, access))
FAULTY(struct ibv_mr *, ibv_reg_dmabuf_mr, NULL,
       (struct ibv_pd *domain, uint64_t offset, size_t bytes, uint64_t address, int fd, int access),
       (domain, offset, bytes, address, fd, access))
FAULTY(struct ibv_cq *, ibv_create_cq, NULL,
       (struct ibv_context *nic, int size, void *context, struct ibv_comp_channel *channel, int vector),
       (nic, size, context, channel, vector))
FAULTY(struct ibv_qp *, ibv_create_qp, NULL, (struct ibv_pd *domain, struct ibv_qp_init_attr *shape), (domain, shape))
FAULTY(int, ibv_modify_qp, ENOMEM, (struct ibv_qp *pair, struct ibv_qp_attr *wanted, int mask), (pair, wanted, mask))
FAULTY(int, ibv_fork_init, ENOMEM, (void), ())
FAULTY_DESTROY(ibv_close_device, ibv_context)
FAULTY_DESTROY(ibv_dealloc_pd, ibv_pd)
FAULTY_DESTROY(ibv_dereg_mr, ibv_mr)
FAULTY_DESTROY(ibv_destroy_cq, ibv_cq)
FAULTY_DESTROY(ibv_destroy_qp, ibv_qp)

const struct substitute verbs_substitutes[] = {
    SUBSTITUTE(ibv_get_device_list), SUBSTITUTE(ibv_open_device), SUBSTITUTE(ibv_query_device),
    SUBSTITUTE(ibv_query_port), SUBSTITUTE(_ibv_query_gid_ex), SUBSTITUTE(ibv_query_pkey),
    SUBSTITUTE(ibv_alloc_pd), SUBSTITUTE(ibv_reg_mr), SUBSTITUTE(ibv_reg_dmabuf_mr), SUBSTITUTE(ibv_create_cq),
    SUBSTITUTE(ibv_create_qp), SUBSTITUTE(ibv_modify_qp), SUBSTITUTE(ibv_fork_init), SUBSTITUTE(ibv_close_device),
    SUBSTITUTE(ibv_dealloc_pd), SUBSTITUTE(ibv_dereg_mr), SUBSTITUTE(ibv_destroy_cq), SUBSTITUTE(ibv_destroy_qp),
    {NULL, NULL, NULL},
};
/* clang-format on */

long verbs_objects(void)
{
    return (long)verbs_mock_counts().objects;
}

#else

const struct substitute verbs_substitutes[] = {{NULL, NULL, NULL}};

long verbs_objects(void)
{
    return 0;
}

#endif
