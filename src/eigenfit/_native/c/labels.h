/* Sums of the rows that share a label. */

#pragma once

#include "tiles.h"

/* out: a row for each label, padded to PAD columns, with the sum of its rows times their weights.
   indices: each row's label as int32. A negative one leaves the row out. */
FUNCTION void sums_by_label(const Task *task)
{
    const Job *job = task->job;
    const Matrix out = job->out, indices = job->indices;
    Tile tile = shaped(tile_rows(task, task->left.length), task->left.length);
    if (!ALLOCATE(task, &tile))
        return;
    FOR_EACH_TILE(rows, task, tile.rows) {
        Tile z = read_tile(task, tile, rows, task->left);
        double weights[TILE_ROWS];
        read_weights(task, z, rows, weights);
        for (Index i = 0; i < z.rows; i++) {
            int32_t label = *(int32_t *)entry(&indices, task->member, rows.start + i, 0);
            if (label >= out.rows) {
                refuse_index(task);
                return;
            }
            if (label < 0)
                continue;
            double *sum = entry(&out, task->slot, label, task->left.start);
            Vector weight = splat(weights[i]);
            for (Index j = 0; j < z.columns; j += LANES)
                store(sum + j, multiply_add(load(row_of(z, i) + j), weight, load(sum + j)));
        }
    }
}
