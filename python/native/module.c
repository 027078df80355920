#include "native.h"

int ferry_native_add_type(PyObject *module, PyType_Spec *spec)
{
    PyObject *type = PyType_FromSpec(spec);
    const int result = type ? PyModule_AddType(module, (PyTypeObject *)type) : -1;
    Py_DecRef(type);
    return result;
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ferry._native", .m_size = -1};
    PyObject *module = PyModule_Create(&definition);
    if (module && (ferry_native_add_calls(module) < 0 || ferry_native_add_memory(module) < 0 ||
                   ferry_native_add_watchdog(module) < 0))
        Py_CLEAR(module);
    return module;
}
