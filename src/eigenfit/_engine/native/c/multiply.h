/* Products of tiles, a patch of the result at a time, with the patch held in registers. */

#pragma once

#include "ahead.h"

/* Terms summed at once. Longer runs would leave the cache, and let rounding build up. */
enum { MAX_DEPTH = 256 };

/* A factor of a product: a tile or its transpose. Steps are in bytes. */
typedef struct {
    const char *values;
    Index step, depth_step;
} Factor;

/* In float32 a Vector is just the register, and holds twice as many values. */
INLINE Index lanes_of(Type type) { return type == FLOAT32 ? 2 * LANES : LANES; }

INLINE Vector add_term(Type type, const void *left, Vector right, Vector sum)
{
    if (type == FLOAT32)
        return (Vector)multiply_add_floats(splat_float(left), (Floats)right, (Floats)sum);
    return multiply_add(splat(*(const double *)left), right, sum);
}

INLINE void add_to(double *to, Type type, Vector sum)
{
    float floats[2 * LANES];
    memcpy(floats, &sum, sizeof floats);
    UNROLLED for (Index j = 0; j < lanes_of(type); j += LANES)
        store(to + j, load(to + j) + (type == FLOAT32 ? load_some(floats + j, type, LANES) : sum));
}

typedef struct {
    Tile c;
    Factor a, b;
    Index depth;
    Ahead *ahead;
    Index lines; /* This patch's share of those to fetch. */
} Patch;

INLINE void add_patch(Type type, int rows, int vectors, Patch patch)
{
    Vector sums[PATCH_ROWS][PATCH_VECTORS] = {0};
    /* A burst of fetches would stall the arithmetic, so they go one to a term where they can. */
    Ahead ahead = *patch.ahead;
    fetch(&ahead, patch.lines - patch.depth);
    for (Index k = 0; k < patch.depth; k++) {
        if (k < patch.lines)
            fetch(&ahead, 1);
        const double *b = (const void *)(patch.b.values + k * patch.b.depth_step);
        Vector right[PATCH_VECTORS];
        UNROLLED for (int j = 0; j < vectors; j++) right[j] = load(b + j * LANES);
        UNROLLED for (int i = 0; i < rows; i++) {
            const char *left = patch.a.values + i * patch.a.step + k * patch.a.depth_step;
            UNROLLED for (int j = 0; j < vectors; j++)
                sums[i][j] = add_term(type, left, right[j], sums[i][j]);
        }
    }
    *patch.ahead = ahead;
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < vectors; j++)
            add_to(row_of(patch.c, i) + j * lanes_of(type), type, sums[i][j]);
}

/* The patch's size must be a constant for its sums to stay in registers. */
INLINE void add_strip(Type type, int rows, Patch patch)
{
    if (PATCH_VECTORS > 2 && patch.c.columns > 2 * lanes_of(type))
        add_patch(type, rows, PATCH_VECTORS, patch);
    else if (patch.c.columns > lanes_of(type))
        add_patch(type, rows, 2, patch);
    else
        add_patch(type, rows, 1, patch);
}

INLINE Factor from(Factor factor, Index index, Index k)
{
    factor.values += index * factor.step + k * factor.depth_step;
    return factor;
}

INLINE Index pieces(Index length, Index piece) { return (length + piece - 1) / piece; }

/* c += a b. If `lower`, only the patches that reach the diagonal or lie below it. */
INLINE void add_patches(Type type, Tile c, Factor a, Factor b, Index depth, bool lower,
                        Ahead *ahead)
{
    Index width = PATCH_VECTORS * lanes_of(type);
    Index patches = pieces(c.rows, PATCH_ROWS) * pieces(c.columns, width);
    patches *= pieces(depth, MAX_DEPTH);
    Index lines = ahead->lines * (1 + lower) / larger(patches + lower, 1) + 1;
    for (Index k = 0; k < depth; k += MAX_DEPTH)
        for (Index j = 0; j < c.columns; j += width)
            for (Index i = lower ? j / PATCH_ROWS * PATCH_ROWS : 0; i < c.rows; i += PATCH_ROWS) {
                Index columns = (lower ? smaller(i + PATCH_ROWS, c.columns) : c.columns) - j;
                Tile corner = {row_of(c, i) + j, PATCH_ROWS, columns, c.step};
                Index terms = smaller(depth - k, MAX_DEPTH);
                Patch patch = {corner, from(a, i, k), from(b, j, k), terms, ahead, lines};
                if (c.rows - i > PATCH_ROWS / 2)
                    add_strip(type, PATCH_ROWS, patch);
                else
                    add_strip(type, PATCH_ROWS / 2, patch);
            }
}

INLINE Factor columns_of(Tile tile, Type type)
{
    return (Factor){(const char *)tile.values, item_size(type), tile.step * item_size(FLOAT64)};
}

/* c += a b */
FUNCTION void add_product(Tile c, Tile a, Tile b, Ahead *ahead)
{
    Factor rows = {(const char *)a.values, a.step * item_size(FLOAT64), item_size(FLOAT64)};
    add_patches(FLOAT64, c, rows, columns_of(b, FLOAT64), b.rows, false, ahead);
}

/* c += aᵀ b, or its lower triangle if a is b. */
FUNCTION void add_cross(Tile c, Tile a, Tile b, Ahead *ahead)
{
    bool lower = a.values == b.values;
    add_patches(FLOAT64, c, columns_of(a, FLOAT64), columns_of(b, FLOAT64), b.rows, lower, ahead);
}

/* Rounds each row to floats at its own start. Zeros fill the last vector of them. */
INLINE void narrow(Tile tile)
{
    for (Index i = 0; i < tile.rows; i++) {
        double *row = row_of(tile, i);
        for (Index j = 0; j < round_up(tile.columns, 2 * LANES); j += LANES) {
            float floats[LANES];
            store_some(floats, FLOAT32, LANES, j < tile.columns ? load(row + j) : splat(0));
            memcpy(row + j / 2, floats, sizeof floats);
        }
    }
}

/* The same as `add_cross` in half the time, with each tile's sum in float32. It spoils a and b. */
FUNCTION void add_cross_in_floats(Tile c, Tile a, Tile b, Ahead *ahead)
{
    bool lower = a.values == b.values;
    narrow(a);
    if (!lower)
        narrow(b);
    add_patches(FLOAT32, c, columns_of(a, FLOAT32), columns_of(b, FLOAT32), b.rows, lower, ahead);
}
