/* The residuals of one response and their products with [x, y, 1], in double words.

   A residual is the shifted row times a model, whose entries are the negated coefficients, the
   multiplier of y, and the negated level. Each thread leaves a column of `out`, high word over low.
   The place of y holds the weighted squares of the residuals. */

extern "C" BOUNDS(8) __global__ void residuals(
    const Matrix<X> x, const Matrix<Y> y, const Matrix<double> weights, const Index parts,
    const Matrix<double> x_shift, const Matrix<double> x_multiplier, const Matrix<double> y_shift,
    const Matrix<double> y_multiplier, const Matrix<double> coef, const Matrix<double> coef_low,
    const Matrix<double> level, const Matrix<double> level_low, const Matrix<double> out)
{
    __shared__ double shift[WIDTH];
    __shared__ DoubleWord model[WIDTH], terms[WIDTH / SHARE][HEIGHT], weighted[HEIGHT];
    __shared__ double plain[HEIGHT];
    const int p = x.columns, column = threadIdx.x % WIDTH, slice = threadIdx.x / WIDTH;
    if (slice == 0) {
        const double unit = -x_multiplier.of_column(0, column, 1);
        shift[column] = column == p ? y_shift.of_column(0, 0, 0) : x_shift.of_column(0, column, 0);
        model[column].high = unit * coef.of_column(0, column, 0);
        model[column].low = unit * coef_low.of_column(0, column, 0);
        if (column == p)
            model[column] = {y_multiplier.of_column(0, 0, 1), 0};
        if (column == p + 1)
            model[column] = {-level.values[0], -level_low.values[0]};
    }
    const Matrix<double> none = {};
    DoubleWord sum = {};

    for_each_tile({x, y, weights, (int)parts}, {none, none, none}, [&](const Tile &tile) {
        const auto shifted = [&](int i, int j) { return two_sum(tile.values[i][j], -shift[j]); };
        const int row = threadIdx.x % HEIGHT, piece = threadIdx.x / HEIGHT;
        DoubleWord term = {};
#pragma unroll 2
        for (int j = piece * SHARE; j < (piece + 1) * SHARE; j++)
            term = term + shifted(row, j) * model[j];
        terms[piece][row] = renormalised(term);
        __syncthreads();

        if (piece == 0) {
            DoubleWord residual = {};
            for (int other = 0; other < WIDTH / SHARE; other++)
                residual = residual + terms[other][row];
            residual = renormalised(residual);
            plain[row] = residual.high;
            weighted[row] = residual * DoubleWord{tile.weights[row], 0};
        }
        __syncthreads();

#pragma unroll 2
        for (int i = slice * SHARE; i < (slice + 1) * SHARE; i++)
            sum = sum + (column == p ? DoubleWord{plain[i], 0} : shifted(i, column)) * weighted[i];
        sum = renormalised(sum);
    });

    if (const Index slot = (Index)blockIdx.x * (THREADS / WIDTH) + slice; column < out.columns) {
        const double unit = x_multiplier.of_column(0, column, 1);
        out.at(slot, 0, column) = sum.high * unit;
        out.at(slot, 1, column) = sum.low * unit;
    }
}
