/* Sums over segments of a list of rows, with a thread for each segment and column.

   Segment s runs from place `edges[s]` to `edges[s + 1]`, and without edges all are equally long.
   Each place stands for the row that it `picks`, times its `factor`; either list may be absent. A
   thread adds its terms in order, so every run gives the same bits. `out` gets the sums, over their
   rounding errors if it has room. */

extern "C" __global__ void segments(const Matrix<X> x, const Matrix<Y> y,
                                    const Matrix<double> weights, const Matrix<Index> edges,
                                    const Matrix<Pick> picks, const Matrix<Factor> factors,
                                    const Matrix<double> out)
{
    const Index segment = thread_number() / out.columns;
    const int column = thread_number() % out.columns;
    if (segment >= out.members)
        return;
    DoubleWord sum = {};
    const auto edge = [&](Index s) {
        return edges.values ? edges.at(0, 0, s) : x.rows / out.members * s;
    };
    const Index stop = edge(segment + 1);
#pragma unroll 4
    for (Index place = edge(segment); place < stop; place++) {
        const Index row = picks.values ? picks.at(0, 0, place) : place;
        const double factor = factors.values ? widen<double>(factors.at(0, 0, place)) : 1;
        const double weight = weight_of(weights, 0, row) * factor;
        const double value = widen<double>(joined(x, y, 0, row, column));
        sum = sum + DoubleWord{weight == 0 ? 0 : weight * value, 0};
    }
    /* Past the float's range the error would be NaN, and would hide an infinity. */
    sum = isfinite(sum.high) ? renormalised(sum) : DoubleWord{sum.high, 0};
    out.at(segment, 0, column) = sum.high;
    if (out.rows > 1)
        out.at(segment, 1, column) = sum.low;
}
