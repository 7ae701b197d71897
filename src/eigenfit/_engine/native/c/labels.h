/* Kernels for rows that have labels. `indices` holds them, and a negative one leaves the row out.
   What is kept for each label is padded to PAD columns. */

#pragma once

#include "residuals.h"
#include "sums.h"

/* Labels come in any order, so what they point to is fetched this many rows early. */
enum { LABELS_AHEAD = 8 };

INLINE Index label_at(const Matrix *indices, Index member, Index row, Index column)
{
    const void *from = entry(indices, member, smaller(row, indices->rows - 1), column);
    return indices->type == INT32 ? *(const int32_t *)from : *(const int64_t *)from;
}

INLINE void fetch_for(const void *first, Index label, Index step, Index bytes)
{
    for (Index byte = 0; byte < bytes; byte += 8 * PAD)
        __builtin_prefetch((const void *)((uintptr_t)first + (uintptr_t)label * (uintptr_t)step +
                                          (uintptr_t)byte));
}

/* Adds the tile, which starts at row `start`, to `out`. Label zero goes to this row and column. */
FUNCTION void add_by_label(const Task *task, Tile tile, Index start, Index row, Index column)
{
    const Matrix out = task->job->out, indices = task->job->indices;
    for (Index i = 0; i < tile.rows; i++) {
        Index label = label_at(&indices, task->member, start + i, 0);
        if (label >= out.rows - row) {
            refuse_index(task);
            return;
        }
        if (label < 0)
            continue;
        double *sum = entry(&out, task->slot, row + label, column);
        for (Index j = 0; j < tile.columns; j += LANES)
            store(sum + j, load(sum + j) + load(row_of(tile, i) + j));
    }
}

FUNCTION void sums_by_label(const Task *task)
{
    Tile tile = shaped(tile_rows(task, task->left.length), task->left.length);
    if (!ALLOCATE(task, &tile))
        return;
    FOR_EACH_TILE(rows, task, tile.rows) {
        Tile values = read_tile(task, tile, rows, task->left);
        add_by_label(task, values, rows.start, 0, task->left.start);
    }
}

/* out: for the labels in every column of `indices`, the weighted sums of [x, y], and beside them
   what rounding took from those. A plain sum of a million like values would lose five digits. */
FUNCTION void level_sums(const Task *task)
{
    const Matrix out = task->job->out, indices = task->job->indices;
    Tile tile = shaped(tile_rows(task, task->left.length), task->left.length);
    if (!ALLOCATE(task, &tile))
        return;
    double *first = entry(&out, task->slot, 0, task->left.start), weights[TILE_ROWS];
    Index half = out.columns / 2;
    FOR_EACH_TILE(rows, task, tile.rows) {
        Tile z = read_tile(task, tile, rows, task->left);
        if (is_weighted(task->job)) {
            read_weights(task, z, rows, weights);
            scale_rows(z, weights);
        }
        for (Index i = 0; i < z.rows; i++)
            for (Index f = 0; f < indices.columns; f++) {
                Index label = label_at(&indices, 0, rows.start + i, f);
                Index later = label_at(&indices, 0, rows.start + i + LABELS_AHEAD, f);
                if (label >= out.rows) {
                    refuse_index(task);
                    return;
                }
                if (label < 0)
                    continue;
                fetch_for(first, later, out.row_step, 2 * 8 * PAD);
                double *high = entry(&out, task->slot, label, task->left.start), *low = high + half;
                for (Index j = 0; j < z.columns; j += LANES) {
                    DoubleWord sum = two_sum(load(high + j), load(row_of(z, i) + j));
                    store(high + j, sum.high);
                    store(low + j, load(low + j) + sum.low);
                }
            }
    }
}

/* scores: [x, y] less the operand's row for the label in each column of `indices`. It may be x.
   out: the weighted squares of what was taken. */
FUNCTION void less_levels(const Task *task)
{
    const Matrix rests = task->job->scores, indices = task->job->indices, table = task->job->operand;
    Tile tile = shaped(tile_rows(task, task->left.length), task->left.length);
    Tile sums = shaped(1, task->left.length);
    if (!ALLOCATE(task, &tile, &sums))
        return;
    clear(sums);
    double weights[TILE_ROWS], *squares = sums.values;
    FOR_EACH_TILE(rows, task, tile.rows) {
        Tile z = read_tile(task, tile, rows, task->left);
        read_weights(task, z, rows, weights);
        for (Index i = 0; i < z.rows; i++)
            for (Index j = 0; j < z.columns; j += LANES) {
                Index column = task->left.start + j;
                Vector given = weights[i] == 0 ? splat(0) : load(row_of(z, i) + j);
                DoubleWord rest = {given, splat(0)};
                for (Index f = 0; f < indices.columns && weights[i] != 0; f++) {
                    Index label = larger(label_at(&indices, 0, rows.start + i, f), 0);
                    Index later = label_at(&indices, 0, rows.start + i + LABELS_AHEAD, f);
                    if (label >= table.rows) {
                        refuse_index(task);
                        return;
                    }
                    fetch_for(entry(&table, 0, 0, column), later, table.row_step, 1);
                    Vector effect = load(entry(&table, 0, label, column));
                    rest = plus(rest, (DoubleWord){-effect, splat(0)});
                }
                Vector left = rest.high + rest.low, taken = given - left;
                store_some(entry(&rests, 0, rows.start + i, column), FLOAT64, z.columns - j, left);
                store(squares + j, multiply_add(taken * weights[i], taken, load(squares + j)));
            }
        flush(task, sums, 0, task->left.start);
    }
}

typedef struct {
    double weight, kept, dropped;
    LogProduct weights;
} GroupTally;

/* Welford's update of a group's rows in `out`, which are `width` apart, by a row of q values. */
INLINE void add_to_group(GroupTally *tally, Index width, double *row, Index q, double weight)
{
    double *anchor = (double *)tally + width, *mean = anchor + width, *products = mean + width;
    if (tally->kept++ == 0) {
        tally->weights.product = 1;
        memcpy(anchor, row, sizeof(double) * (size_t)q);
    }
    if (weight != 1)
        include_factor(&tally->weights, weight);
    double share = weight / (tally->weight + weight), factor = share * tally->weight;
    tally->weight += weight;
    for (Index j = 0; j < q; j += LANES) {
        Vector step = load(row + j) - load(anchor + j) - load(mean + j);
        store(mean + j, multiply_add(step, splat(share), load(mean + j)));
        store(row + j, step);
    }
    for (Index k = 0; k < q; k++, products += width)
        for (Index j = 0; j < q; j += LANES)
            store(products + j,
                  multiply_add(load(row + j) * row[k], splat(factor), load(products + j)));
}

/* out: for each label and the q columns of [x, y], q + 3 rows. They are its tally, its first row,
   its mean less that row, and the sums of products about the mean. The panel is [x, y, 1]. */
FUNCTION void group_sums(const Task *task)
{
    const Matrix out = task->job->out, indices = task->job->indices, given = task->job->weights;
    Index q = task->left.length - 1, step = (q + 3) * out.row_step;
    Tile tile = shaped(tile_rows(task, task->left.length), task->left.length);
    if (!ALLOCATE(task, &tile))
        return;
    double weights[TILE_ROWS];
    char *first = entry(&out, task->slot, 0, 0);
    FOR_EACH_TILE(rows, task, tile.rows) {
        Tile z = read_tile(task, tile, rows, task->left);
        read_weights(task, z, rows, weights);
        for (Index i = 0; i < z.rows; i++) {
            Index label = label_at(&indices, 0, rows.start + i, 0);
            if (label >= out.rows / (q + 3)) {
                refuse_index(task);
                return;
            }
            if (label < 0)
                continue;
            fetch_for(first, label_at(&indices, 0, rows.start + i + LABELS_AHEAD, 0), step, step);
            GroupTally *tally = (GroupTally *)(first + label * step);
            if (weights[i] != 0) {
                double weight = weights[i] > 0 ? weights[i] : NAN;
                add_to_group(tally, out.row_step / 8, row_of(z, i), q, weight);
            } else if (task->job->drop_missing) {
                bool missing = isnan(term(task, &given, rows.start + i, 0));
                for (Index j = 0; j < q; j++)
                    missing |= isnan(row_of(z, i)[j]) != 0;
                tally->dropped += missing;
            }
        }
    }
}
