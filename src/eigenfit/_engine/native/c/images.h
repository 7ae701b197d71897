/* Sums over the images of the rows under a small matrix, which are never stored whole. */

#pragma once

#include "labels.h"
#include "projection.h"

/* Each row of [x, y, 1] times the operand is [c, t, e], and its share s is its weight times the
   square of constants[0]. Its length is s c·c.

   out: Σ s t c, then Σ s e c, then the lower triangle of Σ (s e c)ᵀ (s e c). With `indices`, that
   triangle gives way to a row for each label: Σ [s e c, 1, length] over the rows that have weight.
   tally: how many lengths exceed constants[1], their sum, and the greatest of the others. */
FUNCTION void image_sums(const Task *task)
{
    const Job *job = task->job;
    const double *constants = terms(task, &job->constants, 0, 0);
    Index q = job->out.columns - 2, most = tile_rows(task, 0), tiles = 0;
    Tile tile = shaped(most, task->left.length), images = shaped(most, q + 2);
    Tile factors = shaped(most, 2), mixed = shaped(2, q), squares = shaped(q, q);
    if (!ALLOCATE(task, &tile, &images, &factors, &mixed, &squares))
        return;
    clear(mixed);
    clear(squares);
    squares.rows = job->indices.data ? 0 : q;
    double long_rows = 0, long_sum = 0, greatest = 0;

    FOR_EACH_TILE(rows, task, most) {
        Tile z = read_tile(task, tile, rows, task->left), c = first_rows(images, rows.length);
        double weights[TILE_ROWS], scales[TILE_ROWS], lengths[TILE_ROWS];
        read_weights(task, z, rows, weights);
        if (is_weighted(job)) {
            for (Index i = 0; i < z.rows; i++)
                scales[i] = weights[i] != 0;
            scale_rows(z, scales);
        }
        Ahead ahead = following(task, rows, task->left);
        clear(c);
        add_product(c, z, operand_rows(task, 0, z.columns), &ahead);

        c.columns = q;
        square_rows(c, lengths);
        for (Index i = 0; i < c.rows; i++) {
            double share = weights[i] * constants[0] * constants[0];
            row_of(factors, i)[0] = share * row_of(c, i)[q];
            row_of(factors, i)[1] = scales[i] = share * row_of(c, i)[q + 1];
            lengths[i] *= share;
            if (lengths[i] > constants[1]) {
                long_rows++;
                long_sum += lengths[i];
            } else if (lengths[i] > greatest)
                greatest = lengths[i];
        }
        add_cross(mixed, factors, c, &ahead);

        scale_rows(c, scales);
        if (job->indices.data) {
            for (Index i = 0; i < c.rows; i++) {
                row_of(c, i)[q] = weights[i] > 0;
                row_of(c, i)[q + 1] = lengths[i];
            }
            add_by_label(task, first_rows(images, rows.length), rows.start, 2, 0);
        } else
            add_cross(squares, c, c, &ahead);
        if (++tiles % TILES_PER_RUN == 0 || end_of(rows) == end_of(task->rows)) {
            flush(task, mixed, 0, 0);
            flush(task, squares, 2, 0);
        }
    }
    memcpy(entry(&job->tally, task->slot, 0, 0), (double[]){long_rows, long_sum, greatest},
           3 * sizeof(double));
}
