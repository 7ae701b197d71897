/* A symmetric matrix times a few vectors, reading one triangle in place. Each entry serves its own
   row, as a term of a dot product, and its mirror image's. Short sums are in the matrix's type. */

#pragma once

#include "projection.h"

enum {
    /* A tile has this many rows, of this many registers each, and fits the first-level cache. */
    BAND = 32,
    STRIP = 16,
    /* This many rows are multiplied by this many vectors at once. */
    STACK = PATCH_ROWS / 2,
    GROUP = 4,
};

INLINE Vector multiply_add_as(Type type, Vector a, Vector b, Vector c)
{
    if (type == FLOAT32)
        return (Vector)multiply_add_floats((Floats)a, (Floats)b, (Floats)c);
    return multiply_add(a, b, c);
}

/* As doubles whose sum is that of the register's values. */
INLINE Vector folded(Type type, Vector sums)
{
    float floats[2 * LANES];
    memcpy(floats, &sums, sizeof floats);
    if (type == FLOAT32)
        return load_some(floats, type, LANES) + load_some(floats + LANES, type, LANES);
    return sums;
}

typedef struct {
    const char *values;
    Index step, last_row, registers;
    Index row, column; /* Where it lies in the matrix. */
} Piece;

/* `dots` has a register for each vector and row, and `mirrored` a strip for each vector. */
INLINE void add_stack(const Job *job, Type type, Piece piece, Index i, Index g, Vector *dots,
                      Vector *mirrored)
{
    const char *rows[STACK], *vectors[GROUP], *own[GROUP];
    UNROLLED for (int r = 0; r < STACK; r++)
        rows[r] = piece.values + smaller(i + r, piece.last_row) * piece.step;
    UNROLLED for (int k = 0; k < GROUP; k++) {
        vectors[k] = entry(&job->y, 0, g + k, piece.column);
        own[k] = entry(&job->y, 0, g + k, piece.row + i);
    }
    Vector sums[STACK][GROUP] = {0};
    for (Index j = 0; j < piece.registers; j++) {
        Index at = j * (Index)sizeof(Vector);
        Vector a[STACK];
        UNROLLED for (int r = 0; r < STACK; r++) {
            if (g == 0)
                __builtin_prefetch((void *)((uintptr_t)(rows[r] + at) + STRIP * sizeof *a), 0, 2);
            memcpy(&a[r], rows[r] + at, sizeof *a);
        }
        UNROLLED for (int k = 0; k < GROUP; k++) {
            Vector v, image = mirrored[(g + k) * STRIP + j];
            memcpy(&v, vectors[k] + at, sizeof v);
            UNROLLED for (int r = 0; r < STACK; r++) {
                sums[r][k] = multiply_add_as(type, a[r], v, sums[r][k]);
                image = add_term(type, own[k] + r * item_size(type), a[r], image);
            }
            mirrored[(g + k) * STRIP + j] = image;
        }
    }
    UNROLLED for (int k = 0; k < GROUP; k++)
        UNROLLED for (int r = 0; r < STACK; r++)
            dots[(g + k) * BAND + i + r] += folded(type, sums[r][k]);
}

/* A square on the diagonal is read whole, so only a piece below it has a mirror image. */
INLINE void add_piece(const Task *task, Type type, Piece piece, Vector *dots, Vector *mirrored)
{
    const Job *job = task->job;
    memset(mirrored, 0, (size_t)job->y.rows * STRIP * sizeof(Vector));
    for (Index i = 0; i <= piece.last_row; i += STACK)
        for (Index g = 0; g < job->y.rows; g += GROUP)
            add_stack(job, type, piece, i, g, dots, mirrored);
    for (Index k = 0; piece.column < piece.row && k < job->out.rows; k++) {
        double *out = entry(&job->out, task->slot, k, piece.column);
        for (Index j = 0; j < piece.registers; j++)
            add_to(out + j * lanes_of(type), type, mirrored[k * STRIP + j]);
    }
}

INLINE void symmetric_times_as(const Task *task, Type type)
{
    const Job *job = task->job;
    const Matrix *x = &job->x;
    Index k = job->y.rows, lanes = lanes_of(type), size = item_size(type);
    double *square = scratch(task, BAND * BAND + k * (BAND + STRIP) * LANES);
    if (!square)
        return;
    Vector *dots = (Vector *)(square + BAND * BAND), *mirrored = dots + k * BAND;
    /* The parts take bands in turn, because the bands grow longer. */
    for (Index i = task->part * BAND; i < x->rows && !stopped(task); i += job->parts * BAND) {
        Index rows = smaller(BAND, x->rows - i);
        memset(dots, 0, (size_t)k * BAND * sizeof(Vector));
        for (Index j = 0; j < i; j += STRIP * lanes) {
            Index registers = smaller(STRIP, (i - j) / lanes);
            Piece piece = {entry(x, 0, i, j), x->row_step, rows - 1, registers, i, j};
            add_piece(task, type, piece, dots, mirrored);
        }
        /* The last square may be ragged, so each is copied among zeros. */
        memset(square, 0, BAND * BAND * sizeof *square);
        for (Index r = 0; r < rows; r++)
            memcpy(square + r * BAND, entry(x, 0, i + r, i), (size_t)(rows * size));
        Piece piece = {(char *)square, BAND * sizeof *square, rows - 1, BAND / lanes, i, i};
        add_piece(task, type, piece, dots, mirrored);
        for (Index g = 0; g < job->out.rows; g++)
            for (Index r = 0; r < rows; r += LANES)
                add_to(entry(&job->out, task->slot, g, i + r), FLOAT64,
                       sums_of_lanes(dots + g * BAND + r));
    }
}

/* out, padded: V x, for one row-major x. y is V in x's type, padded with zeros to whole groups of
   rows and whole bands of columns. */
FUNCTION void symmetric_times(const Task *task)
{
    if (task->job->x.type == FLOAT32)
        symmetric_times_as(task, FLOAT32);
    else
        symmetric_times_as(task, FLOAT64);
}
