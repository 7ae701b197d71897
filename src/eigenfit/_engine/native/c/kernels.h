/* Every kernel, written once. Each variant defines its vectors and then includes this file:

   LANES                      doubles in a vector
   ZIP_LOW, ZIP_HIGH          the lanes that interleave the halves of two vectors
   PATCH_ROWS, PATCH_VECTORS  the piece of a product that fits the registers
   FUSED, FUSED_FLOATS        a * b + c with one rounding, if the processor has it
   LOAD_*, STORE_*            the first n lanes, 1 <= n <= LANES, touching no other memory
   HAS_NAN                    whether any lane is NaN */

#include "job.h"

#include "images.h"
#include "labels.h"
#include "projection.h"
#include "residuals.h"
#include "sparse.h"
#include "sums.h"
#include "symmetric.h"

const NamedKernel KERNELS[] = {
    {"centres", centres},
    {"column_sums", column_sums},
    {"cross", cross},
    {"centred_cross", centred_cross},
    {"standardise", standardise},
    {"project", project},
    {"dot_rows", dot_rows},
    {"row_squares", row_squares},
    {"gram_times", gram_times},
    {"symmetric_times", symmetric_times},
    {"residual_products", residual_products},
    {"sums_by_label", sums_by_label},
    {"level_sums", level_sums},
    {"less_levels", less_levels},
    {"group_sums", group_sums},
    {"image_sums", image_sums},
    {"sparse_products", sparse_products},
    {0},
};
