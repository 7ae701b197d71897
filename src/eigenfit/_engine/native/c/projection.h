/* Products of the rows Z with a thin matrix V, the operand. Its rows are padded to PAD columns. */

#pragma once

#include "sums.h"

/* These rows of the operand, in place, with as many columns as `out` has. */
INLINE Tile operand_rows(const Task *task, Index start, Index length)
{
    const Job *job = task->job;
    Index step = job->operand.row_step / (Index)sizeof(double);
    return (Tile){entry(&job->operand, task->member, start, 0), length, job->out.columns, step};
}

INLINE Tile first_rows(Tile tile, Index rows)
{
    tile.rows = rows;
    return tile;
}

INLINE void write_as(const Task *task, Tile tile, Index start, Type type)
{
    const Matrix out = task->job->out;
    if (tile.columns > 1 && out.column_step == item_size(type))
        for (Index i = 0; i < tile.rows; i++)
            for (Index j = 0; j < tile.columns; j += LANES)
                store_some(entry(&out, task->member, start + i, j), type, tile.columns - j,
                           load(row_of(tile, i) + j));
    else
        for (Index j = 0; j < tile.columns; j += LANES)
            for (Index i = 0; i < tile.rows; i += LANES) {
                Vector square[LANES];
                UNROLLED for (int k = 0; k < LANES; k++) square[k] = load(row_of(tile, i + k) + j);
                transpose(square);
                UNROLLED for (int k = 0; k < LANES; k++)
                    if (j + k < tile.columns)
                        store_some(entry(&out, task->member, start + i, j + k), type, tile.rows - i,
                                   square[k]);
            }
}

/* out: Z V + offset, row-major or column-major, in either float type. */
FUNCTION void project(const Task *task)
{
    const Job *job = task->job;
    Tile tile = shaped(tile_rows(task, task->left.length), task->left.length);
    Tile scores = shaped(tile.rows, job->out.columns), v = operand_rows(task, 0, tile.columns);
    if (!ALLOCATE(task, &tile, &scores))
        return;
    const double *offset = terms(task, &job->offset, 0, 0);
    FOR_EACH_TILE(rows, task, tile.rows) {
        Tile z = read_tile(task, tile, rows, task->left), s = first_rows(scores, rows.length);
        for (Index j = 0; j < s.columns; j += LANES) {
            Vector start = load_shift(offset, j, s.columns);
            for (Index i = 0; i < s.rows; i++)
                store(row_of(s, i) + j, start);
        }
        Ahead ahead = following(task, rows, task->left);
        add_product(s, z, v, &ahead);
        if (job->out.type == FLOAT32)
            write_as(task, s, rows.start, FLOAT32);
        else
            write_as(task, s, rows.start, FLOAT64);
    }
}

/* Lane k of the result is the sum of the lanes of vector k. */
INLINE Vector sums_of_lanes(Vector square[LANES])
{
    Vector sum = splat(0);
    transpose(square);
    UNROLLED for (int k = 0; k < LANES; k++) sum += square[k];
    return sum;
}

INLINE void dot_rows_as(const Task *task, Type type)
{
    enum { LOOKAHEAD_BYTES = 4096 };
    const Matrix x = task->job->x, out = task->job->out;
    const double *v = terms(task, &task->job->operand, 0, 0);
    const double *shift = terms(task, &task->job->shift, 0, 0);
    double offset = term(task, &task->job->offset, 0, 0);
    Index size = item_size(type);
    Index rows_ahead = round_up(LOOKAHEAD_BYTES / (x.columns * size), LANES);
    uintptr_t ahead = (uintptr_t)(rows_ahead ? rows_ahead * x.row_step : LOOKAHEAD_BYTES / LANES);
    FOR_EACH_TILE(rows, task, tile_rows(task, x.columns / PAD))
        for (Index i = rows.start; i < end_of(rows); i += LANES) {
            Vector square[LANES] = {0};
            const char *first = entry(&x, task->member, i, 0);
            Index last = end_of(rows) - 1 - i;
            for (Index j = 0; j < x.columns; j += LANES) {
                Vector by = load_shift(shift, j, x.columns), right = load(v + j);
                UNROLLED for (int k = 0; k < LANES; k++) {
                    const char *from = first + smaller(k, last) * x.row_step + j * size;
                    __builtin_prefetch((const void *)((uintptr_t)from + ahead));
                    Vector left = load_some(from, type, x.columns - j) - by;
                    square[k] = multiply_add(left, right, square[k]);
                }
            }
            Vector dots = sums_of_lanes(square) + offset;
            store_some(entry(&out, task->member, i, 0), out.type, last + 1, dots);
        }
}

/* The same for a row-major x and one vector, which is the operand's row. That needs no tile. */
FUNCTION void dot_rows(const Task *task)
{
    if (task->job->x.type == FLOAT32)
        dot_rows_as(task, FLOAT32);
    else
        dot_rows_as(task, FLOAT64);
}

/* The sum of the squares in each row of a tile, which needs no padding. */
INLINE void square_rows(Tile tile, double *out)
{
    for (Index i = 0; i < tile.rows; i += LANES) {
        Vector square[LANES] = {0};
        for (Index j = 0; j < tile.columns; j += LANES)
            UNROLLED for (int k = 0; k < LANES; k++) {
                double *row = row_of(tile, smaller(i + k, tile.rows - 1));
                Vector values = load_some(row + j, FLOAT64, tile.columns - j);
                square[k] = multiply_add(values, values, square[k]);
            }
        store_some(out + i, FLOAT64, tile.rows - i, sums_of_lanes(square));
    }
}

/* out: the same for x, which is float64 and row-major. */
FUNCTION void row_squares(const Task *task)
{
    const Matrix *x = &task->job->x;
    Index step = x->row_step / item_size(FLOAT64);
    FOR_EACH_TILE(rows, task, TILE_ROWS)
        square_rows((Tile){entry(x, task->member, rows.start, 0), rows.length, x->columns, step},
                    entry(&task->job->out, task->member, rows.start, 0));
}

/* Sums as long as a row of x, without the spare vector that would double their size. */
INLINE Tile image_of(const Job *job)
{
    return (Tile){NULL, job->out.rows, job->out.columns, round_up(job->out.columns, PAD)};
}

/* out: Zᵀ W Z V, reading each tile once for both products. */
FUNCTION void gram_times(const Task *task)
{
    const Job *job = task->job;
    Tile tile = shaped(tile_rows(task, task->left.length), task->left.length);
    Tile scores = shaped(tile.rows, job->out.columns), image = image_of(job);
    if (!ALLOCATE(task, &tile, &scores, &image))
        return;
    clear(image);
    Index tiles = 0;
    FOR_EACH_TILE(rows, task, tile.rows) {
        Tile z = read_tile(task, tile, rows, task->left), s = first_rows(scores, rows.length);
        double roots[TILE_ROWS];
        if (is_weighted(job))
            weigh(task, z, rows, roots, &(Tally){0});
        Ahead ahead = following(task, rows, task->left);
        ahead.lines /= 2;
        clear(s);
        add_product(s, z, operand_rows(task, 0, z.columns), &ahead);
        add_cross(image, z, s, &ahead);
        if (++tiles % TILES_PER_RUN == 0)
            flush(task, image, 0, 0);
    }
    flush(task, image, 0, 0);
}

/* out: Z times the operand's row, column by column, in either float type. */
FUNCTION void standardise(const Task *task)
{
    const Job *job = task->job;
    Tile tile = shaped(tile_rows(task, task->left.length), task->left.length);
    if (!ALLOCATE(task, &tile))
        return;
    const double *multiplier = terms(task, &job->operand, 0, task->left.start);
    FOR_EACH_TILE(rows, task, tile.rows) {
        Tile z = read_tile(task, tile, rows, task->left);
        for (Index i = 0; i < z.rows; i++) {
            char *out = entry(&job->out, task->member, rows.start + i, task->left.start);
            for (Index j = 0; j < z.columns; j += LANES)
                store_some(out + j * job->out.column_step, job->out.type, z.columns - j,
                           load(row_of(z, i) + j) * load(multiplier + j));
        }
    }
}
