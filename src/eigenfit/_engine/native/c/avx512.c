/* The kernels for AVX-512: 32 registers of eight doubles. */

#ifdef __x86_64__
#include <immintrin.h>

#define KERNELS avx512_kernels
#define TARGET __attribute__((target("avx512f,avx512vl,fma")))
#define LANES 8
#define ZIP_LOW 0, 8, 1, 9, 2, 10, 3, 11
#define ZIP_HIGH 4, 12, 5, 13, 6, 14, 7, 15
#define PATCH_ROWS 8
#define PATCH_VECTORS 3
#define FUSED _mm512_fmadd_pd
#define FUSED_FLOATS _mm512_fmadd_ps

#define FIRST(n) (__mmask8)((1u << (n)) - 1)
#define LOAD_DOUBLES(from, n) _mm512_maskz_loadu_pd(FIRST(n), from)
#define LOAD_FLOATS(from, n) _mm512_cvtps_pd(_mm256_maskz_loadu_ps(FIRST(n), from))
#define STORE_DOUBLES(to, n, v) _mm512_mask_storeu_pd(to, FIRST(n), v)
#define STORE_FLOATS(to, n, v) _mm256_mask_storeu_ps(to, FIRST(n), _mm512_cvtpd_ps(v))
#define HAS_NAN(v) _mm512_cmp_pd_mask(v, v, _CMP_UNORD_Q)

#include "kernels.h"
#endif
