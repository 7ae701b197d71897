/* The kernels for AVX2 with FMA: 16 registers of four doubles. */

#ifdef __x86_64__
#include <immintrin.h>

#define KERNELS avx2_kernels
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 4
#define ZIP_LOW 0, 4, 1, 5
#define ZIP_HIGH 2, 6, 3, 7
#define PATCH_ROWS 4
#define PATCH_VECTORS 3
#define FUSED _mm256_fmadd_pd
#define FUSED_FLOATS _mm256_fmadd_ps

#define FIRST_32(n) _mm_cmpgt_epi32(_mm_set1_epi32((int)(n)), _mm_setr_epi32(0, 1, 2, 3))
#define FIRST_64(n) _mm256_cvtepi32_epi64(FIRST_32(n))
#define LOAD_DOUBLES(from, n) _mm256_maskload_pd(from, FIRST_64(n))
#define LOAD_FLOATS(from, n) _mm256_cvtps_pd(_mm_maskload_ps(from, FIRST_32(n)))
#define STORE_DOUBLES(to, n, v) _mm256_maskstore_pd(to, FIRST_64(n), v)
#define STORE_FLOATS(to, n, v) _mm_maskstore_ps(to, FIRST_32(n), _mm256_cvtpd_ps(v))
#define HAS_NAN(v) _mm256_movemask_pd(_mm256_cmp_pd(v, v, _CMP_UNORD_Q))

#include "kernels.h"
#endif
