/* The weighted products of the standardised rows [x, y, 1], in one reading of them.

   A warp multiplies its strip of columns by itself and by the next few, going round, so that the
   warps share one triangle evenly. Each group of warps adds to its own matrix of `out`, which
   starts as zeros. The products are such a matrix plus its transpose. */

const int PARTNERS = STRIPS / 2 + 1;
/* Sums leave the registers after this many tiles. More would let the rounding of repeated values
   build up, and fewer would write nearly as much as they read. */
const int CHAIN = WIDTH / 4;

extern "C" BOUNDS(7) __global__ void gram(
    const Matrix<X> x, const Matrix<Y> y, const Matrix<double> weights, const Index parts,
    const Matrix<T> shift, const Matrix<T> low, const Matrix<T> multiplier,
    const Matrix<double> out)
{
    const int own = strip() * PATCH, top = group() * PATCH, order = out.columns;
    /* Opposite strips would otherwise each take the other. */
    const int partners = STRIPS % 2 == 0 && strip() >= STRIPS / 2 ? PARTNERS - 1 : PARTNERS;
    Patch sums[PARTNERS] = {};
    int tiles = 0;

    for_each_tile({x, y, weights, (int)parts}, {shift, low, multiplier}, [&](const Tile &tile) {
#pragma unroll 1
        for (int from = top; from < top + PATCH; from += QUAD) {
            const auto values = tile.values + from;
            const auto left = [&](int i, int k) {
                return values[k][own + i] * (T)tile.weights[from + k];
            };
#pragma unroll
            for (int d = 0; d < PARTNERS; d++) {
                const int other = (own + d * PATCH) % WIDTH;
                if (d < partners)
                    sums[d].add_product(left, [&](int k, int j) { return values[k][other + j]; });
            }
        }
        if (++tiles % CHAIN && !tile.is_last)
            return;

        double *const matrix = &out.at((Index)blockIdx.x * GROUPS + group(), 0, 0);
        const int corner = afresh(own);
#pragma unroll
        for (int d = 0; d < PARTNERS; d++)
            sums[d].for_each([&](int i, int j, T &sum) {
                const int row = corner + i, column = (corner + d * PATCH) % WIDTH + j;
                const double share = row == column ? 0.5 : 1;
                /* No other thread adds here. An atomic just need not wait for the old value. */
                if (row < order && column < order && (d || column <= row))
                    atomicAdd(matrix + row * order + column, share * sum);
                sum = 0;
            });
    });
}
