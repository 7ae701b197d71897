/* Products of tiles, a patch of the result at a time, with the patch held in registers. */

#pragma once

#include "tiles.h"

/* Terms summed at once. Longer runs would leave the cache, and let rounding build up. */
enum { MAX_DEPTH = 256 };

/* The left factor, which may be a tile or its transpose. */
typedef struct {
    const double *values;
    Index row_step, depth_step;
} Left;

INLINE void add_patch(int rows, int vectors, Tile c, Left a, Tile b, Ahead *ahead, Index lines)
{
    Vector sums[PATCH_ROWS][PATCH_VECTORS] = {0};
    fetch(ahead, lines);
    for (Index k = 0; k < b.rows; k++) {
        Vector right[PATCH_VECTORS];
        UNROLLED for (int j = 0; j < vectors; j++) right[j] = load(row_of(b, k) + j * LANES);
        UNROLLED for (int i = 0; i < rows; i++) {
            Vector left = splat(a.values[i * a.row_step + k * a.depth_step]);
            UNROLLED for (int j = 0; j < vectors; j++)
                sums[i][j] = multiply_add(left, right[j], sums[i][j]);
        }
    }
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < vectors; j++)
            store(row_of(c, i) + j * LANES, load(row_of(c, i) + j * LANES) + sums[i][j]);
}

/* The patch's size must be a constant for its sums to stay in registers. */
INLINE void add_strip(int rows, Tile c, Left a, Tile b, Ahead *ahead, Index lines)
{
    if (PATCH_VECTORS > 2 && c.columns > 2 * LANES)
        add_patch(rows, PATCH_VECTORS, c, a, b, ahead, lines);
    else if (c.columns > LANES)
        add_patch(rows, 2, c, a, b, ahead, lines);
    else
        add_patch(rows, 1, c, a, b, ahead, lines);
}

/* c += a b. If `lower`, only the patches that reach the diagonal or lie below it. */
INLINE void add_patches(Tile c, Left a, Tile b, bool lower, Ahead *ahead)
{
    enum { WIDTH = PATCH_VECTORS * LANES };
    Index patches = round_up(c.rows, PATCH_ROWS) / PATCH_ROWS * (round_up(c.columns, WIDTH) / WIDTH);
    patches *= round_up(b.rows, MAX_DEPTH) / MAX_DEPTH;
    Index lines = ahead->lines * (1 + lower) / larger(patches + lower, 1) + 1;
    for (Index k = 0; k < b.rows; k += MAX_DEPTH)
        for (Index j = 0; j < c.columns; j += WIDTH)
            for (Index i = lower ? j / PATCH_ROWS * PATCH_ROWS : 0; i < c.rows; i += PATCH_ROWS) {
                Index columns = (lower ? smaller(i + PATCH_ROWS, c.columns) : c.columns) - j;
                Tile patch = {row_of(c, i) + j, PATCH_ROWS, columns, c.step};
                Tile right = {row_of(b, k) + j, smaller(b.rows - k, MAX_DEPTH), columns, b.step};
                Left left = {a.values + i * a.row_step + k * a.depth_step, a.row_step, a.depth_step};
                if (c.rows - i > PATCH_ROWS / 2)
                    add_strip(PATCH_ROWS, patch, left, right, ahead, lines);
                else
                    add_strip(PATCH_ROWS / 2, patch, left, right, ahead, lines);
            }
}

/* c += a b */
FUNCTION void add_product(Tile c, Tile a, Tile b, Ahead *ahead)
{
    add_patches(c, (Left){a.values, a.step, 1}, b, false, ahead);
}

/* c += aᵀ b, or its lower triangle if a is b. */
FUNCTION void add_cross(Tile c, Tile a, Tile b, Ahead *ahead)
{
    add_patches(c, (Left){a.values, 1, a.step}, b, a.values == b.values, ahead);
}
