/*
 * A thread that notices the failed and overdue calls of a coll, or the failed calls of an ep. It never takes
 * the GIL, which a program may hold for ever in a CUDA call behind the stream that a failed call holds.
 */
#include "native.h"

#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <structmember.h>
#include <unistd.h>

#include <ferry/collective.h>
#include <ferry/ep.h>
#include <ferry/observe.h>

#define PERIOD 0.1 /* seconds, as are all times here */

/* STARTER is the communicator through which COMM is being made. */
enum role { STARTER, COMM, COLL, EP, ROLES };

struct watchdog {
    PyObject ob_base;
    int gpu; /* or -1 */
    double grace;
    _Atomic double timeout;
    atomic_bool is_ending;
    _Atomic(char *) failure; /* set only once */
    pthread_t thread;
    pid_t process; /* that has the thread, or 0 */

    pthread_mutex_t lock; /* of the rest, and held during a check */
    pthread_cond_t stopping;
    bool is_stopping;
    void *watched[ROLES];
    double asked_at, exit_at;
};

static _Atomic double abort_all_at = INFINITY;
static char unknown_reason[] = "a call has failed, and there is no memory to say why";

static double monotonic_time(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* Returns whether this is the first failure. */
__attribute__((format(printf, 2, 3))) static bool fail(struct watchdog *self, const char *format, ...)
{
    char *reason, *none = NULL;
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&reason, format, arguments) < 0)
        reason = unknown_reason;
    va_end(arguments);
    const bool is_first = atomic_compare_exchange_strong(&self->failure, &none, reason);
    if (!is_first && reason != unknown_reason)
        free(reason);
    return is_first;
}

/* The library sees the waits of graphs too, at no cost to the calls. */
static bool finds_failure(struct watchdog *self, double now)
{
    ferry_comm *const comm = self->watched[COMM];
    const double timeout = self->timeout;
    if (self->watched[COLL] && ferry_coll_status(self->watched[COLL]) != FERRY_OK)
        return fail(self, "%s", ferry_last_error());
    const int ep_status = self->watched[EP] ? ferry_ep_status(self->watched[EP]) : FERRY_OK;
    if (ep_status != FERRY_OK && ep_status != FERRY_ERR_ABORTED) /* which is the program's own doing */
        return fail(self, "%s", ferry_last_error());
    if (!comm || now < self->asked_at + timeout / 20)
        return false;
    self->asked_at = now;
    uint64_t waited_ms;
    if (ferry_longest_wait_query(comm, &waited_ms) != FERRY_OK || (double)waited_ms / 1000 < timeout)
        return false;
    char *report;
    const bool has_report = ferry_hang_report(comm, &report) == FERRY_OK;
    const bool is_first =
        fail(self, "a call has timed out after %g s%s%.*s", timeout, has_report ? ", says the " : "",
             has_report ? (int)strlen(report) - 1 : 0, has_report ? report : "");
    free(report);
    return is_first;
}

static void check(struct watchdog *self)
{
    const double now = monotonic_time();
    if (now > abort_all_at) {
        fail(self, "the process is exiting");
        self->is_ending = true;
    }
    if (!self->failure && finds_failure(self, now)) {
        if (self->gpu < 0) /* the thread that waits will raise */
            self->is_ending = true;
        /* An abort would let the stream go on with the call's output, so that is left to the program. */
        if (!self->is_ending)
            dprintf(2, "ferry[%d] error: a call on cuda:%d has failed, and %s: %s\n", getpid(), self->gpu,
                    self->watched[EP] ? "combines now give NaN" : "holds its stream until an abort",
                    self->failure);
        self->exit_at = monotonic_time() + self->grace;
    }
    if (self->is_ending) {
        ferry_comm *const comm = self->watched[self->watched[COMM] ? COMM : STARTER];
        if (self->failure && comm && ferry_comm_status(comm) != FERRY_ERR_ABORTED)
            ferry_comm_abort(comm);
    } else if (now > self->exit_at) {
        dprintf(2, "ferry[%d] error: the process ends, since %s\n", getpid(),
                self->watched[EP] ? "no call of the failed ferry.ep.Buffer has raised that"
                                  : "the failed group has not been aborted");
        _exit(1);
    }
}

static void *run(void *context)
{
    struct watchdog *self = context;
    pthread_setname_np(pthread_self(), "ferry-watchdog");
    pthread_mutex_lock(&self->lock);
    while (!self->is_stopping) {
        check(self);
        const double due = monotonic_time() + PERIOD;
        const struct timespec until = {(time_t)due, (long)((due - (double)(time_t)due) * 1e9)};
        pthread_cond_timedwait(&self->stopping, &self->lock, &until);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    int gpu;
    double timeout, grace;
    if (!PyArg_ParseTuple(arguments, "idd", &gpu, &timeout, &grace))
        return NULL;
    struct watchdog *self = (struct watchdog *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->gpu = gpu;
    self->timeout = timeout;
    self->grace = grace;
    self->exit_at = INFINITY;
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&self->stopping, &attributes);
    pthread_mutex_init(&self->lock, NULL);

    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int error = pthread_create(&self->thread, NULL, run, self);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) {
        Py_DecRef(&self->ob_base);
        return PyErr_Format(PyExc_RuntimeError, "cannot start the watchdog's thread: %s", strerror(error));
    }
    self->process = getpid();
    return &self->ob_base;
}

static PyObject *call_stop(PyObject *object, PyObject *Py_UNUSED(nothing))
{
    struct watchdog *self = (struct watchdog *)object;
    if (self->process == getpid()) {
        self->process = 0;
        PyThreadState *const thread = PyEval_SaveThread();
        pthread_mutex_lock(&self->lock);
        self->is_stopping = true;
        pthread_cond_signal(&self->stopping);
        pthread_mutex_unlock(&self->lock);
        pthread_join(self->thread, NULL);
        PyEval_RestoreThread(thread);
    }
    return Py_NewRef(Py_None);
}

static void destroy(PyObject *object)
{
    PyObject *const type = (PyObject *)Py_TYPE(object);
    char *const failure = ((struct watchdog *)object)->failure;
    Py_DecRef(call_stop(object, NULL));
    if (failure != unknown_reason)
        free(failure);
    PyObject_Free(object);
    Py_DecRef(type);
}

static PyObject *call_watch(PyObject *object, PyObject *arguments)
{
    struct watchdog *self = (struct watchdog *)object;
    unsigned role;
    unsigned long long pointer;
    if (!PyArg_ParseTuple(arguments, "IK", &role, &pointer))
        return NULL;
    PyThreadState *const thread = PyEval_SaveThread();
    pthread_mutex_lock(&self->lock);
    self->watched[role] = (void *)pointer;
    pthread_mutex_unlock(&self->lock);
    PyEval_RestoreThread(thread);
    return Py_NewRef(Py_None);
}

static PyObject *call_fail(PyObject *object, PyObject *reason)
{
    PyObject *const bytes = PyUnicode_AsEncodedString(reason, "utf-8", "replace");
    if (!bytes)
        return NULL;
    fail((struct watchdog *)object, "%s", PyBytes_AsString(bytes));
    Py_DecRef(bytes);
    return Py_NewRef(Py_None);
}

static PyObject *get_failure(PyObject *object, void *Py_UNUSED(context))
{
    const char *const failure = ((struct watchdog *)object)->failure;
    return failure ? PyUnicode_DecodeUTF8(failure, (Py_ssize_t)strlen(failure), "replace")
                   : Py_NewRef(Py_None);
}

static PyObject *abort_watched_in(PyObject *Py_UNUSED(module), PyObject *seconds)
{
    abort_all_at = monotonic_time() + PyFloat_AsDouble(seconds);
    return Py_NewRef(Py_None);
}

int ferry_native_add_watchdog(PyObject *module)
{
    static PyMethodDef functions[] = {{"abort_watched_in", abort_watched_in, METH_O, NULL}, {0}};
    static PyMethodDef methods[] = {{"watch", call_watch, METH_VARARGS, NULL},
                                    {"fail", call_fail, METH_O, NULL},
                                    {"stop", call_stop, METH_NOARGS, NULL},
                                    {0}};
    static PyMemberDef members[] = {{"timeout", T_DOUBLE, offsetof(struct watchdog, timeout), 0, NULL},
                                    {"is_ending", T_BOOL, offsetof(struct watchdog, is_ending), 0, NULL},
                                    {0}};
    static PyGetSetDef properties[] = {{"failure", get_failure, NULL, NULL, NULL}, {0}};
    static PyType_Slot slots[] = {{Py_tp_new, create},        {Py_tp_dealloc, destroy},
                                  {Py_tp_methods, methods},   {Py_tp_members, members},
                                  {Py_tp_getset, properties}, {0}};
    static PyType_Spec spec = {"ferry._native.Watchdog", sizeof(struct watchdog), 0, Py_TPFLAGS_DEFAULT,
                               slots};
    if (ferry_native_add_type(module, &spec) < 0 || PyModule_AddIntMacro(module, STARTER) < 0 ||
        PyModule_AddIntMacro(module, COMM) < 0 || PyModule_AddIntMacro(module, COLL) < 0 ||
        PyModule_AddIntMacro(module, EP) < 0)
        return -1;
    return PyModule_AddFunctions(module, functions);
}
