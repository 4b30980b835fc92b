/* The Python module: constants, the addresses of the functions in jpeg.h, and the few calls that
 * `files.py` makes for each image, which would be slower through ctypes.
 */
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "jpeg.h"
#include "seek_table.h"
#include "seeking.h"

static PyObject *measure(PyObject *module, PyObject *arguments) {
    Py_buffer file;
    if (!PyArg_ParseTuple(arguments, "y*", &file)) return NULL;
    Header header;
    bool is_colour = parse_header(file.buf, file.len, &header) && header.component_count == 3;
    Py_ssize_t length = file.len;
    PyBuffer_Release(&file);
    if (!is_colour) return Py_BuildValue("");
    return Py_BuildValue("(ii)nn", header.height, header.width, length,
                         (Py_ssize_t)bound_seek_table(&header));
}

static PyObject *scan_into(PyObject *module, PyObject *arguments) {
    Py_buffer file, out;
    int height, width;
    if (!PyArg_ParseTuple(arguments, "y*(ii)w*", &file, &height, &width, &out)) return NULL;
    Py_ssize_t table_size = 0;
    PyThreadState *thread = PyEval_SaveThread();
    if (out.len > file.len) {
        uint8_t *copy = memcpy(out.buf, file.buf, file.len);
        table_size =
            find_seek_points(copy, file.len, height, width, copy + file.len, out.len - file.len);
    }
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&file);
    PyBuffer_Release(&out);
    return PyLong_FromSsize_t(table_size);
}

static PyObject *decode_into(PyObject *module, PyObject *arguments) {
    Py_buffer memory, out;
    Py_ssize_t length;
    unsigned short height, width;
    unsigned char order;
    if (!PyArg_ParseTuple(arguments, "y*n(HH)bw*", &memory, &length, &height, &width, &order, &out))
        return NULL;
    const uint8_t *file = memory.buf;
    PyThreadState *thread = PyEval_SaveThread();
    bool is_decoded = length >= 0 && length <= memory.len && order <= RGBX &&
                      out.len == (int64_t)height * width * count_channels(order) &&
                      decode_seeking(file, length, height, width, 0, height, 0, width,
                                     find_vector_bits(), order, out.buf, file + length,
                                     memory.len - length) == 0;
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&memory);
    PyBuffer_Release(&out);
    return PyBool_FromLong(is_decoded);
}

static PyMethodDef functions[] = {
    {"measure", measure, METH_VARARGS,
     "(file): a baseline colour JPEG's size, its length, and room for its seek table; or None."},
    {"scan_into", scan_into, METH_VARARGS,
     "(file, size, out): write the file and its seek table. Returns the table's length, or 0."},
    {"decode_into", decode_into, METH_VARARGS,
     "(memory, length, size, order, out): decode a JPEG that its seek table may follow."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_jpeg", .m_size = -1,
                                        .m_methods = functions};

PyMODINIT_FUNC PyInit__jpeg(void) {
    const struct {
        const char *name;
        intptr_t value;
    } constants[] = {
        {"DECODE", (intptr_t)decode},
        {"FIND_SEEK_POINTS", (intptr_t)find_seek_points},
        {"ROUND_TRIP", (intptr_t)round_trip},
        {"CHECKSUM", (intptr_t)checksum_each},
        /* With these two, tests and benchmarks choose the vectors and rule out the fallback. */
        {"DECODE_SEEKING", (intptr_t)decode_seeking},
        {"VECTOR_BITS", find_vector_bits()},
        {"FAST_DCT", FAST_DCT},
        {"VERIFY", VERIFY},
        {"LIBJPEG_ONLY", LIBJPEG_ONLY},
        {"MESSAGE_SIZE", MESSAGE_SIZE},
    };
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < sizeof constants / sizeof *constants; i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) < 0)
            Py_CLEAR(module);
    return module;
}
