#include "weights.h"

#include "../sublayers/kinds.h"
#include "llmbatch/base/hash.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/base/random.h"
#include "merge.h"
#include "packed.h"
#include "scales.h"

enum { WIDENED_ROWS = 256, TRANSPOSED_ROWS = 32 };

/* As the checkpoint has it, before any adapter. */
static WeightSlice own_slice(const ModelSetup *setup, const Piece *piece) {
    int64_t start = piece_row_start(piece, 0) + piece->columns.start;
    WeightSlice slice = {.rows = piece->rows.count,
                         .columns = piece->columns.count,
                         .row_stride = piece->row_step * piece->columns.size};
    if (setup->checkpoint && piece->format.is_mxfp4) {
        PackedTensors packed;
        Error unused;
        REQUIRE(packed_find(setup->checkpoint, piece, &packed, &unused));
        slice.data = packed.codes->bytes.data + start / 2;
        slice.exponents = (const uint8_t *)packed.exponents->bytes.data + start / MXFP4_BLOCK;
    } else if (setup->checkpoint) {
        const Change *change = adapter_change(setup->adapter, piece);
        const Tensor *tensor =
            change ? change->base : checkpoint_find(setup->checkpoint, piece->name);
        slice.type = tensor->type;
        slice.data = tensor->bytes.data + start * number_type_size(tensor->type);
    } else {
        slice.type = TYPE_BFLOAT16;
        slice.random_key = hash_more(0, text_of(piece->name));
        slice.random_start = (uint64_t)start;
    }
    return slice;
}

static void widen_band(void *values, int64_t first_row, const WeightSlice *band) {
    numbers_to_float((float *)values + first_row * band->columns, band->data, band->type,
                     (size_t)(band->rows * band->columns));
}

const float *weight_upload(const ModelSetup *setup, const float *values, int64_t count) {
    int64_t bytes = count * (int64_t)sizeof *values;
    float *on_device = setup->backend->allocate(setup->device, bytes);
    setup->backend->upload(setup->device, on_device, values, bytes);
    return on_device;
}

static bool adds_one(const ModelSetup *setup, WeightForm form) {
    if (!setup->checkpoint) {
        return form == WEIGHT_NORM || form == WEIGHT_PLAIN_NORM; /* random weights lie about 0 */
    }
    return form == WEIGHT_NORM && setup->config->norms_add_one;
}

static void read_floats(const WeightSlice *slice, float *to) {
    for (int64_t at = 0; at < slice->rows * slice->columns; at++) {
        int64_t index = at / slice->columns * slice->row_stride + at % slice->columns;
        if (slice->data) {
            numbers_to_float(&to[at],
                             (const char *)slice->data + index * number_type_size(slice->type),
                             slice->type, 1);
        } else {
            to[at] = random_weight(slice->random_key, slice->random_start + (uint64_t)index);
        }
    }
}

/* No shard divides or pads the columns of these, so a piece is one run of the stack. */
static const float *load_floats(const ModelSetup *setup, const Stack *stack, float gain) {
    float *values = NEW_ARRAY(float, stack->rows * stack->columns);
    for (size_t i = 0; i < stack->pieces.count; i++) {
        const Piece *piece = &stack->pieces.items[i];
        WeightSlice slice = own_slice(setup, piece);
        int64_t count = slice.rows * slice.columns;
        float *to = values + piece->stack_row * stack->columns;
        const Change *change = adapter_change(setup->adapter, piece);
        if (change) {
            merge_piece(NULL, change, piece, widen_band, to);
        } else {
            read_floats(&slice, to);
        }
        for (int64_t at = 0; at < count; at++) {
            to[at] = (adds_one(setup, piece->form) ? to[at] + 1 : to[at]) * gain;
        }
    }
    const float *on_device = weight_upload(setup, values, stack->rows * stack->columns);
    free(values);
    return on_device;
}

/* One that holds every piece exactly. */
static NumberType common_type(const ModelSetup *setup, const Stack *stack) {
    NumberType type = own_slice(setup, &stack->pieces.items[0]).type;
    for (size_t i = 1; i < stack->pieces.count; i++) {
        type = own_slice(setup, &stack->pieces.items[i]).type == type ? type : TYPE_FLOAT32;
    }
    return type == TYPE_FLOAT8 ? TYPE_FLOAT32 : type;
}

static MatrixUse matrix_use(const ModelConfig *config, const Sublayer *sublayer, int weight) {
    MatrixUse use = sublayer->type->weights[weight].use;
    if (use == USE_EMBEDDING && !sublayer_has(model_head(config), VOCAB_MATRIX)) {
        return USE_HEAD;
    }
    return use == USE_ADDEND && sublayer_has(sublayer, ADDEND_NORM) ? USE_NORMED_ADDEND : use;
}

static Matrix *create_matrix(const ModelSetup *setup, const Stack *stack, MatrixUse use,
                             bool is_fp8) {
    MatrixSpec spec = {.rows = stack->rows,
                       .columns = stack->columns,
                       .use = use,
                       .type = is_fp8 ? TYPE_FLOAT8 : common_type(setup, stack),
                       .is_mxfp4 = stack->pieces.items[0].format.is_mxfp4,
                       .experts = stack->pieces.items[stack->pieces.count - 1].expert -
                                  stack->pieces.items[0].expert + 1};
    if (is_fp8) {
        spec.scales = scales_of_stack(setup, stack);
        spec.input_rounding =
            (InputRounding){setup->config->is_weight_only, setup->config->input_limit};
    }
    Matrix *matrix = setup->backend->matrix_create(setup->device, &spec);
    free((float *)spec.scales.scales);
    return matrix;
}

/* For an FP8 piece of a matrix that is not kept so: an output head, a router, or a stack whose
 * other pieces are wider. */
static void write_widened(const ModelSetup *setup, Matrix *matrix, const Piece *piece,
                          const WeightSlice *slice) {
    StoredScales scales;
    Error unused;
    REQUIRE(scales_find(setup->config, setup->checkpoint, piece, &scales, &unused));
    float *values = NEW_ARRAY(float, WIDENED_ROWS * slice->columns);
    for (int64_t first = 0; first < slice->rows; first += WIDENED_ROWS) {
        WeightSlice widened = {.data = values,
                               .type = TYPE_FLOAT32,
                               .rows = MIN(WIDENED_ROWS, slice->rows - first),
                               .columns = slice->columns,
                               .row_stride = slice->columns};
        for (int64_t row = 0; row < widened.rows; row++) {
            float *to = values + row * slice->columns;
            numbers_to_float(to, (const char *)slice->data + (first + row) * slice->row_stride,
                             TYPE_FLOAT8, (size_t)slice->columns);
            scales_apply(&scales, piece, first + row, to);
        }
        setup->backend->matrix_write(setup->device, matrix, piece->stack_row + first, &widened);
    }
    free(values);
}

typedef struct {
    const Piece *piece;
    const Tensor *tensor;
    char *rows;
} Transposing;

static void transpose_band(void *context, int64_t task, int thread) {
    (void)thread;
    const Transposing *transposing = context;
    const Piece *piece = transposing->piece;
    int64_t size = number_type_size(transposing->tensor->type);
    int64_t end = MIN((task + 1) * TRANSPOSED_ROWS, piece->rows.count);
    for (int64_t column = 0; column < piece->columns.count; column++) {
        int64_t line = piece->plane * piece->columns.size + piece->columns.start + column;
        int64_t start = line * piece->plane_rows + piece->plane_row;
        for (int64_t row = task * TRANSPOSED_ROWS; row < end; row++) {
            int64_t index = start + (piece->rows.start + row) * piece->row_step;
            const char *from = transposing->tensor->bytes.data + index * size;
            char *to = transposing->rows + (row * piece->columns.count + column) * size;
            if (size == sizeof(float)) {
                memcpy(to, from, sizeof(float));
            } else {
                memcpy(to, from, sizeof(uint16_t));
            }
        }
    }
}

static void write_transposed(const ModelSetup *setup, Matrix *matrix, const Piece *piece) {
    const Tensor *tensor = checkpoint_find(setup->checkpoint, piece->name);
    int64_t bytes = piece->rows.count * piece->columns.count * number_type_size(tensor->type);
    Transposing transposing = {piece, tensor, NEW_ARRAY(char, bytes)};
    thread_pool_run(setup->pool, divide_up(piece->rows.count, TRANSPOSED_ROWS), transpose_band,
                    &transposing);
    WeightSlice slice = {.data = transposing.rows,
                         .type = tensor->type,
                         .rows = piece->rows.count,
                         .columns = piece->columns.count,
                         .row_stride = piece->columns.count};
    setup->backend->matrix_write(setup->device, matrix, piece->stack_row, &slice);
    free(transposing.rows);
}

typedef struct {
    const ModelSetup *setup;
    Matrix *matrix;
    int64_t stack_row;
} Destination;

static void write_band(void *context, int64_t first_row, const WeightSlice *band) {
    const Destination *to = context;
    to->setup->backend->matrix_write(to->setup->device, to->matrix, to->stack_row + first_row,
                                     band);
}

static const Matrix *load_matrix(const ModelSetup *setup, const Stack *stack, MatrixUse use,
                                 bool is_fp8) {
    Matrix *matrix = create_matrix(setup, stack, use, is_fp8);
    for (size_t i = 0; i < stack->pieces.count; i++) {
        const Piece *piece = &stack->pieces.items[i];
        WeightSlice slice = own_slice(setup, piece);
        const Change *change = adapter_change(setup->adapter, piece);
        if (change) {
            merge_piece(setup->pool, change, piece, write_band,
                        &(Destination){setup, matrix, piece->stack_row});
        } else if (slice.data && piece->format.is_transposed) {
            write_transposed(setup, matrix, piece);
        } else if (slice.type == TYPE_FLOAT8 && !is_fp8) {
            write_widened(setup, matrix, piece, &slice);
        } else {
            setup->backend->matrix_write(setup->device, matrix, piece->stack_row, &slice);
        }
        pulse_beat();
    }
    return matrix;
}

/* From the first of the shard's rows to the last, with the other shards' columns between. */
static void want_piece(const ModelSetup *setup, const Piece *piece, ReadAhead *ahead) {
    WeightSlice slice = own_slice(setup, piece);
    int64_t values = MAX((slice.rows - 1) * slice.row_stride + slice.columns, 0);
    if (piece->format.is_mxfp4) {
        read_ahead_want(ahead, (Text){slice.data, (size_t)values / 2});
        read_ahead_want(ahead, (Text){(const char *)slice.exponents, (size_t)values / MXFP4_BLOCK});
    } else if (piece->format.is_transposed) {
        read_ahead_want(ahead, checkpoint_find(setup->checkpoint, piece->name)->bytes);
    } else {
        read_ahead_want(ahead, (Text){slice.data, (size_t)(values * number_type_size(slice.type))});
    }
}

void weights_want(const ModelSetup *setup, const Sublayer *sublayer, ReadAhead *ahead) {
    for (int weight = 0; setup->checkpoint && weight < MAX_WEIGHTS; weight++) {
        Stack stack = stack_describe(setup->config, sublayer, weight, setup->shard);
        for (size_t i = 0; i < stack.pieces.count; i++) {
            want_piece(setup, &stack.pieces.items[i], ahead);
        }
        stack_free(&stack);
    }
}

Weight weight_load(const ModelSetup *setup, const Sublayer *sublayer, int weight) {
    Weight loaded = {0};
    if (!sublayer_has(sublayer, weight)) {
        return loaded;
    }
    WeightForm form = sublayer->type->weights[weight].form;
    Stack stack = stack_describe(setup->config, sublayer, weight, setup->shard);
    if (form == WEIGHT_MATRIX) {
        loaded.matrix = load_matrix(setup, &stack, matrix_use(setup->config, sublayer, weight),
                                    sublayer->is_fp8[weight]);
    } else {
        loaded.vector = load_floats(setup, &stack, weight == INPUT_NORM ? sublayer->input_gain : 1);
    }
    stack_free(&stack);
    return loaded;
}
