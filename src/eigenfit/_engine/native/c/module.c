/* The Python module: it turns buffers into a job, and runs a kernel without the interpreter lock.
   Shapes are the caller's responsibility, and `launch.py` is the only caller. */

#include <Python.h>

#include "job.h"

#include <string.h>

extern const NamedKernel avx512_kernels[], avx2_kernels[], baseline_kernels[];

/* NULL unless this processor can run the variant. */
static const NamedKernel *kernels_of(const char *variant)
{
#ifdef __x86_64__
    if (!strcmp(variant, "avx512") && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("avx512vl"))
        return avx512_kernels;
    if (!strcmp(variant, "avx2") && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return avx2_kernels;
#endif
    return strcmp(variant, "baseline") ? NULL : baseline_kernels;
}

#define FIELD(name) {#name, offsetof(Job, name)}
static const struct {
    const char *name;
    size_t offset;
} MATRICES[] = {
    FIELD(x),       FIELD(y),         FIELD(shift),   FIELD(low),     FIELD(row_shift),
    FIELD(row_low), FIELD(row_scale), FIELD(weights), FIELD(operand), FIELD(offset),
    FIELD(scores),  FIELD(tally),     FIELD(out),     FIELD(indices), FIELD(starts),
    FIELD(panels),  FIELD(constants),
};
enum { MATRIX_COUNT = sizeof MATRICES / sizeof *MATRICES };

/* A buffer with two axes, or with one member, serves every member of the batch. */
static bool describe(const Py_buffer *view, Matrix *matrix)
{
    /* The caller has checked the byte order, which some libraries spell out even if native. */
    const char *format = view->format + strspn(view->format, "@=<>");
    if (view->ndim < 2 || view->ndim > 3 || strlen(format) != 1 || !strchr("dfilq", *format)) {
        PyErr_SetString(PyExc_TypeError, "A kernel takes matrices of 32-bit or 64-bit numbers.");
        return false;
    }
    int rows = view->ndim - 2;
    Type integer = view->itemsize == 8 ? INT64 : INT32;
    *matrix = (Matrix){
        .data = view->buf,
        .type = *format == 'd' ? FLOAT64 : *format == 'f' ? FLOAT32 : integer,
        .rows = view->shape[rows],
        .columns = view->shape[rows + 1],
        .member_step = rows && view->shape[0] > 1 ? view->strides[0] : 0,
        .row_step = view->strides[rows],
        .column_step = view->strides[rows + 1],
    };
    return true;
}

/* The kernels index these as plain rows of doubles. */
static bool has_plain_rows(const Job *job)
{
    const Matrix *all[] = {&job->shift,     &job->low,    &job->operand, &job->offset,
                           &job->constants, &job->scores, &job->tally};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++)
        if (all[i]->rows * all[i]->columns > 0 &&
            (all[i]->type != FLOAT64 || (all[i]->columns > 1 && all[i]->column_step != 8))) {
            PyErr_SetString(PyExc_TypeError, "A kernel's small arrays must be row-major float64.");
            return false;
        }
    return true;
}

static bool signal_raised(void *context)
{
    PyThreadState **state = context;
    PyEval_RestoreThread(*state);
    bool raised = PyErr_CheckSignals() != 0;
    *state = PyEval_SaveThread();
    return raised;
}

static void run_unlocked(const Job *job, Kernel *kernel, int threads)
{
    PyThreadState *state = PyEval_SaveThread();
    Outcome outcome = run_tasks(job, kernel, threads, signal_raised, &state);
    PyEval_RestoreThread(state);
    if (outcome == OUT_OF_MEMORY)
        PyErr_NoMemory();
    if (outcome == BAD_INDEX)
        PyErr_SetString(PyExc_ValueError,
                        "An index points outside its array. If x is sparse, it is corrupt: "
                        "x.check_format() says how.");
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *variant, *name;
    int threads, drop, in_floats;
    Py_ssize_t members, parts;
    PyObject *arrays;
    if (!PyArg_ParseTuple(args, "ssinnppO!", &variant, &name, &threads, &members, &parts,
                          &drop, &in_floats, &PyDict_Type, &arrays))
        return NULL;
    const NamedKernel *found = kernels_of(variant);
    while (found && found->name && strcmp(found->name, name))
        found++;
    if (!found || !found->name)
        return PyErr_Format(PyExc_ValueError, "There is no %s kernel %s here.", variant, name);

    Job job = {.members = members, .parts = parts, .drop_missing = drop, .in_floats = in_floats};
    Py_buffer views[MATRIX_COUNT];
    int held = 0;
    bool ok = true;
    for (int i = 0; ok && i < MATRIX_COUNT; i++) {
        PyObject *array = PyDict_GetItemString(arrays, MATRICES[i].name);
        if (array && array != Py_None)
            ok = PyObject_GetBuffer(array, &views[held], PyBUF_RECORDS_RO) == 0 &&
                 describe(&views[held++], (Matrix *)((char *)&job + MATRICES[i].offset));
    }
    if (ok && has_plain_rows(&job))
        run_unlocked(&job, found->kernel, threads);
    while (held > 0)
        PyBuffer_Release(&views[--held]);
    return PyErr_Occurred() ? NULL : Py_BuildValue("");
}

static PyObject *supports(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *variant;
    return PyArg_ParseTuple(args, "s", &variant) ? PyBool_FromLong(!!kernels_of(variant)) : NULL;
}

static PyMethodDef methods[] = {
    {"run", run, METH_VARARGS, "Run a kernel. `_kernels.pyi` has the arguments."},
    {"supports", supports, METH_VARARGS, "Whether this processor can run a variant."},
    {0},
};
/* The module has no state, and each call has a dictionary of its own, so calls need no lock. */
static PyModuleDef_Slot slots[] = {
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0},
};
static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_kernels",
    .m_methods = methods,
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModuleDef_Init(&definition); }
