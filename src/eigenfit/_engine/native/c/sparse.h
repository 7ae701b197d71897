/* Products of a matrix X in compressed sparse rows with a thin dense one. */

#pragma once

#include "tiles.h"

/* One row of X. */
typedef struct {
    const int32_t *columns;
    const void *values;
    Index length;
} SparseRow;

INLINE Vector stored_value(SparseRow row, Index k, Type type)
{
    return splat(type == FLOAT32 ? ((const float *)row.values)[k] : ((const double *)row.values)[k]);
}

/* For `width` columns of the scores from `first` on. A constant keeps them in registers. */
INLINE void sparse_row_products(const Task *task, Index i, SparseRow row, Index first, int width,
                                Type type)
{
    enum { MOST = 2 * PAD / LANES };
    const Matrix operand = task->job->operand, out = task->job->out;
    double *scores = task->job->scores.data ? entry(&task->job->scores, 0, i, first) : NULL;
    Vector sums[MOST], others[MOST] = {0};
    UNROLLED for (int v = 0; v < width / LANES; v++)
        sums[v] = scores ? load(scores + v * LANES) : splat(0);
    if (operand.data) {
        /* Two sets of sums in turn, so that each addition need not wait for the last. */
        for (Index k = 0; k < row.length; k++) {
            const double *right = entry(&operand, 0, row.columns[k], first);
            Vector value = stored_value(row, k, type);
            UNROLLED for (int v = 0; v < width / LANES; v++) {
                Vector sum = multiply_add(value, load(right + v * LANES), sums[v]);
                sums[v] = others[v];
                others[v] = sum;
            }
        }
        double weight = term(task, &task->job->weights, i, 1);
        UNROLLED for (int v = 0; v < width / LANES; v++) {
            sums[v] = (sums[v] + others[v]) * weight;
            if (scores)
                store(scores + v * LANES, sums[v]);
        }
    }
    for (Index k = 0; out.rows && k < row.length; k++) {
        double *image = entry(&out, task->slot, row.columns[k], first);
        Vector value = stored_value(row, k, type);
        UNROLLED for (int v = 0; v < width / LANES; v++)
            store(image + v * LANES, multiply_add(value, sums[v], load(image + v * LANES)));
    }
}

/* With an operand V, the scores S become W (S + X V). If `out` has rows, it gains Xᵀ S. All three
   are padded to PAD columns. X is `starts` (int64), `indices` (int32) and the values y, each one
   row; x gives only the number of rows, and the panel the number of columns. Without S, it starts
   from zero and is not kept. */
INLINE void sparse_products_as(const Task *task, Type type)
{
    const Job *job = task->job;
    const int64_t *starts = entry(&job->starts, 0, 0, 0);
    FOR_EACH_TILE(rows, task, MIN_TILE_ROWS)
        for (Index i = rows.start; i < end_of(rows); i++) {
            if (starts[i] < 0 || starts[i] > starts[i + 1] || starts[i + 1] > job->y.columns) {
                refuse_index(task);
                return;
            }
            SparseRow row = {(int32_t *)job->indices.data + starts[i],
                             entry(&job->y, 0, 0, starts[i]), starts[i + 1] - starts[i]};
            uint32_t last = 0;
            for (Index k = 0; k < row.length; k++)
                last = (uint32_t)row.columns[k] > last ? (uint32_t)row.columns[k] : last;
            if (last >= task->left.length) {
                refuse_index(task);
                return;
            }
            Index first = 0, width = larger(job->scores.columns, job->operand.columns);
            for (; first + 2 * PAD <= width; first += 2 * PAD)
                sparse_row_products(task, i, row, first, 2 * PAD, type);
            if (first < width)
                sparse_row_products(task, i, row, first, PAD, type);
        }
}

FUNCTION void sparse_products(const Task *task)
{
    if (task->job->y.type == FLOAT32)
        sparse_products_as(task, FLOAT32);
    else
        sparse_products_as(task, FLOAT64);
}
