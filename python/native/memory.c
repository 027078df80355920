/* Memory in and out, by DLPack and by the buffer protocol. */
#include "native.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

/* ---- DLPack 1.1 ---- */

struct dl_tensor {
    void *data;
    int32_t device_type, device_id;
    int32_t ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
};

struct dl_managed {
    struct dl_tensor tensor;
    void *context;
    void (*deleter)(struct dl_managed *self);
};

struct dl_versioned {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct dl_versioned *self);
    uint64_t flags;
    struct dl_tensor tensor;
};

enum { DL_READ_ONLY = 1, DL_IS_COPY = 2 };

static const char legacy_name[] = "dltensor", versioned_name[] = "dltensor_versioned";

static PyObject *tuple_of(const int64_t *numbers, int32_t count)
{
    PyObject *tuple = numbers || count == 0 ? PyTuple_New(count) : Py_NewRef(Py_None);
    for (int32_t i = 0; tuple && numbers && i < count; i++) {
        PyObject *number = PyLong_FromLongLong(numbers[i]);
        if (!number || PyTuple_SetItem(tuple, i, number) < 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

/* The capsule is not consumed, so it keeps the memory for as long as the caller keeps it. */
static PyObject *read_dlpack(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    const struct dl_versioned *versioned =
        PyCapsule_IsValid(capsule, versioned_name) ? PyCapsule_GetPointer(capsule, versioned_name) : NULL;
    if (versioned ? versioned->major != 1 : !PyCapsule_IsValid(capsule, legacy_name))
        return PyErr_Format(PyExc_BufferError, "__dlpack__ gave no unused capsule of DLPack 0 or 1");
    const struct dl_tensor *tensor =
        versioned ? &versioned->tensor : PyCapsule_GetPointer(capsule, legacy_name);
    return Py_BuildValue("K(ii)(iii)NNN", (unsigned long long)tensor->data + tensor->byte_offset,
                         tensor->device_type, tensor->device_id, tensor->code, tensor->bits, tensor->lanes,
                         tuple_of(tensor->shape, tensor->ndim), tuple_of(tensor->strides, tensor->ndim),
                         PyBool_FromLong(!versioned || !(versioned->flags & (DL_READ_ONLY | DL_IS_COPY))));
}

struct exported {
    struct dl_managed legacy;
    struct dl_versioned versioned;
    PyObject *owner;
    int64_t extents[]; /* the shape, and then the strides */
};

/* Any thread may do this, even after the interpreter has ended. The memory then stays. */
static void release(struct exported *exported)
{
    if (Py_IsInitialized()) {
        const PyGILState_STATE state = PyGILState_Ensure();
        Py_DecRef(exported->owner);
        PyGILState_Release(state);
    }
    free(exported);
}

static void delete_legacy(struct dl_managed *self)
{
    release(self->context);
}

static void delete_versioned(struct dl_versioned *self)
{
    release(self->context);
}

/* A consumer renames the capsule, and then calls the deleter itself. */
static void destroy_capsule(PyObject *capsule)
{
    if (PyCapsule_IsValid(capsule, legacy_name))
        delete_legacy(PyCapsule_GetPointer(capsule, legacy_name));
    else if (PyCapsule_IsValid(capsule, versioned_name))
        delete_versioned(PyCapsule_GetPointer(capsule, versioned_name));
}

static PyObject *make_dlpack(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *owner, *shape;
    unsigned long long address;
    int is_versioned;
    struct dl_tensor tensor = {.lanes = 1};
    if (!PyArg_ParseTuple(arguments, "OK(ii)(bb)O!p", &owner, &address, &tensor.device_type,
                          &tensor.device_id, &tensor.code, &tensor.bits, &PyTuple_Type, &shape,
                          &is_versioned))
        return NULL;
    tensor.data = (void *)address;
    tensor.ndim = (int32_t)PyTuple_Size(shape);
    struct exported *exported = malloc(sizeof(*exported) + 2 * (size_t)tensor.ndim * sizeof(int64_t));
    if (!exported)
        return PyErr_NoMemory();
    tensor.shape = exported->extents;
    tensor.strides = exported->extents + tensor.ndim;
    int64_t stride = 1;
    for (int32_t i = tensor.ndim - 1; i >= 0; i--) {
        tensor.shape[i] = PyLong_AsLongLong(PyTuple_GetItem(shape, i));
        tensor.strides[i] = stride;
        stride *= tensor.shape[i];
    }
    exported->legacy = (struct dl_managed){tensor, exported, delete_legacy};
    exported->versioned = (struct dl_versioned){1, 1, exported, delete_versioned, 0, tensor};
    exported->owner = Py_NewRef(owner);
    PyObject *capsule = is_versioned ? PyCapsule_New(&exported->versioned, versioned_name, destroy_capsule)
                                     : PyCapsule_New(&exported->legacy, legacy_name, destroy_capsule);
    if (!capsule)
        release(exported);
    return capsule;
}

/* ---- The buffer protocol ---- */

/* The limited API has `Py_buffer` only from 3.11. This call is in the stable ABI, but not in newer headers.
 */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
/* NOLINTNEXTLINE(readability-redundant-declaration) */
PyAPI_FUNC(int) PyObject_AsReadBuffer(PyObject *object, const void **address, Py_ssize_t *bytes);

static PyObject *address_of(PyObject *Py_UNUSED(module), PyObject *view)
{
    const void *address;
    Py_ssize_t bytes;
    return PyObject_AsReadBuffer(view, &address, &bytes) < 0 ? NULL : PyLong_FromVoidPtr((void *)address);
}

enum { SLOT_GET_BUFFER = 1 }; /* Py_bf_getbuffer */

/* Lets a Python class define `__buffer__` before 3.12. The memoryview that it returns becomes the exporter.
 */
static int get_buffer(PyObject *self, void *buffer, int flags)
{
    PyObject *given = PyObject_CallMethod(self, "__buffer__", "i", flags);
    PyObject *view = given ? PyMemoryView_FromObject(given) : NULL;
    int (*get)(PyObject *, void *, int) = PyType_GetSlot(&PyMemoryView_Type, SLOT_GET_BUFFER);
    const int result = view ? get(view, buffer, flags) : -1;
    Py_DecRef(view);
    Py_DecRef(given);
    return result;
}

int ferry_native_add_memory(PyObject *module)
{
    static PyMethodDef functions[] = {{"read_dlpack", read_dlpack, METH_O, NULL},
                                      {"make_dlpack", make_dlpack, METH_VARARGS, NULL},
                                      {"address_of", address_of, METH_O, NULL},
                                      {0}};
    static PyType_Slot slots[] = {{SLOT_GET_BUFFER, get_buffer}, {0}};
    static PyType_Spec spec = {"ferry._native.Exporter", 0, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                               slots};
    return ferry_native_add_type(module, &spec) < 0 ? -1 : PyModule_AddFunctions(module, functions);
}
