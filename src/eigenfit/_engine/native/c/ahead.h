/* The cache lines of the next tile. Fetching them during the arithmetic hides their latency. */

#pragma once

#include "tiles.h"

enum { CACHE_LINE = 64, SMALL_MEMBER_VALUES = 16384 };

/* Stretches of memory, `bytes` long and `step` apart. */
typedef struct {
    uintptr_t stretch;
    Index step, stretches, bytes, fetched, lines;
    Index twin; /* If not zero, each stretch has another this many bytes further on. */
} Ahead;

INLINE Ahead ahead_of(const Task *task, Index member, Span rows, Span columns)
{
    const Matrix *x = &task->job->x;
    Index size = item_size(x->type), width = smaller(columns.length, x->columns - columns.start);
    bool by_rows = x->column_step == size;
    if (rows.length <= 0 || width <= 0 || !(by_rows || x->row_step == size))
        return (Ahead){0};
    Ahead ahead = {
        .stretch = (uintptr_t)entry(x, member, rows.start, columns.start),
        .step = by_rows ? x->row_step : x->column_step,
        .stretches = by_rows ? rows.length : width,
        .bytes = (by_rows ? width : rows.length) * size,
    };
    if (ahead.step == ahead.bytes) {
        ahead.bytes *= ahead.stretches;
        ahead.stretches = 1;
    }
    /* A stretch need not start on a line, so it may reach into one more. */
    ahead.bytes = round_up(ahead.bytes, CACHE_LINE) + CACHE_LINE;
    ahead.lines = ahead.stretches * ahead.bytes / CACHE_LINE;
    return ahead;
}

/* What follows these rows: in a batch of small members, the same rows of the next. */
INLINE Ahead following(const Task *task, Span rows, Span columns)
{
    const Job *job = task->job;
    if (task->member + 1 < job->members && job->x.rows * job->x.columns <= SMALL_MEMBER_VALUES)
        return ahead_of(task, task->member + 1, rows, columns);
    return ahead_of(task, task->member, after(task, rows, rows.length), columns);
}

INLINE void fetch(Ahead *ahead, Index lines)
{
    for (; lines > 0 && ahead->stretches > 0; lines--) {
        uintptr_t line = ahead->stretch + (uintptr_t)ahead->fetched;
        __builtin_prefetch((const void *)line, 0, 2);
        if (ahead->twin)
            __builtin_prefetch((const void *)(line + (uintptr_t)ahead->twin), 0, 2);
        ahead->fetched += CACHE_LINE;
        if (ahead->fetched == ahead->bytes) {
            ahead->fetched = 0;
            ahead->stretch += (uintptr_t)ahead->step;
            ahead->stretches--;
        }
    }
}
