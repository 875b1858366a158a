#include "merge.h"

#include "llmbatch/base/pulse.h"

/* A task has a run of its rows in the first-level cache, and a tile's sums in registers. */
enum { LANES = 8, TILE_ROWS = 4, TILE_VECTORS = 2, TILE_COLUMNS = TILE_VECTORS * LANES };
enum { TASK_ROWS = 32, RUN_COLUMNS = 128, TASKS_PER_THREAD = 4 };

typedef float Vector __attribute__((vector_size(LANES * sizeof(float)), aligned(4), may_alias));

typedef struct {
    const Change *change;
    const Piece *piece;
    float *right; /* [columns / TILE_COLUMNS, rank, TILE_COLUMNS] */
    char *band;
    int64_t first_row, rows; /* of the band */
} Merging;

/* Writes the factor's values for `count` indices from `first` on as [rank, width]. */
static void pack_factor(const Factor *factor, int64_t rank, int64_t first, int64_t count,
                        int64_t width, float *packed) {
    const Tensor *tensor = factor->tensor;
    int64_t run = factor->stride == 1 ? count : 1;
    if (!tensor) {
        packed[0] = 1; /* of a vector, which has one column and rank 1 */
        return;
    }
    for (int64_t k = 0; k < rank; k++) {
        for (int64_t i = 0; i < count; i += run) {
            int64_t index = factor->start + (first + i) * factor->stride + k * factor->rank_stride;
            numbers_to_float(packed + k * width + i,
                             tensor->bytes.data + index * number_type_size(tensor->type),
                             tensor->type, (size_t)run);
        }
    }
}

static void pack_right(void *context, int64_t task, int thread) {
    (void)thread;
    const Merging *merging = context;
    const Change *change = merging->change;
    Extent columns = merging->piece->columns;
    int64_t end = MIN((task + 1) * RUN_COLUMNS, columns.count);
    for (int64_t column = task * RUN_COLUMNS; column < end; column += TILE_COLUMNS) {
        pack_factor(&change->right, change->rank, columns.start + column,
                    MIN(TILE_COLUMNS, end - column), TILE_COLUMNS,
                    merging->right + column * change->rank);
    }
}

/* Multiplications and additions stay apart: fused ones would give other bits on other processors.
 */
__attribute__((always_inline)) static inline void
update_tile(const Change *change, const float *left, const float *right, float *values) {
    Vector sums[TILE_ROWS][TILE_VECTORS] = {0};
    for (int64_t k = 0; k < change->rank; k++) {
        const Vector *across = (const Vector *)(right + k * TILE_COLUMNS);
        for (int row = 0; row < TILE_ROWS; row++) {
            for (int i = 0; i < TILE_VECTORS; i++) {
                sums[row][i] += left[k * TASK_ROWS + row] * across[i];
            }
        }
    }
    for (int64_t row = 0; row < TILE_ROWS; row++) {
        for (int i = 0; i < TILE_VECTORS; i++) {
            ((Vector *)(values + row * RUN_COLUMNS))[i] += sums[row][i] * change->scale;
        }
    }
}

/* `values` is [TASK_ROWS, RUN_COLUMNS]. */
__attribute__((always_inline)) static inline void update_run(const Change *change,
                                                             const float *left, const float *right,
                                                             int64_t columns, float *values) {
    for (int64_t column = 0; column < columns; column += TILE_COLUMNS) {
        for (int64_t row = 0; row < TASK_ROWS; row += TILE_ROWS) {
            update_tile(change, left + row, right + column * change->rank,
                        values + row * RUN_COLUMNS + column);
        }
    }
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void update_run_avx2(const Change *change, const float *left,
                                                            const float *right, int64_t columns,
                                                            float *values) {
    update_run(change, left, right, columns, values);
}
#endif

static void update(const Change *change, const float *left, const float *right, int64_t columns,
                   float *values) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        update_run_avx2(change, left, right, columns, values);
        return;
    }
#endif
    update_run(change, left, right, columns, values);
}

/* `row` and `column` count from the plane's first. */
static void read_source(const Merging *merging, int64_t row, int64_t column, int64_t count,
                        float *values) {
    const Change *change = merging->change;
    const Piece *piece = merging->piece;
    bool is_transposed = piece->format.is_transposed;
    Factor line = {.tensor = change->source,
                   .start = change->source_start + row * (is_transposed ? 1 : piece->columns.size),
                   .stride = is_transposed ? piece->plane_rows : 1};
    pack_factor(&line, 1, column, count, count, values);
}

static void merge_rows(void *context, int64_t task, int thread) {
    (void)thread;
    const Merging *merging = context;
    const Change *change = merging->change;
    const Piece *piece = merging->piece;
    NumberType to = change->base->type;
    int64_t band_row = task * TASK_ROWS;
    int64_t rows = MIN(TASK_ROWS, merging->rows - band_row);
    int64_t first =
        piece->plane_row + (piece->rows.start + merging->first_row + band_row) * piece->row_step;
    float *left = NEW_ARRAY(float, MAX(change->rank, 1) * TASK_ROWS);
    if (change->rank > 0) {
        Factor own = change->left;
        own.start += first * own.stride;
        own.stride *= piece->row_step;
        pack_factor(&own, change->rank, 0, rows, TASK_ROWS, left);
    }
    _Alignas(64) float values[TASK_ROWS * RUN_COLUMNS] = {0};
    for (int64_t column = 0; column < piece->columns.count; column += RUN_COLUMNS) {
        int64_t count = MIN(RUN_COLUMNS, piece->columns.count - column);
        for (int64_t row = 0; row < rows; row++) {
            read_source(merging, first + row * piece->row_step, piece->columns.start + column,
                        count, values + row * RUN_COLUMNS);
        }
        if (change->rank > 0) {
            update(change, left, merging->right + column * change->rank, count, values);
        }
        for (int64_t row = 0; row < rows; row++) {
            int64_t index = (band_row + row) * piece->columns.count + column;
            numbers_from_float(merging->band + index * number_type_size(to), to,
                               values + row * RUN_COLUMNS, (size_t)count);
        }
    }
    free(left);
}

void merge_piece(ThreadPool *pool, const Change *change, const Piece *piece, BandReader *read,
                 void *context) {
    int64_t columns = piece->columns.count;
    if (piece->rows.count == 0 || columns == 0) {
        return;
    }
    NumberType type = change->base->type;
    int64_t band_rows =
        MIN((int64_t)thread_pool_size(pool) * TASKS_PER_THREAD * TASK_ROWS, piece->rows.count);
    Merging merging = {.change = change,
                       .piece = piece,
                       .band = NEW_ARRAY(char, band_rows *columns *number_type_size(type))};
    if (change->rank > 0) {
        merging.right = NEW_ARRAY(float, round_up(columns, TILE_COLUMNS) * change->rank);
        thread_pool_run(pool, divide_up(columns, RUN_COLUMNS), pack_right, &merging);
    }
    for (; merging.first_row < piece->rows.count; merging.first_row += band_rows) {
        merging.rows = MIN(band_rows, piece->rows.count - merging.first_row);
        thread_pool_run(pool, divide_up(merging.rows, TASK_ROWS), merge_rows, &merging);
        WeightSlice band = {.data = merging.band,
                            .type = type,
                            .rows = merging.rows,
                            .columns = columns,
                            .row_stride = columns};
        read(context, merging.first_row, &band);
        pulse_beat();
    }
    free(merging.right);
    free(merging.band);
}
