/* Weighted sums down the rows of [x, y, 1]. */

#pragma once

#include "multiply.h"

/* Sums join `out` after this many tiles, so that no chain of additions is long. */
enum { TILES_PER_RUN = 32 };

/* The logarithm of a long product, taking few logarithms. */
typedef struct {
    double logarithm, product;
} LogProduct;

INLINE void include_factor(LogProduct *total, double factor)
{
    /* The product of two numbers within this factor of one cannot overflow or underflow. */
    const double safe = 0x1p500, product = total->product * factor;
    if (product > 1 / safe && product < safe)
        total->product = product;
    else
        *total = (LogProduct){total->logarithm + log(total->product) + log(factor), 1};
}

typedef struct {
    Index kept, dropped;
    LogProduct weights;
} Tally;

/* Scales the tile by the roots of its weights, and leaves those in `roots`. */
FUNCTION void weigh(const Task *task, Tile tile, Span rows, double roots[TILE_ROWS], Tally *tally)
{
    tally->dropped += read_weights(task, tile, rows, roots);
    if (task->job->tally.data) {
        Tally own = *tally;
        for (Index i = 0; i < rows.length; i++)
            if (roots[i] > 0) {
                own.kept++;
                include_factor(&own.weights, roots[i]);
            }
        *tally = own;
    }
    if (task->job->weights.data)
        for (Index i = 0; i < rows.length; i++)
            roots[i] = sqrt(roots[i]);
    scale_rows(tile, roots);
}

/* tally: the rows of positive weight, those missing, and the log of the weights' product. */
INLINE void write_tally(const Task *task, Tally tally)
{
    if (!task->job->tally.data || task->left.start || task->right.start)
        return;
    double *out = entry(&task->job->tally, task->slot, 0, 0);
    out[0] = (double)tally.kept;
    out[1] = (double)tally.dropped;
    out[2] = tally.weights.logarithm + log(tally.weights.product);
}

/* shift: the weighted mean of some evenly spaced rows, or zero if that is not finite. It starts
   from a real row, so a constant column gives its value exactly. */
FUNCTION void centres(const Task *whole)
{
    enum { STRIDE = 16, MIN_SAMPLE = 16 };
    Job job = *whole->job;
    Index wanted = larger(job.x.rows / STRIDE, smaller(job.x.rows, MIN_SAMPLE));
    Span rows = {0, smaller(wanted, TILE_ROWS)};
    Tile tile = shaped(rows.length, whole->left.length);
    if (!rows.length || !ALLOCATE(whole, &tile))
        return;
    Index stride = job.x.rows / rows.length;
    for (Matrix **each = (Matrix *[]){&job.x, &job.y, &job.weights, NULL}; *each; each++)
        if ((*each)->data) {
            (*each)->data = entry(*each, 0, stride / 2, 0);
            (*each)->row_step *= stride;
        }
    job.shift.data = NULL;
    Task sample = *whole;
    sample.job = &job;
    tile = read_tile(&sample, tile, rows, whole->left);

    double weights[TILE_ROWS], weight = 0;
    read_weights(&sample, tile, rows, weights);
    Index heaviest = 0;
    for (Index i = 0; i < rows.length; i++) {
        heaviest = weights[i] > weights[heaviest] ? i : heaviest;
        weight += weights[i];
    }
    double *out = entry(&whole->job->shift, whole->member, 0, whole->left.start);
    for (Index j = 0; j < tile.columns; j += LANES) {
        Vector anchor = load(row_of(tile, heaviest) + j), sum = splat(0);
        for (Index i = 0; i < rows.length; i++)
            if (weights[i] != 0)
                sum = multiply_add(load(row_of(tile, i) + j) - anchor, splat(weights[i]), sum);
        Vector centre = anchor + sum / weight;
        store_some(out + j, FLOAT64, tile.columns - j, only((Mask)(centre * 0 == 0), centre));
    }
}

/* out: the sum of each column, and below it the sum of its squares. */
FUNCTION void column_sums(const Task *task)
{
    Tile tile = shaped(tile_rows(task, task->left.length), task->left.length);
    Tile sums = shaped(2, task->left.length);
    if (!ALLOCATE(task, &tile, &sums))
        return;
    clear(sums);
    double roots[TILE_ROWS];
    for (Index i = 0; i < TILE_ROWS; i++)
        roots[i] = 1;
    Tally tally = {.weights.product = 1};
    Index tiles = 0;
    FOR_EACH_TILE(rows, task, tile.rows) {
        Tile z = read_tile(task, tile, rows, task->left);
        if (is_weighted(task->job))
            weigh(task, z, rows, roots, &tally);
        Ahead ahead = following(task, rows, task->left);
        for (Index j = 0; j < z.columns; j += LANES) {
            Vector sum = splat(0), squares = splat(0);
            fetch(&ahead, z.rows * LANES / PAD + 1);
            for (Index i = 0; i < z.rows; i++) {
                Vector values = load(row_of(z, i) + j);
                sum = multiply_add(values, splat(roots[i]), sum);
                squares = multiply_add(values, values, squares);
            }
            store(row_of(sums, 0) + j, load(row_of(sums, 0) + j) + sum);
            store(row_of(sums, 1) + j, load(row_of(sums, 1) + j) + squares);
        }
        if (++tiles % TILES_PER_RUN == 0)
            flush(task, sums, 0, task->left.start);
    }
    flush(task, sums, 0, task->left.start);
    write_tally(task, tally);
}

/* Copies the task's panel of `out`, from below the diagonal, to its place above. */
INLINE void mirror(const Task *task)
{
    const Matrix *out = &task->job->out;
    for (Index j = task->right.start; j < end_of(task->right); j++) {
        double *row = entry(out, task->slot, j, 0);
        for (Index i = larger(task->left.start, j + 1); i < end_of(task->left); i++)
            row[i] = *(double *)entry(out, task->slot, i, j);
    }
}

/* Adds the products of these rows of [x, y, 1], which are `columns` wide, to `sums`. */
INLINE void add_narrow_as(const Task *task, Span rows, Tile sums, Type type, int columns)
{
    enum { LOOKAHEAD_BYTES = 2048 };
    const Matrix x = task->job->x, y = task->job->y;
    const char *from = entry(&x, task->member, rows.start, 0);
    const char *response = y.data ? entry(&y, task->member, rows.start, 0) : from;
    Vector shift = load_shift(terms(task, &task->job->shift, 0, 0), 0, columns);
    Vector products[LANES] = {0};
    Mask is_y = {0};
    is_y[x.columns] = -(y.data != NULL);
    shift[columns - 1] = -1;
    for (Index i = 0; i < rows.length; i++, from += x.row_step, response += y.row_step) {
        __builtin_prefetch((const void *)((uintptr_t)from + LOOKAHEAD_BYTES));
        __builtin_prefetch((const void *)((uintptr_t)response + LOOKAHEAD_BYTES / PAD));
        Vector z = load_some(from, type, x.columns) + only(is_y, splat(load_one(response, type)));
        z -= shift;
        UNROLLED for (int k = 0; k < columns; k++)
            products[k] = multiply_add(splat(z[k]), z, products[k]);
    }
    UNROLLED for (int k = 0; k < columns; k++) add_to(row_of(sums, k), FLOAT64, products[k]);
}

/* A row that fits one vector needs no tile. Its width must be a constant to stay in registers. */
FUNCTION void add_narrow(const Task *task, Span rows, Tile sums)
{
    UNROLLED for (int columns = 2; columns <= LANES; columns++)
        if (columns == sums.columns && task->job->x.type == FLOAT32)
            add_narrow_as(task, rows, sums, FLOAT32, columns);
        else if (columns == sums.columns)
            add_narrow_as(task, rows, sums, FLOAT64, columns);
}

INLINE bool is_narrow(const Task *task)
{
    const Job *job = task->job;
    Index columns = job->x.columns + job->y.columns + 1;
    bool plain = !(is_weighted(job) || job->low.data || job->row_shift.data || job->row_scale.data);
    bool packed = job->x.columns == 1 || job->x.column_step == item_size(job->x.type);
    bool one_y = !job->y.data || (job->y.columns == 1 && job->y.type == job->x.type);
    bool whole = task->left.length == columns && task->right.length == columns;
    return columns <= LANES && whole && plain && packed && one_y;
}

/* Adds the products of these rows to `sums`, by way of the tiles `left` and `right`. */
INLINE void add_tiles(const Task *task, Span rows, Tile left, Tile right, Tile sums, bool symmetric,
                      Tally *tally)
{
    const Job *job = task->job;
    bool diagonal = task->left.start == task->right.start;
    Tile a = read_tile(task, left, rows, task->left);
    Tile b = diagonal ? a : read_tile(task, right, rows, task->right);
    if (is_weighted(job)) {
        double roots[TILE_ROWS];
        weigh(task, a, rows, roots, tally);
        if (!diagonal)
            scale_rows(b, roots);
    }
    Ahead ahead = following(task, rows, task->right);
    ahead.twin = symmetric ? (task->left.start - task->right.start) * job->x.column_step : 0;
    (job->in_floats ? add_cross_in_floats : add_cross)(sums, a, b, &ahead);
}

/* out: the products of the left columns with the right ones. Either the panels cover a lower
   triangle and the last is on its diagonal, or they set y against x. */
FUNCTION void cross(const Task *task)
{
    const Job *job = task->job;
    const int64_t *last = entry(&job->panels, 0, job->panels.rows - 1, 0);
    bool symmetric = last[0] == last[2], diagonal = task->left.start == task->right.start;
    Index row = task->left.start - (symmetric ? 0 : job->x.columns);
    /* With this many columns the arithmetic outweighs the reading, and long tiles suit it. */
    bool is_wide = task->right.length > 4 * PAD;
    bool in_registers = is_narrow(task);
    Index length = tile_rows(task, is_wide || in_registers ? 0 : task->right.length);
    Tile left = shaped(length, task->left.length), sums = shaped(left.columns, task->right.length);
    Tile right = shaped(diagonal ? 0 : length, task->right.length);
    if (!ALLOCATE(task, &left, &right, &sums))
        return;
    clear(sums);
    Tally tally = {.weights.product = 1};
    Index tiles = 0;
    FOR_EACH_TILE(rows, task, length) {
        if (in_registers)
            add_narrow(task, rows, sums);
        else
            add_tiles(task, rows, left, right, sums, symmetric, &tally);
        if (++tiles % TILES_PER_RUN == 0)
            flush(task, sums, row, task->right.start);
    }
    flush(task, sums, row, task->right.start);
    if (symmetric)
        mirror(task);
    write_tally(task, tally);
}

/* Both steps while a small member is in the cache. Each member must be a single task. */
FUNCTION void centred_cross(const Task *task)
{
    centres(task);
    cross(task);
}
