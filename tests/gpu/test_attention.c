/* rope_store() and attend(), over a KV cache that starts full of NaN. NO_BLOCK stays so, and stands
 * for every block that a window hides. */
#include "rows.h"

typedef struct {
    NumberType type;
    int32_t query_heads, kv_heads, head_size, rotary_size, window;
    bool has_bias, has_norms;
    int32_t longest;
    float cap;
    bool has_fp8_cache;
    float fault; /* unless 0, put among the keys and values of the longest row's token FAULTY */
    int32_t faulty_column;
    bool has_output_gate;
    bool has_sinks;
    bool has_value_norm, values_are_keys, norms_across_heads, queries_grow;
    int64_t block_gap;
} Case;

static const Case cases[] = {
    {TYPE_BFLOAT16, 4, 1, 128, 128, 0, false, false, 600, .cap = 0},
    {TYPE_FLOAT16, 6, 2, 64, 64, 100, true, true, 600, .cap = 0},
    {TYPE_FLOAT16, 4, 2, 256, 256, 100, false, true, 600, .cap = 2},
    {TYPE_FLOAT16, 4, 2, 128, 96, 150, true, true, 600, .cap = 0},
    {TYPE_BFLOAT16, 4, 1, 128, 128, 0, false, false, 1300, .has_fp8_cache = true},
    {TYPE_BFLOAT16, 6, 2, 64, 32, 100, true, true, 600, .has_fp8_cache = true},
    {TYPE_BFLOAT16, 4, 2, 256, 256, 100, false, true, 600, 2, .has_fp8_cache = true},
    {TYPE_FLOAT16, 42, 2, 128, 0, 70, true, false, 600, 1.5F, .has_fp8_cache = true},
    {TYPE_FLOAT16, 2, 1, 64, 0, 0, false, false, 1300, .has_fp8_cache = true},
    {TYPE_FLOAT16, 2, 1, 256, 0, 0, false, false, 600, .has_fp8_cache = true},
    {TYPE_BFLOAT16, 3, 1, 256, 256, 0, true, false, 1300, .cap = 0},
    {TYPE_FLOAT16, 4, 2, 128, 128, 0, false, false, 600, .cap = 1.5F},
    {TYPE_FLOAT16, 2, 2, 64, 64, 0, false, false, 600, .cap = 50},
    {TYPE_FLOAT16, 8, 2, 128, 128, 0, false, true, 1300, .cap = 0},
    {TYPE_BFLOAT16, 3, 3, 64, 64, 0, true, false, 1300, .cap = 0},
    {TYPE_FLOAT16, 7, 1, 128, 128, 700, true, false, 1700, .cap = 0},
    {TYPE_FLOAT16, 16, 1, 64, 64, 1, false, false, 600, .cap = 0},
    {TYPE_FLOAT16, 42, 2, 128, 128, 64, false, false, 600, .cap = 0},
    {TYPE_FLOAT16, 2, 1, 64, 64, 0, false, false, 8300, .cap = 0},
    {TYPE_BFLOAT16, 2, 1, 256, 16, 0, true, false, 600, .cap = 0},
    {TYPE_FLOAT16, 3, 1, 64, 0, 0, false, true, 600, .cap = 0},
    {TYPE_BFLOAT16, 12, 2, 256, 64, 0, true, true, 600, .has_output_gate = true},
    {TYPE_FLOAT16, 4, 1, 128, 32, 0, false, true, 600, .has_output_gate = true},
    {TYPE_BFLOAT16, 16, 2, 64, 64, 128, true, false, 600, .has_sinks = true},
    {TYPE_FLOAT16, 16, 2, 64, 64, 0, true, false, 2100, .has_sinks = true},
    {TYPE_FLOAT16, 42, 2, 128, 128, 0, false, false, 600, 1.5F, .has_sinks = true},
    {TYPE_BFLOAT16, 3, 1, 256, 0, 70, false, false, 600, .has_fp8_cache = true, .has_sinks = true},
    {TYPE_FLOAT16, 4, 2, 512, 512, 0, false, false, 600, .has_sinks = true},
    {TYPE_BFLOAT16, 8, 1, 512, 512, 0, false, true, 1100, .has_value_norm = true,
     .values_are_keys = true, .block_gap = 65536},
    {TYPE_FLOAT16, 6, 2, 512, 512, 0, true, true, 600, .has_value_norm = true,
     .values_are_keys = true},
    {TYPE_FLOAT16, 18, 1, 512, 128, 100, true, false, 600, .cap = 0},
    {TYPE_BFLOAT16, 4, 2, 512, 512, 0, false, false, 600, .has_fp8_cache = true, .block_gap = 256},
    {TYPE_FLOAT16, 3, 1, 512, 320, 70, true, false, 600, .has_fp8_cache = true},
    {TYPE_FLOAT16, 4, 2, 256, 256, 100, false, true, 600, .has_value_norm = true},
    {TYPE_FLOAT16, 4, 2, 128, 128, 0, false, false, 600, .queries_grow = true, .block_gap = 8192},
    /* The last ACROSS_SHARDS are the only ones in which shards meet. */
    {TYPE_FLOAT16, 10, 2, 128, 128, 0, true, true, 600, .norms_across_heads = true},
    {TYPE_BFLOAT16, 3, 1, 64, 32, 100, false, true, 600, .norms_across_heads = true},
};

/* Each row's last DECODED tokens are generated ones. */
enum { ROWS = 8, DECODED = 3, MOST_LAYERS = 2, FAULTY = 130, ACROSS_SHARDS = 2 };
static const int32_t short_lengths[ROWS - 1] = {4, 19, 65, 66, 67, 130, 514};

/* How the rows are put into steps. */
typedef struct {
    int32_t step_tokens, span_tokens;
    bool backwards;       /* the order of the rows and of their blocks */
    bool decodes_at_once; /* all of a row's decode spans join its last prefill span */
} Schedule;

static const Schedule whole = {10000, 10000, false, false};

/* Each has a block table of its own. */
typedef struct {
    Attention attention;
    Tensor cache, qkv, output;
    int64_t qkv_width, width;
    float *inputs, *queries, *outputs; /* of all rows' tokens */
} Layer;

typedef struct {
    Rig rig;
    Layer layers[MOST_LAYERS];
    int32_t layer_count, cache_blocks;
    PagedRow rows[ROWS];
    int64_t total;
} Run;

static void attend(void *context, const DeviceStep *step) {
    const Run *run = context;
    for (const Layer *layer = run->layers; layer < run->layers + run->layer_count; layer++) {
        run->rig.backend->rope_store(run->rig.device, step, &layer->attention);
        run->rig.backend->attend(run->rig.device, step, &layer->attention, layer->output.data);
    }
}

static void place_rows(Run *run, int32_t longest, Schedule schedule) {
    run->cache_blocks = NO_BLOCK + 1;
    for (int i = 0; i < ROWS; i++) {
        PagedRow *row = &run->rows[schedule.backwards ? ROWS - 1 - i : i];
        row->length = i < ROWS - 1 ? short_lengths[i] : longest;
        row->first = run->total;
        run->total += row->length;
        int32_t count = (int32_t)divide_up(row->length, BLOCK_TOKENS);
        row->blocks = NEW_ARRAY(int32_t, count);
        for (int32_t block = 0; block < count; block++) {
            row->blocks[schedule.backwards ? count - 1 - block : block] = run->cache_blocks++;
        }
    }
}

static AttentionShape shape_of(const Case *one) {
    AttentionShape shape = {.query_heads = one->query_heads,
                            .kv_heads = one->kv_heads,
                            .head_size = one->head_size,
                            .rotary_size = one->rotary_size,
                            .window = one->window,
                            .score_scale = 1 / sqrtf((float)one->head_size),
                            .score_cap = one->cap,
                            .has_fp8_cache = one->has_fp8_cache,
                            .has_output_gate = one->has_output_gate,
                            .has_value_norm = one->has_value_norm,
                            .values_are_keys = one->values_are_keys,
                            .query_growth = {one->queries_grow ? 0.1F : 0, 100}};
    if (one->norms_across_heads) {
        /* A lone KV head is the same on every shard. */
        bool is_copied = one->kv_heads == 1;
        shape.across_heads = (NormAcrossHeads){one->query_heads * rig_shards(),
                                               one->kv_heads * (is_copied ? 1 : rig_shards()),
                                               is_copied && rig_shard() > 0};
    }
    return shape;
}

static Layer layer_create(const Run *run, const Case *one, int32_t table) {
    const Rig *rig = &run->rig;
    const AttentionShape shape = shape_of(one);
    float frequencies[256];
    for (int i = 0; i < one->rotary_size / 2; i++) {
        frequencies[i] = powf(10000, -2.0F * (float)i / (float)one->rotary_size);
    }
    Layer layer = {.qkv_width = attention_qkv_width(&shape),
                   .width = attention_output_width(&shape)};
    layer.cache =
        rig_tensor(rig, one->has_fp8_cache ? TYPE_FLOAT8 : rig->type,
                   run->cache_blocks * (attention_block_values(&shape) + one->block_gap), NULL);
    layer.attention = (Attention){
        .shape = shape,
        .kv_cache = layer.cache.data,
        .cache_blocks = run->cache_blocks,
        .block_table = table,
        .block_gap = one->block_gap,
        .epsilon = 0.125F,
        .rope_frequencies = rig_tensor(rig, TYPE_FLOAT32, one->rotary_size / 2, frequencies).data,
        .rope_scale = 1.125F};
    if (one->has_bias) {
        layer.attention.bias = rig_random_tensor(rig, TYPE_FLOAT32, 2, layer.qkv_width, 0.25F).data;
    }
    if (one->has_norms) {
        int64_t weights = one->norms_across_heads ? layer.width : one->head_size;
        layer.attention.query_norm = rig_random_tensor(rig, TYPE_FLOAT32, 3, weights, 1).data;
        layer.attention.key_norm = rig_random_tensor(rig, TYPE_FLOAT32, 4, weights, 1).data;
    }
    if (one->has_sinks) {
        layer.attention.sinks =
            rig_random_tensor(rig, TYPE_FLOAT32, 12, one->query_heads, 2.5F).data;
    }
    layer.inputs = rig_random(1 + 10 * (uint64_t)rig_shard(), run->total * layer.qkv_width, 1);
    for (int64_t i = 0; one->has_fp8_cache && i < run->total * layer.qkv_width; i++) {
        /* So that neighbouring tokens and heads have different scales. */
        bool is_query = i % layer.qkv_width < layer.width;
        layer.inputs[i] /=
            is_query ? 1 : (float)(1 << (i / one->head_size + i / layer.qkv_width * 5) % 7 % 4);
    }
    if (one->fault != 0) {
        layer.inputs[(run->total - one->longest + FAULTY) * layer.qkv_width + layer.width +
                     one->faulty_column] = one->fault;
    }
    layer.queries = NEW_ARRAY(float, (run->total * layer.width));
    layer.outputs = NEW_ARRAY(float, (run->total * layer.width));
    return layer;
}

static void fill_step(Run *run, Schedule schedule, Step *step, int64_t *origins) {
    RowShare shares[ROWS] = {0};
    int32_t room = schedule.step_tokens;
    for (int i = 0; i < ROWS; i++) {
        const PagedRow *row = &run->rows[i];
        int32_t prompt_left = MAX(row->length - DECODED - row->done, 0);
        shares[i].given = MIN(MIN(prompt_left, schedule.span_tokens), room);
        room -= shares[i].given;
        int32_t most = prompt_left == 0 ? 1 : 0;
        if (schedule.decodes_at_once && shares[i].given == prompt_left) {
            most = DECODED;
        }
        shares[i].decoded = MIN(MIN(most, row->length - row->done - shares[i].given), room);
        room -= shares[i].decoded;
    }
    rows_fill_step(run->rows, shares, ROWS, step, origins);
}

/* From a step's one table, one for each layer; the second has the blocks in the opposite order. The
 * caller frees them. */
static int32_t *block_tables(const Run *run, const Step *step) {
    int32_t *tables = NEW_ARRAY(int32_t, step->block_count * run->layer_count);
    for (const StepSpan *span = step->spans; span < step->spans + step->span_count; span++) {
        for (int32_t i = 0; i * BLOCK_TOKENS < span->first_position + span->token_count; i++) {
            int32_t row = span->first_block + i;
            for (int32_t table = 0; table < run->layer_count; table++) {
                int32_t window = run->layers[table].attention.shape.window;
                bool is_hidden =
                    window > 0 && (i + 1) * BLOCK_TOKENS - 1 <= span->first_position - window;
                int32_t block =
                    table == 0 ? step->blocks[row] : run->cache_blocks - step->blocks[row];
                tables[row * run->layer_count + table] = is_hidden ? NO_BLOCK : block;
            }
        }
    }
    return tables;
}

static void write_inputs(const Rig *rig, Layer *layer, int64_t tokens, const int64_t *origins) {
    layer->qkv = rig_tensor(rig, rig->type, tokens * layer->qkv_width, NULL);
    rows_upload(rig, layer->qkv, layer->inputs, layer->qkv_width, origins, tokens);
    layer->output = rig_tensor(rig, rig->type, tokens * layer->width, NULL);
    layer->attention.qkv = layer->qkv.data;
}

static void read_outputs(const Rig *rig, Layer *layer, int64_t tokens, const int64_t *origins) {
    float *qkv = rig_read(rig, layer->qkv);
    size_t bytes = (size_t)layer->width * sizeof(float);
    for (int64_t i = 0; i < tokens; i++) {
        memcpy(layer->queries + origins[i] * layer->width, qkv + i * layer->qkv_width, bytes);
    }
    free(qkv);
    rows_download(rig, layer->output, layer->outputs, layer->width, origins, tokens);
}

static void run_step(Run *run, Step step, const int64_t *origins) {
    step.blocks = block_tables(run, &step);
    for (int32_t i = 0; i < run->layer_count; i++) {
        write_inputs(&run->rig, &run->layers[i], step.token_count, origins);
    }
    rig_run(&run->rig, &step, attend, run);
    for (int32_t i = 0; i < run->layer_count; i++) {
        read_outputs(&run->rig, &run->layers[i], step.token_count, origins);
    }
    free(step.blocks);
}

/* A layer for each of `count` cases, which have the same type and the same longest row. */
static Run compute(Side side, const Case *first, int32_t count, Schedule schedule) {
    Blueprint blueprint = {.shape_count = count,
                           .limits = {.max_tokens = schedule.step_tokens,
                                      .max_spans = ROWS * (1 + DECODED),
                                      .max_length = first->longest,
                                      .block_tables = count}};
    for (int32_t i = 0; i < count; i++) {
        blueprint.shapes[i] = (SublayerShape){SUBLAYER_ATTENTION, .attention = shape_of(first + i)};
    }
    Run run = {.rig = rig_open(side, first->type, blueprint, false), .layer_count = count};
    place_rows(&run, first->longest, schedule);
    for (int32_t i = 0; i < count; i++) {
        run.layers[i] = layer_create(&run, first + i, i);
    }

    Step step = step_create(&run.rig.blueprint);
    int64_t *origins = NEW_ARRAY(int64_t, schedule.step_tokens);
    fill_step(&run, schedule, &step, origins);
    while (step.token_count > 0) {
        run_step(&run, step, origins);
        fill_step(&run, schedule, &step, origins);
    }
    for (int32_t i = 0; i < count; i++) {
        free(rig_read(&run.rig, run.layers[i].cache)); /* for its guards */
    }
    free(origins);
    step_free(&step);
    rig_close(&run.rig);
    return run;
}

static void run_free(Run *run) {
    rows_free(run->rows, ROWS);
    for (int32_t i = 0; i < run->layer_count; i++) {
        free(run->layers[i].inputs);
        free(run->layers[i].queries);
        free(run->layers[i].outputs);
    }
}

START_TEST(attention_matches_the_cpu_however_it_is_cut) {
    const Case *one = &cases[_i];
    Run expected = compute(REFERENCE, one, 1, whole);
    Run found = compute(TESTED, one, 1, whole);
    int64_t heads = found.total * one->query_heads;
    expect_close("queries", found.layers->queries, expected.layers->queries, heads, one->head_size,
                 rounding_of(one->type));
    /* A score errs by a rounding of the query and one of the key, which the softmax magnifies by
     * the score's size; the weights, the values and the output are rounded too. */
    expect_close("outputs", found.layers->outputs, expected.layers->outputs, heads, one->head_size,
                 12 * rounding_of(one->type));

    const Schedule others[] = {{300, 171, true, true},
                               {97, one->longest > 2000 ? 90 : 31, false, false}};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        Run cut = compute(TESTED, one, 1, others[i]);
        expect_same_bits(others[i].decodes_at_once ? "outputs of many decode spans a row"
                                                   : "outputs of other cuts",
                         cut.layers->outputs, found.layers->outputs, heads * one->head_size);
        run_free(&cut);
    }
    run_free(&found);
    run_free(&expected);
}
END_TEST

/* Cases 1 to 3 each have another tiling and another head size. */
START_TEST(two_shapes_with_two_block_tables_share_a_step) {
    const Case *first = &cases[1 + _i];
    Run both = compute(TESTED, first, MOST_LAYERS, (Schedule){400, 200, false, true});
    for (int i = 0; i < MOST_LAYERS; i++) {
        Run alone = compute(TESTED, first + i, 1, whole);
        expect_same_bits("outputs beside another shape", both.layers[i].outputs,
                         alone.layers->outputs, alone.total * alone.layers->width);
        run_free(&alone);
    }
    run_free(&both);
}
END_TEST

static void expect_fault_to_reach_those_that_see_it(Case one, float fault, int32_t column) {
    Run clean = compute(TESTED, &one, 1, whole);
    one.fault = fault;
    one.faulty_column = column;
    Run broken = compute(TESTED, &one, 1, whole);
    int64_t before = (broken.total - one.longest + FAULTY) * broken.layers->width;
    expect_same_bits("outputs before the fault", broken.layers->outputs, clean.layers->outputs,
                     before);
    int64_t numbers = 0;
    for (int64_t i = before; i < broken.total * broken.layers->width; i++) {
        numbers += !isnan(broken.layers->outputs[i]);
    }
    expect(numbers == 0, "%ld outputs after the fault are not NaN", numbers);
    run_free(&broken);
    run_free(&clean);
}

/* In a key or a value, for each head size: of an FP8 cache, and then of a float16 one. */
START_TEST(a_number_that_does_not_fit_reaches_exactly_those_that_see_it) {
    NumberType type = _i < 6 ? TYPE_BFLOAT16 : TYPE_FLOAT16;
    Case one = {type, 2, 1, 64 << _i % 3, .longest = 520, .has_fp8_cache = _i < 6};
    int32_t column = _i / 3 % 2 * one.head_size + 9;
    expect_fault_to_reach_those_that_see_it(one, _i % 2 ? NAN : 1e5F, column);
}
END_TEST

/* In either slice of a key or of a value, in either type of cache. */
START_TEST(a_nan_in_one_slice_reaches_the_whole_head) {
    Case one = {TYPE_BFLOAT16, 2, 1, 512, .longest = 520, .has_fp8_cache = _i / 4};
    expect_fault_to_reach_those_that_see_it(one, NAN, _i % 4 * MAX_HEAD_SLICE + 9);
}
END_TEST

const char *rig_suite(TCase *tests) {
    if (rig_shards() > 1) {
        tcase_add_loop_test(tests, attention_matches_the_cpu_however_it_is_cut,
                            COUNT_OF(cases) - ACROSS_SHARDS, COUNT_OF(cases));
        return "attention";
    }
    tcase_add_loop_test(tests, attention_matches_the_cpu_however_it_is_cut, 0,
                        rig_runs_all() ? COUNT_OF(cases) : 7);
    if (rig_runs_all()) {
        tcase_add_loop_test(tests, two_shapes_with_two_block_tables_share_a_step, 0, 2);
        tcase_add_loop_test(tests, a_number_that_does_not_fit_reaches_exactly_those_that_see_it, 0,
                            12);
        tcase_add_loop_test(tests, a_nan_in_one_slice_reaches_the_whole_head, 0, 8);
    }
    return "attention";
}
