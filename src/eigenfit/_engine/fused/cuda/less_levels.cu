/* [x, y] less the rows of `table` that each row's codes pick, rounded once.

   A thread takes one column of SHARE neighbouring rows, and leaves in `squares` the weighted
   squares of what it took away. `out` may be x itself. */

extern "C" __global__ void less_levels(const Matrix<X> x, const Matrix<Y> y,
                                       const Matrix<double> weights, const Matrix<Pick> codes,
                                       const Matrix<double> table, const Matrix<double> out,
                                       const Matrix<double> squares)
{
    const Index run = thread_number() / out.columns;
    const int column = thread_number() % out.columns;
    if (run >= squares.rows)
        return;
    double sum = 0;
    for (Index row = run * SHARE; row < min((run + 1) * SHARE, out.rows); row++) {
        const double weight = weight_of(weights, 0, row);
        const double value = weight == 0 ? 0 : widen<double>(joined(x, y, 0, row, column));
        DoubleWord rest = {value, 0};
        for (int j = 0; j < codes.columns && weight != 0; j++)
            rest = rest + DoubleWord{-table.at(0, max(codes.at(0, row, j), (Pick)0), column), 0};
        const double left = rest.high + rest.low, taken = value - left;
        out.at(0, row, column) = left;
        sum = fma(taken * taken, weight, sum);
    }
    squares.at(0, run, column) = sum;
}
