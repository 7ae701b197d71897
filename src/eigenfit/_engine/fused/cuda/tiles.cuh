/* Reading the rows [x, y, 1] a tile at a time, and multiplying patches of a tile.

   A tile is STRIPS patches wide and GROUPS high, and has a warp for each. While the warps work on
   one tile in shared memory, the next is on its way to their registers. launch.py defines those
   two numbers, and whether there are TENSOR_CORES. */

const int WARP = 32, PATCH = 16;
const int WIDTH = PATCH * STRIPS, HEIGHT = PATCH * GROUPS, THREADS = WARP * STRIPS * GROUPS;
/* A warp touches QUAD rows and OCTET columns at once, or the reverse. Either way of storing x then
   gives it whole sectors of memory, and this pitch gives it different banks. */
const int QUAD = 4, OCTET = 8, PITCH = WIDTH + QUAD;
/* With two blocks on a multiprocessor, one multiplies while the other fills its tile. But each then
   has half the registers, which are too few for plain arithmetic or beyond so many strips. */
#define BOUNDS(most) \
    __launch_bounds__(THREADS, TENSOR_CORES && STRIPS + (sizeof(X) != sizeof(Y)) <= most ? 2 : 1)
/* Cut across its rows or its columns, a tile gives each thread this many values. */
const int SHARE = WIDTH * HEIGHT / THREADS;

/* A thread's place: its warp's patch, and its own place in a quad and among an octet of those. */
__device__ inline int strip() { return threadIdx.x / WARP % STRIPS; }
__device__ inline int group() { return threadIdx.x / WARP / STRIPS; }
__device__ inline int in_quad() { return threadIdx.x % QUAD; }
__device__ inline int in_octet() { return threadIdx.x % WARP / QUAD; }

/* The same number, but the compiler will not work out what follows from it ahead of a loop. For a
   step that is rare, that would only fill the registers. */
__device__ inline int afresh(int number)
{
    asm volatile("" : "+r"(number));
    return number;
}

struct Rows {
    const Matrix<X> &x;
    const Matrix<Y> &y;
    const Matrix<double> &weights;
    /* Each member of the batch has this many blocks, which take its tiles in turn. */
    int parts;

    __device__ Index member() const { return blockIdx.x / parts; }
};

/* `(value - shift - low) * multiplier`, for the columns that each of these has. */
struct Standardisation {
    const Matrix<T> &shift, &low, &multiplier;
};

struct Tile {
    const T (*values)[PITCH];
    /* Zero for the rows beyond the end. A row with no weight is read as zeros. */
    const double *weights;
    Index first_row;
    bool is_last;
};

__device__ const Y ZERO_AND_ONE[] = {0, 1};

/* One column of [x, y, 1], or of the zeros beyond. */
struct Column {
    const char *top;
    Index step;
    bool is_of_x;

    template <typename Value>
    __device__ static Column within(const Matrix<Value> &matrix, Index member, int at, bool is_x)
    {
        const Index step = matrix.row_step * (Index)sizeof(Value);
        return {(const char *)&matrix.at(member, 0, at), step, is_x};
    }

    __device__ static Column of(const Rows &rows, int column)
    {
        const int p = rows.x.columns, q = p + rows.y.columns;
        if (column < p)
            return within(rows.x, rows.member(), column, true);
        if (column < q)
            return within(rows.y, rows.member(), column - p, false);
        return {(const char *)&ZERO_AND_ONE[column == q], 0, false};
    }

    __device__ Stored operator[](Index row) const
    {
        const char *const value = top + row * step;
        const bool is_as_y = sizeof(X) == sizeof(Y) || !is_of_x;
        return is_as_y ? widen<Stored>(__ldg((Y *)value)) : widen<Stored>(__ldg((X *)value));
    }
};

/* A thread's part of a tile, on its way from memory. */
struct Loading {
    Column columns[PATCH / OCTET];
    Stored values[PATCH / QUAD][PATCH / OCTET];
    double weight;

    __device__ static int row(int i) { return group() * PATCH + i * QUAD + in_quad(); }
    __device__ static int column(int j) { return strip() * PATCH + j * OCTET + in_octet(); }

    __device__ void start(const Rows &rows, Index first)
    {
        const int length = min(rows.x.rows - first, (Index)HEIGHT);
#pragma unroll
        for (int i = 0; i < PATCH / QUAD; i++)
#pragma unroll
            for (int j = 0; j < PATCH / OCTET; j++)
                /* Repeating the last row costs less than a test for each value. */
                values[i][j] = columns[j][first + min(row(i), length - 1)];
        const bool has_row = threadIdx.x < length;
        weight = has_row ? weight_of(rows.weights, rows.member(), first + threadIdx.x) : 0;
    }
};

/* Every thread of the block calls `visit(tile)` for each of the block's tiles. */
template <typename Visit>
__device__ inline void for_each_tile(const Rows &rows, const Standardisation &how, Visit visit)
{
    __shared__ T values[HEIGHT][PITCH], shift[WIDTH], low[WIDTH], multiplier[WIDTH];
    /* The next tile's weights are written while slower warps still read this one's. */
    __shared__ double weights[2][HEIGHT];
    const Index member = rows.member(), step = (Index)rows.parts * HEIGHT;
    if (threadIdx.x < WIDTH) {
        shift[threadIdx.x] = how.shift.of_column(member, threadIdx.x, 0);
        low[threadIdx.x] = how.low.of_column(member, threadIdx.x, 0);
        multiplier[threadIdx.x] = how.multiplier.of_column(member, threadIdx.x, 1);
    }

    Loading next = {{Column::of(rows, Loading::column(0)), Column::of(rows, Loading::column(1))}};
    Index first = (Index)(blockIdx.x % rows.parts) * HEIGHT;
    next.start(rows, first);
    for (int turn = 0; first < rows.x.rows; first += step, turn ^= 1) {
        if (threadIdx.x < HEIGHT)
            weights[turn][threadIdx.x] = next.weight;
        __syncthreads();
#pragma unroll
        for (int i = 0; i < PATCH / QUAD; i++)
#pragma unroll
            for (int j = 0; j < PATCH / OCTET; j++) {
                const int r = Loading::row(i), c = Loading::column(j);
                const T value = weights[turn][r] == 0 ? 0 : widen<T>(next.values[i][j]);
                values[r][c] = (value - shift[c] - low[c]) * multiplier[c];
            }
        const bool is_last = first + step >= rows.x.rows;
        if (!is_last)
            next.start(rows, first + step);
        __syncthreads();
        visit(Tile{values, weights[turn], first, is_last});
    }
}

#if TENSOR_CORES && defined(__CUDA_ARCH__)
/* C += A B for 16 x 4 and 4 x 8 matrices, spread over a warp. With o and q a thread's place in the
   octet and the quad, it gives A[o][q], A[o + 8][q] and B[q][o], and holds C[o][2q], C[o][2q + 1]
   and the same of row o + 8. The tests define this for the host. */
__device__ inline void tensor_product(double (&c)[4], double upper, double lower, double b)
{
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3},{%4,%5},{%6},{%0,%1,%2,%3};"
        : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
        : "d"(upper), "d"(lower), "d"(b));
#else
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1},{%4},{%6},{%0,%1};\n\t"
        "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%2,%3},{%5},{%6},{%2,%3};"
        : "+&d"(c[0]), "+&d"(c[1]), "+&d"(c[2]), "+&d"(c[3])
        : "d"(upper), "d"(lower), "d"(b));
#endif
}
#endif

/* A patch of sums, spread over a warp as the tensor cores want it. */
struct Patch {
    T halves[2][4];

    /* Add the product of `left(i, k)` and `right(k, j)`, over a quad of k. */
    template <typename Left, typename Right> __device__ void add_product(Left left, Right right)
    {
#if TENSOR_CORES
        const T upper = left(in_octet(), in_quad()), lower = left(in_octet() + OCTET, in_quad());
#pragma unroll
        for (int half = 0; half < 2; half++)
            tensor_product(halves[half], upper, lower, right(in_quad(), half * OCTET + in_octet()));
#else
#pragma unroll
        for (int k = 0; k < QUAD; k++)
            for_each([&](int i, int j, T &sum) { sum = fma(left(i, k), right(k, j), sum); });
#endif
    }

    /* Call `visit(i, j, sum)` for the entries that this thread holds. */
    template <typename Visit> __device__ void for_each(Visit visit)
    {
#pragma unroll
        for (int half = 0; half < 2; half++)
#pragma unroll
            for (int at = 0; at < 4; at++) {
                const int i = at / 2 * OCTET + in_octet();
                visit(i, half * OCTET + 2 * in_quad() + at % 2, halves[half][at]);
            }
    }
};

/* Call `put(row, column, value)` for each entry of `tile @ matrix + offset`. */
template <typename Put>
__device__ inline void for_each_image(const Tile &tile, Index member, const Matrix<T> &matrix,
                                      const Matrix<T> &offset, Put put)
{
    const int depth = matrix.rows, width = matrix.columns;
#if TENSOR_CORES
    const int top = group() * PATCH;
    for (int start = strip() * PATCH; start < width; start += WIDTH) {
        Patch images = {};
        for (int from = 0; from < depth; from += QUAD)
            images.add_product([&](int i, int k) { return tile.values[top + i][from + k]; },
                               [&](int k, int j) {
                                   const bool is_within = from + k < depth && start + j < width;
                                   return is_within ? matrix.at(member, from + k, start + j) : 0;
                               });
        images.for_each([&](int i, int j, T sum) {
            if (start + j < width)
                put(top + i, start + j, sum + offset.of_column(member, start + j, 0));
        });
    }
#else
    /* Arithmetic is dear on such a card, so none is spent on filling a patch. */
    for (int entry = threadIdx.x; entry < HEIGHT * width; entry += THREADS) {
        const int row = entry % HEIGHT, column = entry / HEIGHT;
        T sum = 0;
        for (int k = 0; k < depth; k++)
            sum = fma(tile.values[row][k], matrix.at(member, k, column), sum);
        put(row, column, sum + offset.of_column(member, column, 0));
    }
#endif
}
