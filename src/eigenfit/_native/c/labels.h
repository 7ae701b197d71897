/* Sums of the rows that share a label. `indices` holds each row's label, and a negative one
   leaves the row out. `out` is padded to PAD columns. */

#pragma once

#include "tiles.h"

/* Adds the tile, which starts at row `start`, to `out`. Label zero goes to this row and column. */
FUNCTION void add_by_label(const Task *task, Tile tile, Index start, Index row, Index column)
{
    const Matrix out = task->job->out, indices = task->job->indices;
    for (Index i = 0; i < tile.rows; i++) {
        const void *from = entry(&indices, task->member, start + i, 0);
        int64_t label = indices.type == INT32 ? *(const int32_t *)from : *(const int64_t *)from;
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
