/* Each row's score, and the sums that judge them, as in `primitives/scores.py` for one response.

   The images of a row are its q coordinates, their product with the probe, and its fit. `out` gets
   the scores, and if it has room, whether each row is present and its leverage. Each thread leaves
   its two sums in a column of `checks`, and those that look after a row leave theirs in `tallies`:
   the number of heavy rows, their leverage, and the largest of any other. */

extern "C" BOUNDS(6) __global__ void scores(
    const Matrix<X> x, const Matrix<Y> y, const Matrix<double> weights, const Index parts,
    const Matrix<T> shift, const Matrix<T> low, const Matrix<T> multiplier, const Matrix<T> matrix,
    const Matrix<T> offset, const Matrix<T> y_shift, const Matrix<T> y_scale,
    const Matrix<T> root_weight, const double heavy, const double power, const double least,
    const Matrix<T> out, const Matrix<T> checks, const Matrix<T> tallies)
{
    __shared__ T images[HEIGHT][WIDTH + 1], probes[HEIGHT], residuals[HEIGHT], factors[HEIGHT];
    const int q = matrix.columns - 2;
    const int column = threadIdx.x % WIDTH, slice = threadIdx.x / WIDTH;
    T image = 0, gradient = 0, heavy_rows = 0, heavy_leverage = 0, light = 0;

    for_each_tile({x, y, weights, (int)parts}, {shift, low, multiplier}, [&](const Tile &tile) {
        for_each_image(tile, 0, matrix, offset, [&](int i, int j, T sum) { images[i][j] = sum; });
        __syncthreads();

        if (const int row = threadIdx.x; row < HEIGHT) {
            T *const own = images[row];
            T squares = 0;
            for (int j = 0; j < q; j++)
                squares = fma(own[j], own[j], squares);
            const T share = tile.weights[row] / root_weight.values[0] / root_weight.values[0];
            const T leverage = share * squares, free = 1 - leverage;
            const T response = tile.values[row][x.columns] - y_shift.values[0];
            const T residual = (response - own[q + 1]) / y_scale.values[0] * share;
            probes[row] = share * own[q];
            factors[row] = residuals[row] = residual;
            if (power)
                factors[row] = free > least ? residual / (power == 1 ? free : sqrt(free)) : 0;
            own[q] = tile.weights[row] > 0;
            own[q + 1] = leverage;
            heavy_rows += leverage > heavy;
            heavy_leverage += leverage > heavy ? leverage : 0;
            light = leverage > heavy ? light : max(light, leverage);
        }
        __syncthreads();

        T tile_image = 0, tile_gradient = 0;
        const int top = slice * SHARE;
        for (int row = top; row < top + SHARE && column < out.columns; row++) {
            const T value = images[row][column];
            tile_image = fma(probes[row], value, tile_image);
            tile_gradient = fma(residuals[row], value, tile_gradient);
            if (tile.first_row + row < out.rows)
                out.at(0, tile.first_row + row, column) = column < q ? value * factors[row] : value;
        }
        image += tile_image;
        gradient += tile_gradient;
    });

    if (const Index slot = (Index)blockIdx.x * (THREADS / WIDTH) + slice; column < q) {
        checks.at(slot, 0, column) = image;
        checks.at(slot, 1, column) = gradient;
    }
    if (const Index slot = (Index)blockIdx.x * HEIGHT + threadIdx.x; threadIdx.x < HEIGHT) {
        tallies.at(0, slot, 0) = heavy_rows;
        tallies.at(0, slot, 1) = heavy_leverage;
        tallies.at(0, slot, 2) = light;
    }
}
