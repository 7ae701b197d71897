/* Residuals and their products with x in double-word arithmetic (Ogita, Rump and Oishi 2005).
   Every rounding here is deliberate, so the build forbids contraction and fast-math. */

#pragma once

#include "ahead.h"

typedef struct {
    Vector high, low;
} DoubleWord;

INLINE DoubleWord two_sum(Vector a, Vector b)
{
    Vector high = a + b, b_part = high - a;
    return (DoubleWord){high, (a - (high - b_part)) + (b - b_part)};
}

INLINE DoubleWord two_product(Vector a, Vector b)
{
    Vector high = a * b;
#ifdef FUSED
    return (DoubleWord){high, FUSED(a, b, -high)};
#else
    /* Veltkamp's split into halves whose products are exact. */
    Vector big_a = a * (0x1p27 + 1), big_b = b * (0x1p27 + 1);
    Vector a1 = big_a - (big_a - a), a2 = a - a1, b1 = big_b - (big_b - b), b2 = b - b1;
    return (DoubleWord){high, a1 * b1 - high + a1 * b2 + a2 * b1 + a2 * b2};
#endif
}

INLINE DoubleWord times(DoubleWord a, DoubleWord b)
{
    DoubleWord product = two_product(a.high, b.high);
    product.low = multiply_add(a.high, b.low, multiply_add(a.low, b.high, product.low));
    return product;
}

/* The low word grows with every term, so a long sum must be `renormalised` as it goes. */
INLINE DoubleWord plus(DoubleWord a, DoubleWord b)
{
    DoubleWord sum = two_sum(a.high, b.high);
    return (DoubleWord){sum.high, a.low + (sum.low + b.low)};
}

INLINE DoubleWord renormalised(DoubleWord a) { return two_sum(a.high, a.low); }

/* Lanes run down the rows here, so each row of a tile holds a column of the data. */
enum { STRIP_ROWS = 32, STRIP_VECTORS = STRIP_ROWS / LANES, TERMS_PER_RENORMALISATION = 4 };

typedef struct {
    Tile high, low;
} Strip;

INLINE DoubleWord word_at(Strip strip, Index row, Index vector)
{
    return (DoubleWord){load(row_of(strip.high, row) + vector * LANES),
                        load(row_of(strip.low, row) + vector * LANES)};
}

INLINE void set_word(Strip strip, Index row, Index vector, DoubleWord word)
{
    store(row_of(strip.high, row) + vector * LANES, word.high);
    store(row_of(strip.low, row) + vector * LANES, word.low);
}

/* Columns of x or y less their shifts, with no rounding, and zeros where the weight is zero. */
FUNCTION void read_strip(const Task *task, Strip strip, const Matrix *matrix, Span rows,
                         Index first, const double *shift, const double *weights)
{
    Matrix turned = *matrix;
    turned.row_step = matrix->column_step;
    turned.column_step = matrix->row_step;
    strip.high.columns = rows.length;
    copy(strip.high, &turned, entry(matrix, task->member, rows.start, first), NULL);
    for (Index j = 0; j < strip.high.rows; j++)
        for (Index v = 0; v < STRIP_VECTORS; v++) {
            DoubleWord word = two_sum(word_at(strip, j, v).high, splat(-shift[j]));
            Mask kept = (Mask)(load(weights + v * LANES) != 0);
            set_word(strip, j, v, (DoubleWord){only(kept, word.high), only(kept, word.low)});
        }
}

INLINE void accumulate(Strip sums, Index row, DoubleWord term)
{
    set_word(sums, row, 0, renormalised(plus(word_at(sums, row, 0), term)));
}

/* `model` holds p + 2 high words and then as many low ones: -coef, -level, and y's scale. */
INLINE void residuals_of(DoubleWord *residuals, Strip x, Strip y, Index response,
                         const double *model)
{
    Index p = x.high.rows;
    const double *lows = model + p + 2;
    for (Index v = 0; v < STRIP_VECTORS; v++) {
        DoubleWord sum = word_at(y, response, v);
        sum = (DoubleWord){sum.high * model[p + 1], sum.low * model[p + 1]};
        residuals[v] = plus(sum, (DoubleWord){splat(model[p]), splat(lows[p])});
    }
    for (Index j = 0; j < p; j++) {
        DoubleWord coef = {splat(model[j]), splat(lows[j])};
        bool is_due = (p - 1 - j) % TERMS_PER_RENORMALISATION == 0;
        UNROLLED for (Index v = 0; v < STRIP_VECTORS; v++) {
            residuals[v] = plus(residuals[v], times(word_at(x, j, v), coef));
            residuals[v] = is_due ? renormalised(residuals[v]) : residuals[v];
        }
    }
}

/* The panel is a span of responses. Each has a row of the operand, laid out for `residuals_of`,
   and a like row of `out`: the weighted sums of its residuals times x, 1 and themselves. */
FUNCTION void residual_products(const Task *task)
{
    const Job *job = task->job;
    Index p = job->x.columns, m = task->left.length, first = task->left.start;
    Strip x = {shaped(p, STRIP_ROWS), shaped(p, STRIP_ROWS)};
    Strip y = {shaped(m, STRIP_ROWS), shaped(m, STRIP_ROWS)};
    Strip sums = {{NULL, m * (p + 2), LANES, LANES}, {NULL, m * (p + 2), LANES, LANES}};
    if (!ALLOCATE(task, &x.high, &x.low, &y.high, &y.low, &sums.high, &sums.low))
        return;
    clear(sums.high);
    clear(sums.low);
    const double *shift = terms(task, &job->shift, 0, 0);
    FOR_EACH_TILE(rows, task, STRIP_ROWS) {
        double weights[STRIP_ROWS];
        for (Index i = 0; i < STRIP_ROWS; i++)
            weights[i] = i < rows.length ? term(task, &job->weights, rows.start + i, 1) : 0;
        read_strip(task, x, &job->x, rows, 0, shift, weights);
        read_strip(task, y, &job->y, rows, first, shift + p + first, weights);
        Ahead ahead = following(task, rows, (Span){0, p});
        for (Index r = 0; r < m; r++) {
            DoubleWord residuals[STRIP_VECTORS], total = {0}, squares = {0};
            residuals_of(residuals, x, y, r, terms(task, &job->operand, first + r, 0));
            for (Index v = 0; v < STRIP_VECTORS; v++) {
                DoubleWord weight = {load(weights + v * LANES), splat(0)};
                DoubleWord weighted = times(residuals[v], weight);
                total = plus(total, weighted);
                squares.high = multiply_add(weighted.high, residuals[v].high, squares.high);
                residuals[v] = weighted;
            }
            for (Index j = 0; j < p; j++) {
                DoubleWord sum = times(word_at(x, j, 0), residuals[0]);
                fetch(&ahead, STRIP_ROWS / PAD + 1);
                UNROLLED for (Index v = 1; v < STRIP_VECTORS; v++)
                    sum = plus(sum, times(word_at(x, j, v), residuals[v]));
                accumulate(sums, r * (p + 2) + j, sum);
            }
            accumulate(sums, r * (p + 2) + p, total);
            accumulate(sums, r * (p + 2) + p + 1, squares);
        }
    }
    for (Index row = 0; row < sums.high.rows; row++) {
        DoubleWord lanes = word_at(sums, row, 0), sum = {0};
        for (int k = 0; k < LANES; k++)
            sum = renormalised(plus(sum, (DoubleWord){splat(lanes.high[k]), splat(lanes.low[k])}));
        double *out = entry(&job->out, task->slot, first + row / (p + 2), row % (p + 2));
        out[0] = sum.high[0];
        out[p + 2] = sum.low[0];
    }
}
