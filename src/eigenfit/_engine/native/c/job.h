/* What a kernel is asked to do, and the piece of it that one thread takes at a time. */

#ifndef EIGENFIT_JOB_H
#define EIGENFIT_JOB_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef ptrdiff_t Index;

typedef enum { FLOAT64, FLOAT32, INT64, INT32 } Type;

/* A matrix for each member of a batch, wherever it lies in memory. Steps are in bytes. */
typedef struct {
    char *data; /* NULL if the matrix is absent, and then it has no columns. */
    Type type;
    Index rows, columns;
    Index member_step, row_step, column_step;
} Matrix;

static inline void *entry(const Matrix *matrix, Index member, Index row, Index column)
{
    return matrix->data + member * matrix->member_step + row * matrix->row_step +
           column * matrix->column_step;
}

typedef struct {
    /* The rows are [x, y, 1], read as ((rows - shift - low) - row_shift - row_low) * row_scale.
       Only x is required. x, y and weights have any layout and either float type. */
    Matrix x, y, shift, low, row_shift, row_low, row_scale;
    /* A row is dropped if its weight is zero or, with `drop_missing`, if it holds a NaN. */
    Matrix weights;
    bool drop_missing;
    /* Whether `cross` may sum each tile in float32. All other arithmetic is in float64. */
    bool in_floats;

    /* Each kernel says what these are to it. They are float64, with contiguous rows. */
    Matrix operand, offset, constants, scores, tally, out;
    Matrix indices, starts; /* These two hold integers. */

    /* There is a task for each member, part of the rows, and row of `panels`. Nothing here
       depends on the number of threads, so neither does any bit of the result. */
    Index members, parts;
    Matrix panels;
} Job;

typedef struct {
    Index start, length;
} Span;

typedef struct Worker Worker;

typedef struct {
    const Job *job;
    Worker *worker;
    Index member, part;
    Index slot; /* Which member of `out` takes the sums of this part. */
    Span rows, left, right; /* The last two are the panel's columns. */
} Task;

typedef void Kernel(const Task *task);

typedef struct {
    const char *name;
    Kernel *kernel;
} NamedKernel;

/* Memory aligned for any vector, valid until the next call. NULL ends the job with an error. */
double *scratch(const Task *task, Index doubles);

/* Whether to give up. Kernels ask after every tile. */
bool stopped(const Task *task);

/* Ends the job because an index points outside its array. */
void refuse_index(const Task *task);

typedef enum { DONE, INTERRUPTED, OUT_OF_MEMORY, BAD_INDEX } Outcome;

/* Runs every task. Now and then the calling thread asks `interrupted(context)`. */
Outcome run_tasks(const Job *job, Kernel *kernel, int threads, bool (*interrupted)(void *),
                  void *context);

static inline Index smaller(Index a, Index b) { return a < b ? a : b; }
static inline Index larger(Index a, Index b) { return a > b ? a : b; }
static inline Index round_up(Index n, Index unit) { return (n + unit - 1) / unit * unit; }

#endif
