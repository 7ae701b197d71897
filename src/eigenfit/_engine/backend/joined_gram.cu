/* The Gram matrix of Z = [x - shift, y - shift, 1] * factors, reading x and y once.

   X and Y are the types of the data, and T that of the sums. A block of threads takes `run` rows,
   a tile at a time. Its threads form groups that share out the tile's rows. In a group, each thread
   holds PATCH x PATCH sums of one triangle, and each group writes a whole matrix to `out`. */

extern "C" __global__ void joined_gram(const X *x, long long x_row, long long x_column, int p,
                                       const Y *y, long long y_row, long long y_column, int m,
                                       const T *shift, const T *factors, long long factor_row,
                                       long long rows, long long run, T *out)
{
    __shared__ T tile[TILE_VALUES];
    const int side = (p + m + PATCH) / PATCH, width = side * PATCH, height = TILE_VALUES / width;
    const int patches = side * (side + 1) / 2, groups = blockDim.x / patches;
    const int group = threadIdx.x / patches;
    int i = 0, j = threadIdx.x % patches;
    while (j > i)
        j -= ++i;

    T sums[PATCH][PATCH] = {};
    const long long first = blockIdx.x * run, end = first + run < rows ? first + run : rows;
    for (long long start = first; start < end; start += height) {
        const int length = end - start < height ? (int)(end - start) : height;
        for (int at = threadIdx.x; at < length * width; at += blockDim.x) {
            /* Neighbouring threads read neighbouring values, whichever way x is stored. */
            const int r = x_row == 1 ? at % length : at / width;
            const int c = x_row == 1 ? at / length : at % width;
            const long long row = start + r;
            T value = c == p + m;
            if (c < p)
                value = widen<T>(x[row * x_row + c * x_column]);
            else if (c < p + m)
                value = widen<T>(y[row * y_row + (c - p) * y_column]);
            if (shift && c < p + m)
                value -= shift[c];
            const T factor = factors ? factors[row * factor_row] : 1;
            tile[r * width + c] = factor == 0 ? 0 : value * factor;
        }
        __syncthreads();
        /* A thread's columns lie `side` apart, so that neighbours use different banks. */
        for (int r = group; r < length; r += groups)
            for (int a = 0; a < PATCH; a++)
                for (int b = 0; b < PATCH; b++)
                    sums[a][b] += tile[r * width + a * side + i] * tile[r * width + b * side + j];
        __syncthreads();
    }

    out += ((long long)blockIdx.x * groups + group) * width * width;
    for (int a = 0; a < PATCH; a++)
        for (int b = 0; b < PATCH; b++) {
            out[(a * side + i) * width + b * side + j] = sums[a][b];
            out[(b * side + j) * width + a * side + i] = sums[a][b];
        }
}
