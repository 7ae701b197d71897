/* Reading rows into a tile: a small row-major matrix of doubles that stays in the cache.
   This is the only code that knows how x and y are laid out. */

#pragma once

#include "vector.h"

#include <math.h>

enum {
    /* A sum runs down one tile before it joins the total, so this is also its longest run. */
    TILE_ROWS = 128,
    MIN_TILE_ROWS = 16,
    /* Where reading is the whole cost, a tile is about as much as a core can fetch at once. */
    TILE_VALUES = 768,
    /* Beyond this many columns, a taller tile would outgrow the second-level cache. */
    WIDE_COLUMNS = 1024,
};

typedef struct {
    double *values;
    Index rows, columns, step;
} Tile;

INLINE double *row_of(Tile tile, Index row) { return tile.values + row * tile.step; }
INLINE Index size_of(Tile tile) { return round_up(tile.rows, PAD) * tile.step; }
INLINE void clear(Tile tile) { memset(tile.values, 0, sizeof(double) * (size_t)size_of(tile)); }

/* A tile without its memory. Rows have a spare vector, and an odd number of cache lines so that a
   column does not crowd into a few of the cache's sets. */
INLINE Tile shaped(Index rows, Index columns)
{
    return (Tile){NULL, rows, columns, (round_up(columns, PAD) + PAD) | PAD};
}

/* Gives each of the tiles, up to a NULL, its part of the scratch memory. */
FUNCTION bool allocate(const Task *task, Tile *const tiles[])
{
    Index size = 0;
    for (Tile *const *tile = tiles; *tile; tile++)
        size += size_of(**tile);
    double *memory = scratch(task, size);
    for (Tile *const *tile = tiles; memory && *tile; memory += size_of(**tile++))
        (*tile)->values = memory;
    return memory != NULL;
}
#define ALLOCATE(task, ...) allocate(task, (Tile *const[]){__VA_ARGS__, NULL})

INLINE Index item_size(Type type) { return type == FLOAT64 || type == INT64 ? 8 : 4; }

/* The rows in a tile of so many columns. With none given, as many as a tile ever has. */
INLINE Index tile_rows(const Task *task, Index columns)
{
    const Matrix *x = &task->job->x;
    Index rows = round_up(TILE_VALUES / larger(columns, 1) + 1, MIN_TILE_ROWS);
    /* Each column should be a stretch of several cache lines, however many there are. */
    if (x->column_step != item_size(x->type))
        rows = larger(rows, columns > WIDE_COLUMNS ? 2 * MIN_TILE_ROWS : TILE_ROWS / 2);
    return smaller(smaller(rows, TILE_ROWS), task->rows.length);
}

INLINE Index end_of(Span span) { return span.start + span.length; }

/* The next `length` rows of the task after `rows`, or as many as are left. */
INLINE Span after(const Task *task, Span rows, Index length)
{
    return (Span){end_of(rows), smaller(length, end_of(task->rows) - end_of(rows))};
}

#define FOR_EACH_TILE(rows, task, most)                                                            \
    for (Span rows = after(task, (Span){(task)->rows.start, 0}, most);                             \
         rows.length > 0 && !stopped(task); rows = after(task, rows, most))

INLINE Vector load_shift(const double *shift, Index column, Index columns)
{
    return shift ? load_some(shift + column, FLOAT64, columns - column) : splat(0);
}

INLINE void copy_row_major(Tile tile, const char *from, Index step, Type type, const double *shift)
{
    Index whole = tile.columns / LANES * LANES, rest = tile.columns - whole, size = item_size(type);
    Vector last_shift = rest ? load_shift(shift, whole, tile.columns) : splat(0);
    for (Index i = 0; i < tile.rows; i++) {
        const char *source = from + i * step;
        double *row = row_of(tile, i);
        for (Index j = 0; j < whole; j += LANES) {
            Vector values = load_some(source + j * size, type, LANES);
            store(row + j, shift ? values - load(shift + j) : values);
        }
        if (rest)
            store(row + whole, load_some(source + whole * size, type, rest) - last_shift);
    }
}

INLINE void copy_column_major(Tile tile, const char *from, Index step, Type type,
                              const double *shift)
{
    for (Index j = 0; j < tile.columns; j += LANES) {
        Vector shifts = load_shift(shift, j, tile.columns);
        for (Index i = 0; i < tile.rows; i += LANES) {
            const char *corner = from + j * step + i * item_size(type);
            Vector square[LANES];
            UNROLLED for (int k = 0; k < LANES; k++) {
                bool inside = j + k < tile.columns;
                square[k] = inside ? load_some(corner + k * step, type, tile.rows - i) : splat(0);
            }
            transpose(square);
            UNROLLED for (int k = 0; k < LANES; k++)
                store(row_of(tile, i + k) + j, square[k] - shifts);
        }
    }
}

INLINE void copy_as(Tile tile, const char *from, Index row_step, Index column_step, Type type,
                    const double *shift)
{
    if (tile.columns > 1 && column_step == item_size(type))
        copy_row_major(tile, from, row_step, type, shift);
    else if (tile.columns > 1 && row_step == item_size(type))
        copy_column_major(tile, from, column_step, type, shift);
    else
        for (Index j = 0; j < tile.columns; j++) {
            double by = shift ? shift[j] : 0;
            for (Index i = 0; i < tile.rows; i++)
                row_of(tile, i)[j] = load_one(from + i * row_step + j * column_step, type) - by;
        }
}

/* Fills the tile from a corner of the matrix, less any shift. It may write over the padding. */
FUNCTION void copy(Tile tile, const Matrix *matrix, const void *corner, const double *shift)
{
    if (matrix->type == FLOAT32)
        copy_as(tile, corner, matrix->row_step, matrix->column_step, FLOAT32, shift);
    else
        copy_as(tile, corner, matrix->row_step, matrix->column_step, FLOAT64, shift);
}

INLINE const double *terms(const Task *task, const Matrix *matrix, Index row, Index column)
{
    return matrix->data ? entry(matrix, task->member, row, column) : NULL;
}

INLINE double term(const Task *task, const Matrix *matrix, Index row, double otherwise)
{
    return matrix->data ? load_one(entry(matrix, task->member, row, 0), matrix->type) : otherwise;
}

/* Fills the tile with these rows and columns of [x, y, 1], shifted and scaled but not weighted. */
FUNCTION Tile read_tile(const Task *task, Tile tile, Span rows, Span columns)
{
    const Job *job = task->job;
    tile.rows = rows.length;
    tile.columns = 0;
    Index first = columns.start;
    for (int is_y = 0; is_y < 2; is_y++) {
        const Matrix *matrix = is_y ? &job->y : &job->x;
        Tile piece = {tile.values + tile.columns, tile.rows, 0, tile.step};
        piece.columns = smaller(matrix->columns - first, columns.length - tile.columns);
        if (piece.columns > 0) {
            const double *shift = terms(task, &job->shift, 0, columns.start + tile.columns);
            copy(piece, matrix, entry(matrix, task->member, rows.start, first), shift);
            tile.columns += piece.columns;
        }
        first = larger(first - matrix->columns, 0);
    }
    if (job->low.data) {
        const double *low = terms(task, &job->low, 0, columns.start);
        for (Index i = 0; i < tile.rows; i++)
            for (Index j = 0; j < tile.columns; j++)
                row_of(tile, i)[j] -= low[j];
    }
    if (job->row_shift.data || job->row_scale.data)
        for (Index i = 0; i < tile.rows; i++) {
            double shift = term(task, &job->row_shift, rows.start + i, 0);
            double low = term(task, &job->row_low, rows.start + i, 0);
            double scale = term(task, &job->row_scale, rows.start + i, 1), *row = row_of(tile, i);
            for (Index j = 0; j < tile.columns; j += LANES)
                store(row + j, (load(row + j) - shift - low) * scale);
        }
    if (tile.columns < columns.length) {
        for (Index i = 0; i < tile.rows; i++)
            store(row_of(tile, i) + tile.columns, (Vector){1});
        tile.columns++;
    }
    return tile;
}

INLINE bool is_weighted(const Job *job) { return job->weights.data || job->drop_missing; }

/* The weight of each row, and how many were dropped as missing. To find those, the tile must hold
   whole rows with their column of ones, after which the padding is zero. */
FUNCTION Index read_weights(const Task *task, Tile tile, Span rows, double weights[TILE_ROWS])
{
    const Matrix *given = &task->job->weights;
    if (given->data)
        copy((Tile){weights, rows.length, 1, 1}, given, terms(task, given, rows.start, 0), NULL);
    else
        for (Index i = 0; i < rows.length; i++)
            weights[i] = 1;
    if (!task->job->drop_missing)
        return 0;
    Index dropped = 0;
    for (Index i = 0; i < rows.length; i++) {
        int missing = isnan(weights[i]);
        for (Index j = 0; j < tile.columns; j += LANES) {
            Vector values = load(row_of(tile, i) + j);
            missing |= HAS_NAN(values);
        }
        weights[i] = missing ? 0 : weights[i];
        dropped += missing != 0;
    }
    return dropped;
}

/* A factor of zero clears its row, whatever that held. */
FUNCTION void scale_rows(Tile tile, const double *factors)
{
    for (Index i = 0; i < tile.rows; i++) {
        double *row = row_of(tile, i);
        if (factors[i] == 1)
            continue;
        for (Index j = 0; j < tile.columns; j += LANES)
            store(row + j, factors[i] == 0 ? splat(0) : load(row + j) * factors[i]);
    }
}

/* Adds the tile to `out` from this row and column on, and clears it. */
FUNCTION void flush(const Task *task, Tile tile, Index row, Index column)
{
    for (Index i = 0; i < tile.rows; i++) {
        double *to = entry(&task->job->out, task->slot, row + i, column);
        for (Index j = 0; j < tile.columns; j += LANES) {
            Vector sum = load_some(to + j, FLOAT64, tile.columns - j) + load(row_of(tile, i) + j);
            store_some(to + j, FLOAT64, tile.columns - j, sum);
        }
    }
    clear(tile);
}
