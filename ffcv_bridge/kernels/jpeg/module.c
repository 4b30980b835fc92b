/* The Python module. It exports only constants, and the addresses of the functions in jpeg.h. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "header.h"
#include "jpeg.h"
#include "seeking.h"

static int64_t read_size(const uint8_t *data, int64_t size) {
    Header header;
    if (!parse_header(data, size, &header) || header.component_count != 3) return 0;
    return (int64_t)header.height << 16 | header.width;
}

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_jpeg", .m_size = -1};

PyMODINIT_FUNC PyInit__jpeg(void) {
    const struct {
        const char *name;
        intptr_t value;
    } constants[] = {
        {"DECODE", (intptr_t)decode},
        {"FIND_SEEK_POINTS", (intptr_t)find_seek_points},
        {"READ_SIZE", (intptr_t)read_size},
        {"ROUND_TRIP", (intptr_t)round_trip},
        {"CHECKSUM", (intptr_t)checksum_each},
        /* With these two, tests and benchmarks choose the vectors and rule out the fallback. */
        {"DECODE_SEEKING", (intptr_t)decode_seeking},
        {"VECTOR_BITS", find_vector_bits()},
        {"FAST_DCT", FAST_DCT},
        {"VERIFY", VERIFY},
        {"MESSAGE_SIZE", MESSAGE_SIZE},
    };
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < sizeof constants / sizeof *constants; i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) < 0)
            Py_CLEAR(module);
    return module;
}
