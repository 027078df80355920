/*
 * The functions that ferry.triton links into a kernel. Each argument is a 64-bit integer, and ports, tables
 * and teams come by address.
 */
#include "program.h"

/* In place of a timeout. */
#define DEADLINE (FERRY_FOREVER - 1)

/* Keeps a number that is out of range so. */
FERRY_FN ferry_u32 narrowed(ferry_u64 number)
{
    return number >> 32 ? ~0U : (ferry_u32)number;
}

FERRY_FN ferry_ref ref_of(ferry_u64 id)
{
    return {(ferry_u32)id};
}

/* ---- Ports ---- */

/*
 * A wait empties the L1 cache, so a read of the port would cost the next post a trip to L2. What the direct
 * path needs therefore comes from these calls, which Triton knows to be pure and moves out of loops.
 */

EXPORTED ferry_u64 ferry_triton_gate(ferry_u64 port)
{
    return (ferry_u64)value_at<ferry_port>(port).gate;
}

EXPORTED ferry_u64 ferry_triton_posters(ferry_u64 port)
{
    return (ferry_u64)value_at<ferry_port>(port).posters;
}

EXPORTED ferry_u64 ferry_triton_ids(ferry_u64 port)
{
    const ferry_port whole = value_at<ferry_port>(port);
    return (ferry_u64)whole.channel << 32 | whole.fifo.key;
}

FERRY_FN ferry_port port_of(ferry_u64 address, ferry_u64 gate, ferry_u64 posters, ferry_u64 ids)
{
    ferry_port port = value_at<ferry_port>(address);
    port.gate = (struct ferry_gate *)gate;
    port.posters = (struct ferry_posters *)posters;
    port.channel = (ferry_u32)(ids >> 32);
    port.fifo.key = (ferry_u32)ids;
    return port;
}

#define PORT_PARAMETERS ferry_u64 address, ferry_u64 gate, ferry_u64 posters, ferry_u64 ids
#define PORT port_of(address, gate, posters, ids)

/* Every call on it returns FERRY_ERR_PORT. */
IN_GLOBAL_MEMORY ferry_port no_port;

EXPORTED ferry_u64 ferry_triton_port_find(ferry_u64 address, ferry_u64 peer, ferry_u64 index)
{
    const ferry_port_table table = value_at<ferry_port_table>(address);
    const ferry_port *port = ferry_port_find(&table, (int)narrowed(peer), narrowed(index));
    return (ferry_u64)(port ? port : &no_port);
}

/* ---- Posts ---- */

/* The header's calls for a block have their own barriers, and give all threads one status. */
#define COPY(name)                                                                                       \
    EXPORTED int ferry_triton_##name(PORT_PARAMETERS, ferry_u64 to, ferry_u64 to_offset, ferry_u64 from, \
                                     ferry_u64 from_offset, ferry_u64 bytes)                             \
    {                                                                                                    \
        program_finish_stores();                                                                         \
        const ferry_port port = PORT;                                                                    \
        return ferry_##name##_block(&port, ref_of(to), to_offset, ref_of(from), from_offset, bytes);     \
    }

COPY(put)
COPY(put_signal)
COPY(get)

/* Returns the status of `call`, which the first thread makes on `port`. */
#define ON_PORT(call)                      \
    return by_first_thread([=]() INLINED { \
        const ferry_port port = PORT;      \
        return call;                       \
    })

#define STRIDED(name)                                                                                    \
    EXPORTED int ferry_triton_##name(PORT_PARAMETERS, ferry_u64 to, ferry_u64 to_offset, ferry_u64 from, \
                                     ferry_u64 from_offset, ferry_u64 bytes, ferry_u64 blocks,           \
                                     ferry_u64 to_stride, ferry_u64 from_stride)                         \
    {                                                                                                    \
        ON_PORT(ferry_##name(&port, ref_of(to), to_offset, ref_of(from), from_offset, bytes,             \
                             {blocks, to_stride, from_stride}));                                         \
    }

STRIDED(put_strided)
STRIDED(get_strided)

#define WORD(name)                                                                                        \
    EXPORTED int ferry_triton_##name(PORT_PARAMETERS, ferry_u64 to, ferry_u64 to_offset, ferry_u64 value) \
    {                                                                                                     \
        ON_PORT(ferry_##name(&port, ref_of(to), to_offset, value));                                       \
    }

WORD(add)
WORD(signal_word)
WORD(signal_set)

EXPORTED int ferry_triton_put_inline(PORT_PARAMETERS, ferry_u64 to, ferry_u64 to_offset, ferry_u64 value,
                                     ferry_u64 bytes)
{
    ON_PORT(ferry_put_inline(&port, ref_of(to), to_offset, value, bytes));
}

EXPORTED int ferry_triton_signal(PORT_PARAMETERS)
{
    ON_PORT(ferry_signal(&port));
}

/* ---- Flushes and waits ---- */

#define WITHIN(deadline_ns) (timeout_ns == DEADLINE ? (deadline_ns) : timeout_ns)

EXPORTED int ferry_triton_flush(PORT_PARAMETERS)
{
    ON_PORT(ferry_flush(&port));
}

EXPORTED int ferry_triton_poll(PORT_PARAMETERS, ferry_u64 count)
{
    ON_PORT(ferry_poll(&port, count));
}

EXPORTED int ferry_triton_wait(PORT_PARAMETERS, ferry_u64 count, ferry_u64 timeout_ns)
{
    ON_PORT(ferry_wait_within(&port, count, WITHIN(port.fifo.timeout_ns)));
}

EXPORTED int ferry_triton_wait_until(PORT_PARAMETERS, ferry_u64 total, ferry_u64 timeout_ns)
{
    ON_PORT(ferry_wait_until_within(&port, total, WITHIN(port.fifo.timeout_ns)));
}

FERRY_FN int word_wait(const ferry_port *port, ferry_u64 word, ferry_u64 goal, ferry_u64 timeout_ns)
{
    ferry_u64 seen;
    return ferry_word_wait_within(port, (const ferry_u64 *)word, goal, &seen, WITHIN(port->fifo.timeout_ns));
}

EXPORTED int ferry_triton_word_wait(PORT_PARAMETERS, ferry_u64 word, ferry_u64 goal, ferry_u64 timeout_ns)
{
    ON_PORT(word_wait(&port, word, goal, timeout_ns));
}

/* ---- Teams ---- */

/* Shares out the vectors of a range, and of as many bytes at `own`. A range that is refused moves nothing. */
template <typename Step>
FERRY_FN int on_vectors(ferry_u64 address, ferry_u64 offset, ferry_u64 own, ferry_u64 bytes, Step step)
{
    return by_program([=]() INLINED {
        const ferry_team_port team = value_at<ferry_team_port>(address);
        const ferry_crew crew = ferry_block();
        const ferry_u64 size = sizeof(ferry_vector);
        const bool fits = offset <= team.bytes && bytes <= team.bytes - offset && (own | bytes) % size == 0;
        int status = team.key != FERRY_PORT_KEY(FERRY_THIS_SIDE) ? FERRY_ERR_PORT
                     : fits                                      ? FERRY_OK
                                                                 : FERRY_ERR_ARGUMENT;
        FERRY_NO_UNROLL
        for (ferry_u64 at = crew.member * size; at < bytes && status == FERRY_OK; at += crew.size * size)
            status = step(&team, offset + at, (ferry_vector *)ferry_global(own + at));
        return status;
    });
}

EXPORTED int ferry_triton_team_load_reduce(ferry_u64 address, ferry_u64 to, ferry_u64 offset, ferry_u64 bytes,
                                           ferry_u64 type, ferry_u64 reduction)
{
    return on_vectors(address, offset, to, bytes,
                      [=](const ferry_team_port *team, ferry_u64 at, ferry_vector *own) INLINED {
                          return ferry_team_load_reduce(team, at, (ferry_datatype)type,
                                                        (ferry_reduction)reduction, own);
                      });
}

EXPORTED int ferry_triton_team_store(ferry_u64 address, ferry_u64 offset, ferry_u64 from, ferry_u64 bytes)
{
    return on_vectors(address, offset, from, bytes,
                      [](const ferry_team_port *team, ferry_u64 at, const ferry_vector *own)
                          INLINED { return ferry_team_store(team, at, *own); });
}

EXPORTED int ferry_triton_team_reduce(ferry_u64 address, ferry_u64 offset, ferry_u64 from, ferry_u64 bytes,
                                      ferry_u64 type, ferry_u64 reduction)
{
    return on_vectors(address, offset, from, bytes,
                      [=](const ferry_team_port *team, ferry_u64 at, const ferry_vector *own) INLINED {
                          return ferry_team_reduce(team, at, (ferry_datatype)type, (ferry_reduction)reduction,
                                                   *own);
                      });
}

EXPORTED int ferry_triton_team_barrier(ferry_u64 address, ferry_u64 barrier, ferry_u64 timeout_ns)
{
    return by_program([=]() INLINED {
        const ferry_team_port team = value_at<ferry_team_port>(address);
        return ferry_team_barrier_within(&team, ferry_block(), narrowed(barrier), WITHIN(team.timeout_ns));
    });
}
