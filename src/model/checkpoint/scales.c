#include "scales.h"

#include <inttypes.h>
#include <math.h>

#include "llmbatch/base/pulse.h"
#include "merge.h"

/* Above every random_weight(), so that dummy weights need not be made twice. */
static const float greatest_random_weight = 0.07F;

static bool ends_with(const char *name, const char *end) {
    return strlen(name) >= strlen(end) && strcmp(name + strlen(name) - strlen(end), end) == 0;
}

/* The tensor named as the first `length` bytes of `name` and then `end`, or NULL. */
static const Tensor *find_beside(const Checkpoint *checkpoint, const char *name, size_t length,
                                 const char *end) {
    char *whole = string_format("%.*s%s", (int)length, name, end);
    const Tensor *tensor = checkpoint_find(checkpoint, whole);
    free(whole);
    return tensor;
}

/* Tools differ in the axes of size 1 that they keep, so those do not count. */
static bool has_axes(const Tensor *tensor, int64_t planes, int64_t down, int64_t across) {
    const int64_t wanted[] = {MAX(planes, 1), down, across};
    int32_t axis = 0;
    for (size_t i = 0; i <= COUNT_OF(wanted); i++) {
        while (axis < tensor->rank && tensor->shape[axis] == 1) {
            axis++;
        }
        if (i < COUNT_OF(wanted) && wanted[i] > 1 &&
            (axis == tensor->rank || tensor->shape[axis++] != wanted[i])) {
            return false;
        }
    }
    return axis == tensor->rank;
}

static bool is_wide_float(const Tensor *tensor) {
    return tensor->is_float && tensor->type != TYPE_FLOAT8;
}

static float tensor_value(const Tensor *tensor, int64_t index) {
    float value = 0;
    numbers_to_float(&value, tensor->bytes.data + index * number_type_size(tensor->type),
                     tensor->type, 1);
    return value;
}

bool scales_find(const ModelConfig *config, const Checkpoint *checkpoint, const Piece *piece,
                 StoredScales *scales, Error *error) {
    /* Despite its name, the first multiplies too. */
    const Tensor *tensor = find_beside(checkpoint, piece->name, strlen(piece->name), "_scale_inv");
    tensor = tensor ? tensor : find_beside(checkpoint, piece->name, strlen(piece->name), "_scale");
    if (!tensor) {
        return FAIL(error, "the tensor %s is FP8, but has neither a _scale nor a _scale_inv",
                    piece->name);
    }
    if (!is_wide_float(tensor)) {
        return FAIL(error, "the scales %s are of type %s; only BF16, F16 and F32 are supported",
                    tensor->name, tensor->type_name);
    }
    int64_t rows = piece->plane_rows;
    int64_t columns = piece->columns.size;
    const StoredScales blockings[] = {{tensor, config->block_rows, config->block_columns},
                                      {tensor, rows, columns},
                                      {tensor, 1, columns}};
    for (size_t i = config->block_rows == 0; i < COUNT_OF(blockings); i++) {
        *scales = blockings[i];
        if (has_axes(tensor, piece->planes, divide_up(rows, scales->block_rows),
                     divide_up(columns, scales->block_columns))) {
            return true;
        }
    }
    return FAIL(error,
                "the scales %s are not one for the tensor of %" PRId64 " x %" PRId64
                ", for each row, or for each block of a size that config.json gives",
                tensor->name, rows, columns);
}

/* `row` and `column` count from the shard's first. */
static float scale_at(const StoredScales *scales, const Piece *piece, int64_t row, int64_t column) {
    int64_t down = divide_up(piece->plane_rows, scales->block_rows);
    int64_t across = divide_up(piece->columns.size, scales->block_columns);
    int64_t block_row = (piece->plane_row + piece->rows.start + row) / scales->block_rows;
    int64_t block_column = (piece->columns.start + column) / scales->block_columns;
    return tensor_value(scales->tensor, (piece->plane * down + block_row) * across + block_column);
}

void scales_apply(const StoredScales *scales, const Piece *piece, int64_t row, float *values) {
    for (int64_t column = 0; column < piece->columns.count;) {
        float scale = scale_at(scales, piece, row, column);
        int64_t end = round_up(piece->columns.start + column + 1, scales->block_columns) -
                      piece->columns.start;
        for (; column < MIN(end, piece->columns.count); column++) {
            values[column] *= scale;
        }
    }
}

/* Its tensor is NULL for a piece that is not stored as FP8. */
static StoredScales stored_scales(const ModelSetup *setup, const Piece *piece) {
    const ModelConfig *config = setup->config;
    StoredScales scales = {NULL, 1, piece->columns.size};
    Error unused;
    if (!setup->checkpoint && config->block_rows > 0) {
        return (StoredScales){NULL, config->block_rows, config->block_columns};
    }
    if (setup->checkpoint && checkpoint_find(setup->checkpoint, piece->name)->type == TYPE_FLOAT8) {
        REQUIRE(scales_find(config, setup->checkpoint, piece, &scales, &unused));
    }
    return scales;
}

/* Shrinks the tiles until none of them straddles two of the piece's blocks, or its first row. */
static void fit_tiles(const ModelConfig *config, const Piece *piece, const StoredScales *stored,
                      Fp8Scales *grid) {
    bool has_blocks =
        stored->block_rows == config->block_rows && stored->block_columns == config->block_columns;
    int64_t rows =
        common_side(has_blocks ? stored->block_rows : 1, piece->plane_row + piece->rows.start);
    grid->tile_rows = common_side(common_side(rows, piece->stack_row), grid->tile_rows);
    if (has_blocks) {
        grid->tile_columns = common_side(common_side(stored->block_columns, piece->columns.start),
                                         grid->tile_columns);
    }
}

/* For `columns` values of `data` from the one at `first` on. */
static float row_scale(const char *data, NumberType type, int64_t first, int64_t columns) {
    enum { RUN = 1024 };
    uint32_t greatest = 0; /* as bits, which order alike and vectorise */
    for (int64_t column = 0; column < columns; column += RUN) {
        float values[RUN];
        int64_t count = MIN(RUN, columns - column);
        numbers_to_float(values, data + (first + column) * number_type_size(type), type,
                         (size_t)count);
        for (int64_t i = 0; i < count; i++) {
            uint32_t magnitude = float_to_bits(fabsf(values[i]));
            greatest = MAX(greatest, magnitude);
        }
    }
    float scale = float_from_bits(greatest) / FLOAT8_MAX;
    return scale == 0 ? 1 : scale;
}

static float stored_row_scale(const Tensor *tensor, const Piece *piece, int64_t row) {
    return row_scale(tensor->bytes.data, tensor->type, piece_row_start(piece, row),
                     piece->columns.size);
}

static void scale_band(void *scales, int64_t first_row, const WeightSlice *band) {
    for (int64_t row = 0; row < band->rows; row++) {
        ((float *)scales)[first_row + row] =
            row_scale(band->data, band->type, row * band->row_stride, band->columns);
    }
}

static void fill_tiles(const ModelSetup *setup, const Piece *piece, const Fp8Scales *grid,
                       int64_t across, float *scales) {
    const Change *change = adapter_change(setup->adapter, piece);
    if (change) {
        /* The rows are merged again to be written, which spares holding a whole stack. */
        REQUIRE(grid->tile_rows == 1 && across == 1);
        Piece whole_rows = *piece;
        whole_rows.columns = extent_whole(piece->columns.size);
        merge_piece(setup->pool, change, &whole_rows, scale_band, scales + piece->stack_row);
        return;
    }
    StoredScales stored = stored_scales(setup, piece);
    const Tensor *weights =
        setup->checkpoint ? checkpoint_find(setup->checkpoint, piece->name) : NULL;
    for (int64_t row = 0; row < piece->rows.count; row += grid->tile_rows) {
        float *tiles = scales + (piece->stack_row + row) / grid->tile_rows * across;
        for (int64_t column = 0; column < piece->columns.count; column += grid->tile_columns) {
            tiles[column / grid->tile_columns] = stored.tensor
                                                     ? scale_at(&stored, piece, row, column)
                                                 : weights ? stored_row_scale(weights, piece, row)
                                                           : greatest_random_weight / FLOAT8_MAX;
        }
    }
    pulse_beat();
}

/* 0 unless the checkpoint has a static scale for the piece's input. */
static float input_scale(const Checkpoint *checkpoint, const Piece *piece) {
    const char *name = piece->name;
    size_t length = strlen(name) - (piece->planes > 0 ? 0 : strlen(".weight"));
    const Tensor *tensor = find_beside(
        checkpoint, name, length, piece->planes > 0 ? "_activation_scale" : ".activation_scale");
    tensor = tensor ? tensor : find_beside(checkpoint, name, length, ".input_scale");
    bool is_usable = tensor && is_wide_float(tensor) && has_axes(tensor, piece->planes, 1, 1);
    return is_usable ? tensor_value(tensor, piece->plane) : 0;
}

/* The pieces share one rounded input, which under the greatest scale overflows for none. */
static float common_input_scale(const Checkpoint *checkpoint, const Stack *stack) {
    float greatest = 0;
    for (size_t i = 0; checkpoint && i < stack->pieces.count; i++) {
        float scale = input_scale(checkpoint, &stack->pieces.items[i]);
        if (!isnormal(scale)) {
            return 0;
        }
        greatest = MAX(greatest, scale);
    }
    return greatest;
}

Fp8Scales scales_of_stack(const ModelSetup *setup, const Stack *stack) {
    Fp8Scales grid = {.input_scale = common_input_scale(setup->checkpoint, stack)};
    for (size_t i = 0; i < stack->pieces.count; i++) {
        StoredScales stored = stored_scales(setup, &stack->pieces.items[i]);
        fit_tiles(setup->config, &stack->pieces.items[i], &stored, &grid);
    }
    REQUIRE(grid.tile_rows > 0);
    grid.tile_columns = grid.tile_columns > 0 ? grid.tile_columns : stack->columns;
    int64_t across = divide_up(stack->columns, grid.tile_columns);
    int64_t count = divide_up(stack->rows, grid.tile_rows) * across;
    float *scales = NEW_ARRAY(float, count);
    for (int64_t i = 0; i < count; i++) {
        scales[i] = 1; /* stays for tiles of padding */
    }
    for (size_t i = 0; i < stack->pieces.count; i++) {
        fill_tiles(setup, &stack->pieces.items[i], &grid, across, scales);
    }
    grid.scales = scales;
    return grid;
}

bool scales_are_optional(const Tensor *tensor) {
    static const char *const ends[] = {".input_scale",  ".input_scale_ub", "activation_scale",
                                       ".output_scale", ".kv_scale",       ".q_scale",
                                       ".k_scale",      ".v_scale",        ".prob_scale"};
    for (size_t i = 0; i < COUNT_OF(ends); i++) {
        if (ends_with(tensor->name, ends[i])) {
            return true;
        }
    }
    /* Some tools save the zero points of a symmetric scheme. */
    bool is_zero_point = ends_with(tensor->name, "_zero_point");
    for (size_t i = 0; is_zero_point && i < tensor->bytes.size; i++) {
        is_zero_point = tensor->bytes.data[i] == 0;
    }
    return is_zero_point;
}
