/* The kernels for any processor, on pairs of doubles: SSE2 on x86-64 and NEON on ARM. */

#define KERNELS baseline_kernels
#define TARGET
#define LANES 2
#define ZIP_LOW 0, 2
#define ZIP_HIGH 1, 3

#ifdef __aarch64__
#include <arm_neon.h>
#define PATCH_ROWS 8
#define PATCH_VECTORS 3
#define FUSED(a, b, c) (Vector)vfmaq_f64((float64x2_t)(c), (float64x2_t)(a), (float64x2_t)(b))
#define FUSED_FLOATS(a, b, c)                                                                      \
    (Floats)vfmaq_f32((float32x4_t)(c), (float32x4_t)(a), (float32x4_t)(b))
#else
#define PATCH_ROWS 4
#define PATCH_VECTORS 2
#endif

#define LOAD_DOUBLES(from, n) (Vector){(from)[0], (n) > 1 ? (from)[1] : 0}
#define LOAD_FLOATS LOAD_DOUBLES
#define STORE_DOUBLES(to, n, v) ((to)[0] = (v)[0], (to)[(n) - 1] = (v)[(n) - 1])
#define STORE_FLOATS(to, n, v) ((to)[0] = (float)(v)[0], (to)[(n) - 1] = (float)(v)[(n) - 1])
#define HAS_NAN(v) __builtin_isunordered((v)[0], (v)[1])

#include "kernels.h"
