/* Vectors of LANES doubles. */

#pragma once

#include "job.h"

#include <string.h>

#define INLINE static inline __attribute__((always_inline)) TARGET
#define FUNCTION static TARGET
#define UNROLLED _Pragma("GCC unroll 8")

/* Scratch matrices are padded to this many rows and columns, which suits every variant. */
enum { PAD = 8 };

typedef double Vector __attribute__((vector_size(8 * LANES)));
typedef float Floats __attribute__((vector_size(8 * LANES)));
typedef int64_t Mask __attribute__((vector_size(8 * LANES)));

#ifdef __clang__
#define SHUFFLE(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define SHUFFLE(a, b, lanes) __builtin_shuffle(a, b, (Mask){lanes})
#endif

INLINE Vector splat(double value) { return value - (Vector){0}; }

INLINE Vector load(const double *from)
{
    Vector vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

INLINE void store(double *to, Vector vector) { memcpy(to, &vector, sizeof vector); }

/* Up to `count` neighbouring values of either float type, and zeros after them. */
INLINE Vector load_some(const void *from, Type type, Index count)
{
    if (type == FLOAT32)
        return LOAD_FLOATS((const float *)from, smaller(count, LANES));
    return count >= LANES ? load(from) : (Vector)LOAD_DOUBLES((const double *)from, count);
}

INLINE void store_some(void *to, Type type, Index count, Vector vector)
{
    if (type == FLOAT32)
        STORE_FLOATS((float *)to, smaller(count, LANES), vector);
    else if (count >= LANES)
        store(to, vector);
    else
        STORE_DOUBLES((double *)to, count, vector);
}

INLINE double load_one(const void *from, Type type)
{
    return type == FLOAT32 ? *(const float *)from : *(const double *)from;
}

INLINE Vector multiply_add(Vector a, Vector b, Vector c)
{
#ifdef FUSED
    return FUSED(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE Floats splat_float(const void *from)
{
    float value;
    memcpy(&value, from, sizeof value);
    return value - (Floats){0};
}

INLINE Floats multiply_add_floats(Floats a, Floats b, Floats c)
{
#ifdef FUSED
    return FUSED_FLOATS(a, b, c);
#else
    return a * b + c;
#endif
}

/* Zero outside the mask, even where the vector holds NaN. */
INLINE Vector only(Mask mask, Vector vector) { return (Vector)(mask & (Mask)vector); }

/* Interleaving the two halves of a square log2(LANES) times transposes it. */
INLINE void transpose(Vector square[LANES])
{
    UNROLLED for (int width = 1; width < LANES; width *= 2) {
        Vector zipped[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = SHUFFLE(square[i], square[i + LANES / 2], ZIP_LOW);
            zipped[2 * i + 1] = SHUFFLE(square[i], square[i + LANES / 2], ZIP_HIGH);
        }
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = zipped[i];
    }
}
