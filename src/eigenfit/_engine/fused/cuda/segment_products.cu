/* As segments.cu, for the weighted products of [x, y, 1] with [x, y], less each label's shift.

   A segment's rows share a label. A thread has one entry of its matrix. */

extern "C" __global__ void segment_products(const Matrix<X> x, const Matrix<Y> y,
                                            const Matrix<double> weights, const Matrix<Index> edges,
                                            const Matrix<Index> picks, const Matrix<Index> labels,
                                            const Matrix<double> shifts, const Matrix<double> out)
{
    const int q = out.columns, entries = out.rows * q;
    const Index segment = thread_number() / entries;
    const int i = thread_number() % entries / q, j = thread_number() % q;
    if (segment >= out.members)
        return;
    const Index start = edges.at(0, 0, segment), stop = edges.at(0, 0, segment + 1);
    const Index label = start < stop ? labels.at(0, 0, segment) : 0;
    const double left_shift = i < q ? shifts.at(0, label, i) : 0;
    const double right_shift = shifts.at(0, label, j);
    double sum = 0;
#pragma unroll 4
    for (Index place = start; place < stop; place++) {
        const Index row = picks.at(0, 0, place);
        const double weight = weight_of(weights, 0, row);
        const double left = widen<double>(joined(x, y, 0, row, i)) - left_shift;
        const double right = widen<double>(joined(x, y, 0, row, j)) - right_shift;
        sum = weight == 0 ? sum : fma(left * right, weight, sum);
    }
    out.at(segment, i, j) = sum;
}
