// A stand-in for the CUDA runtime. Device memory is host memory, and kernels run as host code.
// CuPy holds the interpreter lock during each of these calls, so they never overlap.

#include <Python.h>

#include <algorithm>
#include <dlfcn.h>
#include <map>
#include <string>
#include <sys/mman.h>
#include <xmmintrin.h>

// These three are as in device.h.
struct dim3 {
    unsigned x, y, z;
};

enum Threads { LOOPING, INDEPENDENT, SYNCHRONISED };

struct Kernel {
    void (*call)(void **arguments);
    long (*bytes)(void **arguments);
    Threads threads;
    bool has_floats;
};

enum { MAX_THREADS = 1024, STACK_BYTES = 16384, PAGE_BYTES = 4096 };
enum { TO_DEVICE = 1, TO_HOST = 2 };
enum { WARP_SIZE = 10, PROCESSORS = 16, CAPABILITY_MAJOR = 75, FLOAT64_SLOWDOWN = 87 };
const unsigned FLUSH_SUBNORMALS = 0x8040;

extern "C" {

dim3 threadIdx, blockIdx, blockDim, gridDim;
alignas(16) char dynamic_shared_memory[1 << 16];

struct {
    long launches, waits, traffic, largest_upload, largest_download, most_for_a_block;
} counters;

// Two devices, each described as an H100

static thread_local int device;

PyObject *do_nothing() { Py_RETURN_NONE; }
PyObject *finished() { return PyLong_FromLong(0); }
long zero() { return 0; }
long one() { return 1; }
long version() { return 12090; }
long major_version() { return 12; }
long device_count() { return 2; }
long get_device() { return device; }
PyObject *memory_info() { return Py_BuildValue("(ll)", 80L << 30, 80L << 30); }
PyObject *properties() { return Py_BuildValue("{s:i}", "warpSize", 32); }

PyObject *set_device(int chosen)
{
    device = chosen;
    Py_RETURN_NONE;
}

int attribute(int which)
{
    static std::map<int, int> known = {
        {WARP_SIZE, 32}, {PROCESSORS, 132}, {CAPABILITY_MAJOR, 9}, {FLOAT64_SLOWDOWN, 2}};
    return known[which];
}

// Memory

static std::map<void *, size_t> allocations;

void *allocate(size_t bytes)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void *memory = mmap(nullptr, bytes + PAGE_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
    allocations[memory] = bytes + PAGE_BYTES;
    return memory;
}

// CuPy asks whether host memory is pinned.
PyObject *ordinary_memory()
{
    PyObject *module = PyImport_AddModule("cupy_backends.cuda.api.runtime");
    return PyObject_CallMethod(module, "PointerAttributes", "iiii", 0, 0, 0, 0);
}

PyObject *release(void *memory)
{
    if (memory) {
        munmap(memory, allocations[memory]);
        allocations.erase(memory);
    }
    Py_RETURN_NONE;
}

PyObject *set_memory(void *memory, int value, long bytes)
{
    counters.launches++;
    counters.traffic += bytes;
    memset(memory, value, bytes);
    Py_RETURN_NONE;
}

PyObject *copy_memory(void *to, const void *from, long bytes, int direction)
{
    (direction == TO_HOST ? counters.waits : counters.launches)++;
    if (direction == TO_HOST)
        counters.largest_download = std::max(counters.largest_download, bytes);
    else if (direction == TO_DEVICE)
        counters.largest_upload = std::max(counters.largest_upload, bytes);
    else
        counters.traffic += 2 * bytes;
    memmove(to, from, bytes);
    Py_RETURN_NONE;
}

// The threads of a block that synchronises are fibres, which take turns between barriers.

// Saves the callee's registers on this stack, and takes those of the other. swapcontext would
// make a system call each time.
void switch_stacks(void **save, void *resume);
asm(".text\n.globl switch_stacks\nswitch_stacks:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");

static struct Fibre {
    // The spare line keeps the stacks from sharing the same few sets of the cache.
    alignas(64) char stack[STACK_BYTES + 64];
    void *top;
    bool at_barrier, done;
} fibres[MAX_THREADS];
// A missing barrier shows in one order of turns or the other.
bool backwards;
static void *scheduler;
static Kernel *running;
static void **running_arguments;

void __syncwarp() { switch_stacks(&fibres[threadIdx.x].top, scheduler); }

void __syncthreads()
{
    fibres[threadIdx.x].at_barrier = true;
    __syncwarp();
}

static void start_fibre()
{
    running->call(running_arguments);
    fibres[threadIdx.x].done = true;
    __syncthreads();
}

// Whether any fibre was left to run.
static bool run_to_barrier()
{
    bool ran = false;
    for (unsigned t = 0; t < blockDim.x; t++)
        fibres[t].at_barrier = fibres[t].done;
    for (bool behind = true; behind;) {
        behind = false;
        for (unsigned turn = 0; turn < blockDim.x; turn++)
            if (unsigned t = backwards ? blockDim.x - 1 - turn : turn; !fibres[t].at_barrier) {
                threadIdx.x = t;
                switch_stacks(&scheduler, fibres[t].top);
                behind |= !fibres[t].at_barrier;
                ran = true;
            }
    }
    return ran;
}

static void run_synchronised_block()
{
    for (unsigned t = 0; t < blockDim.x; t++) {
        // As switch_stacks would have left it: six registers, and the address to return to.
        void **end = (void **)(fibres[t].stack + STACK_BYTES);
        end[-2] = (void *)start_fibre;
        fibres[t].top = end - 8;
        fibres[t].done = false;
    }
    while (run_to_barrier())
        continue;
}

// Kernels

void *load_module(PyObject *path)
{
    void *module = dlopen(PyUnicode_AsUTF8(path), RTLD_NOW);
    if (!module)
        PyErr_SetString(PyExc_RuntimeError, dlerror());
    return module;
}

void *find_kernel(void *module, PyObject *name)
{
    return dlsym(module, (std::string("kernel_") + PyUnicode_AsUTF8(name)).c_str());
}

PyObject *launch(Kernel *kernel, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                 unsigned block_y, unsigned block_z, unsigned, void *, void **arguments)
{
    if (!blocks || !threads || threads > MAX_THREADS || grid_y * grid_z * block_y * block_z != 1)
        return PyErr_Format(PyExc_RuntimeError, "This launch has an impossible shape.");
    counters.launches++;
    const long bytes = kernel->bytes(arguments);
    counters.traffic += bytes;
    if (kernel->threads == SYNCHRONISED)
        counters.most_for_a_block = std::max(counters.most_for_a_block, bytes / blocks);

    unsigned settings = _mm_getcsr();
    _mm_setcsr(kernel->has_floats ? settings | FLUSH_SUBNORMALS : settings);
    gridDim = {kernel->threads == LOOPING ? 1 : blocks, 1, 1};
    blockDim = {kernel->threads == LOOPING ? 1 : threads, 1, 1};
    running = kernel;
    running_arguments = arguments;
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
        if (kernel->threads == SYNCHRONISED)
            run_synchronised_block();
        else
            for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++)
                kernel->call(arguments);
    _mm_setcsr(settings);
    Py_RETURN_NONE;
}
}
