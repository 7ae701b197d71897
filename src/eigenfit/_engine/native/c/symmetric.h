/* A symmetric matrix times a few vectors, reading one triangle in place. Each entry serves its own
   row, as a term of a dot product, and its mirror image's. Short sums are in the matrix's type. */

#pragma once

#include "projection.h"

enum {
    /* A piece of the matrix has this many rows, of this many registers each. */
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

/* What a group of vectors needs, packed so that one pointer reaches it all. */
typedef struct {
    struct {
        Vector vectors[GROUP], mirrored[GROUP];
    } strip[STRIP];
    /* For each row of the band: the vectors' entries, in the matrix's type, and their products. */
    double own[BAND][GROUP];
    Vector dots[GROUP][BAND];
} Group;

INLINE void add_stack(Type type, Piece piece, Index i, Group *group, bool odd)
{
    const char *rows[STACK];
    UNROLLED for (int r = 0; r < STACK; r++)
        rows[r] = piece.values + smaller(i + r, piece.last_row) * piece.step;
    /* Each group fetches half of these rows of the next piece, since a burst would stall it. */
    Index ahead = STRIP * (Index)sizeof(Vector) + odd * piece.step;
    Vector sums[STACK][GROUP] = {0};
    for (Index j = 0; j < piece.registers; j++) {
        Vector a[STACK];
        UNROLLED for (int r = 0; r < STACK; r++) {
            const char *from = rows[r] + j * (Index)sizeof *a;
            memcpy(&a[r], from, sizeof *a);
            if (r % 2 == 0)
                __builtin_prefetch((void *)((uintptr_t)from + (uintptr_t)ahead), 0, 2);
        }
        UNROLLED for (int k = 0; k < GROUP; k++) {
            Vector v = group->strip[j].vectors[k], image = group->strip[j].mirrored[k];
            UNROLLED for (int r = 0; r < STACK; r++) {
                sums[r][k] = multiply_add_as(type, a[r], v, sums[r][k]);
                image = add_term(type, &group->own[i + r][k], a[r], image);
            }
            group->strip[j].mirrored[k] = image;
        }
    }
    UNROLLED for (int k = 0; k < GROUP; k++)
        UNROLLED for (int r = 0; r < STACK; r++) group->dots[k][i + r] += folded(type, sums[r][k]);
}

/* A square on the diagonal is read whole, so only a piece below it has a mirror image. */
INLINE void add_piece(const Task *task, Type type, Piece piece, Group *groups)
{
    const Job *job = task->job;
    for (Index k = 0; k < job->y.rows; k++) {
        const char *vector = entry(&job->y, 0, k, piece.column);
        for (Index j = 0; j < piece.registers; j++, vector += sizeof(Vector)) {
            memcpy(&groups[k / GROUP].strip[j].vectors[k % GROUP], vector, sizeof(Vector));
            groups[k / GROUP].strip[j].mirrored[k % GROUP] = splat(0);
        }
    }
    for (Index i = 0; i <= piece.last_row; i += STACK)
        for (Index g = 0; g < job->y.rows / GROUP; g++)
            add_stack(type, piece, i, groups + g, g % 2);
    for (Index k = 0; piece.column < piece.row && k < job->out.rows; k++) {
        double *out = entry(&job->out, task->slot, k, piece.column);
        for (Index j = 0; j < piece.registers; j++)
            add_to(out + j * lanes_of(type), type, groups[k / GROUP].strip[j].mirrored[k % GROUP]);
    }
}

INLINE void symmetric_times_as(const Task *task, Type type)
{
    const Job *job = task->job;
    const Matrix *x = &job->x;
    Index lanes = lanes_of(type), size = item_size(type), count = job->y.rows / GROUP;
    double *square = scratch(task, BAND * BAND + count * (Index)(sizeof(Group) / sizeof(double)));
    if (!square)
        return;
    Group *groups = (Group *)(square + BAND * BAND);
    /* The parts take bands in turn, because the bands grow longer. */
    for (Index i = task->part * BAND; i < x->rows && !stopped(task); i += job->parts * BAND) {
        Index rows = smaller(BAND, x->rows - i);
        for (Index k = 0; k < job->y.rows; k++)
            for (Index r = 0; r < BAND; r++) {
                Group *group = groups + k / GROUP;
                memcpy(&group->own[r][k % GROUP], entry(&job->y, 0, k, i + r), (size_t)size);
                group->dots[k % GROUP][r] = splat(0);
            }
        for (Index j = 0; j < i; j += STRIP * lanes) {
            Index registers = smaller(STRIP, (i - j) / lanes);
            Piece piece = {entry(x, 0, i, j), x->row_step, rows - 1, registers, i, j};
            add_piece(task, type, piece, groups);
        }
        /* The last square may be ragged, so each is copied among zeros. */
        memset(square, 0, BAND * BAND * sizeof *square);
        for (Index r = 0; r < rows; r++)
            memcpy(square + r * BAND, entry(x, 0, i + r, i), (size_t)(rows * size));
        Piece piece = {(char *)square, BAND * sizeof *square, rows - 1, BAND / lanes, i, i};
        add_piece(task, type, piece, groups);
        for (Index k = 0; k < job->out.rows; k++)
            for (Index r = 0; r < rows; r += LANES)
                add_to(entry(&job->out, task->slot, k, i + r), FLOAT64,
                       sums_of_lanes(groups[k / GROUP].dots[k % GROUP] + r));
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
