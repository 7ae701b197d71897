// What CUDA gives a kernel, for a host compiler, and what runtime.cpp needs to call one.

#include <assert.h>
#include <limits.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <type_traits>
#include <utility>

#define __device__
#define __host__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __ffs __builtin_ffs
#define __ffsll __builtin_ffsll

struct dim3 {
    unsigned x, y, z;
};

extern "C" {
extern dim3 threadIdx, blockIdx, blockDim, gridDim;
extern char dynamic_shared_memory[];
void __syncthreads();
void __syncwarp();
}

inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }

// The threads of a warp take turns, so each has posted its value before any reads another's.
template <class T> T exchange(T value, unsigned from)
{
    static T posted[1024];
    posted[threadIdx.x] = value;
    __syncwarp();
    value = posted[from];
    __syncwarp();
    return value;
}

template <class T> T __shfl_xor_sync(unsigned, T value, int mask, int = 32)
{
    return exchange(value, threadIdx.x ^ mask);
}

template <class T> T __shfl_up_sync(unsigned, T value, unsigned by, int width = 32)
{
    return exchange(value, threadIdx.x % width < by ? threadIdx.x : threadIdx.x - by);
}

// The product of tensor cores, in the layout that CUTLASS gives for m16n8k4.
inline void tensor_product(double (&c)[4], double upper, double lower, double b)
{
    // A thread may post again before a slower one has read, but cannot get two turns ahead.
    static double posted[2][1024][3];
    static bool turns[1024];
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x - lane;
    const auto of = posted[turns[threadIdx.x] ^= 1] + warp;
    of[lane][0] = upper, of[lane][1] = lower, of[lane][2] = b;
    __syncwarp();
    for (int k = 0; k < 4; k++)
        for (int at = 0; at < 4; at++)
            c[at] += of[lane / 4 * 4 + k][at / 2] * of[(lane % 4 * 2 + at % 2) * 4 + k][2];
}

template <class T> T __ldg(const T *value) { return *value; }
inline void atomicAdd(double *sum, double term) { *sum += term; }

// The host's conversion would flush a subnormal here, as the device's does not.
inline double without_flushing(float value)
{
    const int bits = __builtin_bit_cast(int, value);
    return bits & 0x7f800000 ? value : ldexp((bits < 0 ? -1.0 : 1.0) * (bits & 0x7fffff), -149);
}

// CUDA's, unlike the standard's, take mixed types and pass over a NaN.
template <class A, class B, class T = std::common_type_t<A, B>> T min(A a, B b)
{
    return a != a || (T)b < (T)a ? (T)b : (T)a;
}

template <class A, class B, class T = std::common_type_t<A, B>> T max(A a, B b)
{
    return a != a || (T)b > (T)a ? (T)b : (T)a;
}

#include <cupy/complex.cuh>

#include <cupy/carray.cuh>
#include <cupy/math_constants.h>

class float16 {
    _Float16 value;

  public:
    float16() = default;
    float16(float given) : value(given) {}
    operator float() const { return value; }
};

enum Threads {
    LOOPING, // Its loop covers every element however few threads there are, and never returns early.
    INDEPENDENT,
    SYNCHRONISED,
};

struct Kernel {
    void (*call)(void **arguments);
    long (*bytes)(void **arguments);
    Threads threads;
    bool has_floats;
};

template <class T> long bytes_of(const T &) { return 0; }

// An axis along which an array is broadcast adds nothing.
template <class T, int Axes, bool Contiguous, bool Small, auto... More>
long bytes_of(const CArray<T, Axes, Contiguous, Small, More...> &array)
{
    long bytes = sizeof(T);
    if constexpr (Axes > 0)
        for (int axis = 0; axis < Axes; axis++)
            bytes *= array.strides()[axis] ? array.shape()[axis] : 1;
    return bytes;
}

// That of eigenfit's own kernels.
template <typename Value> struct Matrix;
template <class T> long bytes_of(const Matrix<T> &matrix)
{
    return sizeof(T) * matrix.members * matrix.rows * matrix.columns;
}

// CUDA passes a kernel's arguments as an array of their addresses.
template <auto function> struct Unpacked;
template <class... Types, void (*function)(Types...)> struct Unpacked<function> {
    using Places = std::index_sequence_for<Types...>;

    template <size_t... I> static void call_with(void **arguments, std::index_sequence<I...>)
    {
        function(*(Types *)arguments[I]...);
    }
    template <size_t... I> static long bytes_with(void **arguments, std::index_sequence<I...>)
    {
        return (0L + ... + bytes_of(*(Types *)arguments[I]));
    }
    static void call(void **arguments) { call_with(arguments, Places{}); }
    static long bytes(void **arguments) { return bytes_with(arguments, Places{}); }
};
