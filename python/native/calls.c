/* The calls that move data. They run without the GIL, and let Python handle signals while they wait. */
#include "native.h"

#include <setjmp.h>
#include <unistd.h>

#include <ferry/collective.h>
#include <ferry/device.h>
#include <ferry/interrupt.h>

#define COUNT(array) ((Py_ssize_t)(sizeof(array) / sizeof((array)[0])))

/* Only this thread runs signal handlers. */
static unsigned long main_thread;

/* The communicator of the call in which that thread is running a handler, or NULL. */
static ferry_comm *interrupted;

/* In place of a status: a handler has forked, and this is the child. */
enum { FORKED = 1 };

/* The arguments that all calls begin with. OBJECT is a coll or a channel. */
enum { COMM, OBJECT, STREAM, REST, MOST_WORDS = REST + 9 };

struct call {
    uint64_t word[MOST_WORDS];
    PyThreadState *thread;
    jmp_buf in_child;
};

/* A handler's exception stays with the thread until the call, which the abort ends, has returned. */
static void handle_signals(void *context)
{
    struct call *call = context;
    ferry_comm *const comm = (ferry_comm *)call->word[COMM];
    const pid_t process = getpid();
    ferry_interrupt_set_callback(NULL, NULL);
    PyEval_RestoreThread(call->thread);
    ferry_comm *const outer = interrupted;
    interrupted = comm;
    const bool has_raised = PyErr_CheckSignals() < 0;
    interrupted = outer;
    if (getpid() != process) /* a child that went on would take its parent's signals and data */
        longjmp(call->in_child, 1);
    call->thread = PyEval_SaveThread();
    if (has_raised)
        ferry_comm_abort(comm);
    else
        ferry_interrupt_set_callback(handle_signals, call);
}

static PyObject *call_with_words(int (*function)(const uint64_t *word), struct call *call)
{
    if (setjmp(call->in_child))
        return PyErr_Occurred() ? NULL : PyLong_FromLong(FORKED);
    if (PyThread_get_thread_ident() == main_thread)
        ferry_interrupt_set_callback(handle_signals, call);
    call->thread = PyEval_SaveThread();
    const int status = function(call->word);
    ferry_interrupt_set_callback(NULL, NULL);
    PyEval_RestoreThread(call->thread);
    return PyErr_Occurred() ? NULL : PyLong_FromLong(status);
}

/* The words beyond the arguments are 0. */
static PyObject *call_with(int (*function)(const uint64_t *word), PyObject *const *arguments,
                           Py_ssize_t count)
{
    struct call call;
    if (count <= REST || count > MOST_WORDS)
        return PyErr_Format(PyExc_TypeError, "wrong number of arguments");
    memset(call.word, 0, sizeof(call.word));
    for (Py_ssize_t i = 0; i < count; i++)
        if ((call.word[i] = PyLong_AsUnsignedLongLong(arguments[i])) == UINT64_MAX && PyErr_Occurred())
            return NULL;
    return call_with_words(function, &call);
}

static int run(const uint64_t *word)
{
    enum { KIND = REST, INPUT, OUTPUT, ELEMENTS, TYPE, REDUCTION, ROOT, FACTOR };
    const ferry_collective collective = {.kind = (enum ferry_collective_kind)word[KIND],
                                         .type = (enum ferry_datatype)word[TYPE],
                                         .reduction = (enum ferry_reduction)word[REDUCTION],
                                         .root = (int)word[ROOT],
                                         .input = (const void *)word[INPUT],
                                         .output = (void *)word[OUTPUT],
                                         .count = word[ELEMENTS],
                                         .factor = (const void *)word[FACTOR]};
    return ferry_coll_run((ferry_coll *)word[OBJECT], &collective, (ferry_cuda_stream)word[STREAM]);
}

static int exchange(const uint64_t *word)
{
    return ferry_coll_exchange((ferry_coll *)word[OBJECT], (const ferry_transfer *)word[REST], word[REST + 1],
                               (ferry_cuda_stream)word[STREAM]);
}

static int run_group(const uint64_t *word)
{
    return ferry_coll_run_group((ferry_coll *)word[OBJECT], (const ferry_collective *)word[REST],
                                word[REST + 1], (ferry_cuda_stream)word[STREAM]);
}

#define EACH_OPERATION(X) \
    X(PUT)                \
    X(PUT_SIGNAL)         \
    X(GET)                \
    X(PUT_STRIDED)        \
    X(GET_STRIDED)        \
    X(PUT_INLINE)         \
    X(PUT_INLINE_SIGNAL)  \
    X(ADD) X(SIGNAL_WORD) X(SIGNAL_SET) X(SIGNAL) X(FLUSH) X(WAIT) X(WAIT_UNTIL) X(WORD_WAIT) X(POLL) X(READ)
#define ENUMERATOR(name) name,
#define NAME(name) #name,

enum operation { EACH_OPERATION(ENUMERATOR) };

/* In place of a stream: the calling thread makes the call itself. */
#define ON_HOST UINT64_MAX

/* `word` has the C call's arguments in order. A wait's timeout follows them, and 0 is the deadline. */
static int operate(ferry_channel *channel, uint64_t where, enum operation operation, const uint64_t *word)
{
    const ferry_port port = ferry_channel_port(channel);
    const ferry_ref to = {(uint32_t)word[0]}, from = {(uint32_t)word[2]};
    const ferry_strides strides = {word[5], word[6], word[7]};
    const uint64_t timeout_ns = word[2] ? word[2] : port.fifo.timeout_ns;
    ferry_cuda_stream stream = (ferry_cuda_stream)where;
    const bool on_host = where == ON_HOST;
    uint64_t seen;

#define POST(name, ...) (on_host ? name(&port, __VA_ARGS__) : name##_on_stream(channel, __VA_ARGS__, stream))
    switch (operation) {
    case PUT:
        return POST(ferry_put, to, word[1], from, word[3], word[4]);
    case PUT_SIGNAL:
        return POST(ferry_put_signal, to, word[1], from, word[3], word[4]);
    case GET:
        return POST(ferry_get, to, word[1], from, word[3], word[4]);
    case PUT_STRIDED:
        return POST(ferry_put_strided, to, word[1], from, word[3], word[4], strides);
    case GET_STRIDED:
        return POST(ferry_get_strided, to, word[1], from, word[3], word[4], strides);
    case PUT_INLINE:
        return POST(ferry_put_inline, to, word[1], word[2], word[3]);
    case PUT_INLINE_SIGNAL:
        return POST(ferry_put_inline_signal, to, word[1], word[2], word[3]);
    case ADD:
        return POST(ferry_add, to, word[1], word[2]);
    case SIGNAL_WORD:
        return POST(ferry_signal_word, to, word[1], word[2]);
    case SIGNAL_SET:
        return POST(ferry_signal_set, to, word[1], word[2]);
    case SIGNAL:
        return on_host ? ferry_signal(&port) : ferry_signal_on_stream(channel, stream);
    case FLUSH:
        return on_host ? ferry_flush(&port) : ferry_flush_on_stream(channel, stream);
    case WAIT:
        return on_host ? ferry_wait_within(&port, word[1], timeout_ns)
                       : ferry_wait_on_stream(channel, word[1], stream);
    case WAIT_UNTIL:
        return on_host ? ferry_wait_until_within(&port, word[1], timeout_ns)
                       : ferry_wait_until_on_stream(channel, word[1], stream);
    case WORD_WAIT:
        return on_host ? ferry_word_wait_within(&port, (const uint64_t *)word[0], word[1], &seen, timeout_ns)
                       : ferry_word_wait_on_stream(channel, (const uint64_t *)word[0], word[1], stream);
    case POLL:
        return ferry_poll(&port, word[0]);
    case READ:
        return ferry_read(&port, (uint64_t *)word[0]);
    }
    return FERRY_ERR_ARGUMENT;
}

static int post(const uint64_t *word)
{
    return operate((ferry_channel *)word[OBJECT], word[STREAM], (enum operation)word[REST], &word[REST + 1]);
}

#define WRAP(function)                                                                        \
    static PyObject *call_##function(PyObject *Py_UNUSED(module), PyObject *const *arguments, \
                                     Py_ssize_t count)                                        \
    {                                                                                         \
        return call_with(function, arguments, count);                                         \
    }

WRAP(run)
WRAP(run_group)
WRAP(exchange)
WRAP(post)

static PyObject *interrupted_comm(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))
{
    return PyLong_FromVoidPtr(PyThread_get_thread_ident() == main_thread ? interrupted : NULL);
}

static PyObject *set_main_thread(PyObject *Py_UNUSED(module), PyObject *ident)
{
    main_thread = PyLong_AsUnsignedLong(ident);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

#define FAST(function)                                                                 \
    {                                                                                  \
#function, (PyCFunction)(void (*)(void))(call_##function), METH_FASTCALL, NULL \
    }

int ferry_native_add_calls(PyObject *module)
{
    static PyMethodDef functions[] = {FAST(run),
                                      FAST(run_group),
                                      FAST(exchange),
                                      FAST(post),
                                      {"interrupted_comm", interrupted_comm, METH_NOARGS, NULL},
                                      {"set_main_thread", set_main_thread, METH_O, NULL},
                                      {0}};
    static const char *const names[] = {EACH_OPERATION(NAME)};
    for (Py_ssize_t i = 0; i < COUNT(names); i++)
        if (PyModule_AddIntConstant(module, names[i], i) < 0)
            return -1;
    return PyModule_AddFunctions(module, functions);
}
