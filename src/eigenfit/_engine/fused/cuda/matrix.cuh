/* What every kernel shares. launch.py first defines X and Y, the types of the data, and T, that of
   the arithmetic. Nothing is contracted, so a product is fused only where `fma` says so. */

typedef long long Index;

/* A stack of matrices in any layout. One that is absent has no values and no columns. */
template <typename Value> struct Matrix {
    Value *values;
    Index members, rows, columns, member_step, row_step, column_step;

    __device__ Value &at(Index member, Index row, Index column) const
    {
        return values[member * member_step + row * row_step + column * column_step];
    }

    /* For a single row, beyond whose end every column has the same value. */
    __device__ Value of_column(Index member, Index column, Value otherwise) const
    {
        return column < columns ? at(member, 0, column) : otherwise;
    }
};

/* A type that holds both x and y. */
typedef decltype(X() + Y()) Stored;

/* An entry of [x, y, 1], with zeros beyond. */
__device__ inline Stored joined(const Matrix<X> &x, const Matrix<Y> &y, Index member, Index row,
                                int column)
{
    const int p = x.columns, q = p + y.columns;
    if (column < p)
        return widen<Stored>(x.at(member, row, column));
    return column < q ? widen<Stored>(y.at(member, row, column - p)) : Stored(column == q);
}

/* A negative weight spoils the sums, which is how it is noticed. */
__device__ inline double weight_of(const Matrix<double> &weights, Index member, Index row)
{
    const double weight = weights.values ? weights.at(member, row, 0) : 1;
    return weight < 0 ? __longlong_as_double(-1) : weight;
}

/* The unevaluated sum of two doubles. */
struct DoubleWord {
    double high, low;
};

__device__ inline DoubleWord two_sum(double a, double b)
{
    const double high = a + b, b_part = high - a;
    return {high, (a - (high - b_part)) + (b - b_part)};
}

/* The low words just add up, so a long sum is renormalised now and then. */
__device__ inline DoubleWord operator+(DoubleWord a, DoubleWord b)
{
    const DoubleWord sum = two_sum(a.high, b.high);
    return {sum.high, sum.low + (a.low + b.low)};
}

__device__ inline DoubleWord operator*(DoubleWord a, DoubleWord b)
{
    const double high = a.high * b.high;
    return {high, fma(a.low, b.high, fma(a.high, b.low, fma(a.high, b.high, -high)))};
}

__device__ inline DoubleWord renormalised(DoubleWord a) { return two_sum(a.high, a.low); }

/* For a kernel whose threads each have one item of work. */
__device__ inline Index thread_number() { return (Index)blockIdx.x * blockDim.x + threadIdx.x; }
