/* latent_store() and latent_attend(), over a cache that starts full of NaN. */
#include <stdio.h>

#include "rows.h"

enum { LATENT = 512, ROTARY = 64 };

typedef struct {
    NumberType type;
    int32_t heads, key_size, value_size, query_rank;
    bool rotates_neighbours;
    int32_t longest;
    int32_t decoded; /* of each row's tokens, the last so many are generated ones */
} Case;

static const Case cases[] = {
    {TYPE_FLOAT16, 3, 128, 128, 72, true, 600, 3},
    {TYPE_BFLOAT16, 5, 192, 256, 0, false, 600, 3},
    {TYPE_FLOAT16, 20, 192, 256, 768, true, 300, 40},
    {TYPE_BFLOAT16, 16, 128, 128, 1536, true, 1100, 3},
    /* Several tiles of heads, and more decoding than one block takes at a time. */
    {TYPE_FLOAT16, 70, 128, 128, 0, false, 1600, 2},
    {TYPE_BFLOAT16, 128, 128, 128, 0, true, 200, 30},
    {TYPE_FLOAT16, 1, 128, 128, 0, true, 8300, 3},
};

/* The last TWINS rows start with the same COMMON tokens as the one before them, in its blocks. */
enum { ROWS = 9, LONGEST_ROW = 6, TWINS = 2, COMMON = 2 * BLOCK_TOKENS, FAULTY = 130 };
static const int32_t lengths[ROWS] = {1, 19, 65, 66, 67, 131, 0, 190, 260};

/* How the rows are put into steps. */
typedef struct {
    int32_t step_tokens, span_tokens, decode_spans; /* the last two of a row */
    bool uses_graphs;
} Schedule;

static const Schedule whole = {10000, 10000, 64, false};

enum { COMPRESSED, QUERIES, QUERY_LATENTS, OUTPUTS, ARRAYS };

typedef struct {
    Rig rig;
    const Case *one;
    LatentAttention layer;
    PagedRow rows[ROWS];
    int64_t total;
    Tensor cache, tensors[ARRAYS];
    int64_t widths[ARRAYS];
    float *values[ARRAYS]; /* of all rows' tokens */
} Run;

static void attend(void *context, const DeviceStep *step) {
    const Run *run = context;
    run->rig.backend->latent_store(run->rig.device, step, &run->layer);
    run->rig.backend->latent_attend(run->rig.device, step, &run->layer, run->tensors[OUTPUTS].data);
}

/* Returns the blocks of the cache. */
static int32_t place_rows(Run *run) {
    int32_t next_block = NO_BLOCK + 1;
    for (int i = 0; i < ROWS; i++) {
        PagedRow *row = &run->rows[i];
        row->length = i == LONGEST_ROW ? run->one->longest : lengths[i];
        row->done = i >= ROWS - TWINS ? COMMON : 0;
        row->first = run->total - row->done;
        run->total += row->length - row->done;
        int32_t count = (int32_t)divide_up(row->length, BLOCK_TOKENS);
        row->blocks = NEW_ARRAY(int32_t, count);
        for (int32_t block = count - 1; block >= 0; block--) {
            bool is_common = block * BLOCK_TOKENS < row->done;
            row->blocks[block] = is_common ? row[-1].blocks[block] : next_block++;
        }
    }
    return next_block;
}

static void create_layer(Run *run, LatentShape shape, int32_t step_tokens) {
    const Rig *rig = &run->rig;
    int32_t blocks = place_rows(run);
    run->widths[COMPRESSED] = latent_compressed_width(&shape);
    run->widths[QUERIES] = latent_query_width(&shape);
    run->widths[QUERY_LATENTS] = shape.query_rank;
    run->widths[OUTPUTS] = latent_output_width(&shape);
    for (int i = 0; i < ARRAYS; i++) {
        int64_t count = run->total * run->widths[i];
        run->values[i] = i <= QUERIES ? rig_random((uint64_t)i, count, 1) : NEW_ARRAY(float, count);
        run->tensors[i] = rig_tensor(rig, rig->type, step_tokens * run->widths[i], NULL);
    }
    float frequencies[ROTARY / 2];
    for (int i = 0; i < ROTARY / 2; i++) {
        frequencies[i] = powf(10000, -2.0F * (float)i / ROTARY);
    }
    run->cache =
        rig_tensor(rig, rig->type, (int64_t)blocks * BLOCK_TOKENS * (LATENT + ROTARY), NULL);
    run->layer = (LatentAttention){
        .shape = shape,
        .compressed = run->tensors[COMPRESSED].data,
        .query_latents = run->tensors[QUERY_LATENTS].data,
        .queries = run->tensors[QUERIES].data,
        .query_norm = shape.query_rank
                          ? rig_random_tensor(rig, TYPE_FLOAT32, 2, shape.query_rank, 1).data
                          : NULL,
        .latent_norm = rig_random_tensor(rig, TYPE_FLOAT32, 3, LATENT, 2).data,
        .epsilon = 0.125F,
        .up = rig_random_matrix(rig, USE_LATENT_UP, 4,
                                (int64_t)shape.heads * (shape.key_size + shape.value_size), LATENT),
        .cache = run->cache.data,
        .cache_blocks = blocks,
        .rope_frequencies = rig_tensor(rig, TYPE_FLOAT32, ROTARY / 2, frequencies).data,
        .rope_scale = 1.125F};
}

static void fill_step(Run *run, Schedule schedule, Step *step, int64_t *origins) {
    RowShare shares[ROWS] = {0};
    int32_t room = schedule.step_tokens;
    for (int i = 0; i < ROWS; i++) {
        const PagedRow *row = &run->rows[i];
        if (i >= ROWS - TWINS && run->rows[LONGEST_ROW].done + shares[LONGEST_ROW].given < COMMON) {
            break;
        }
        int32_t prompt_left = MAX(row->length - run->one->decoded - row->done, 0);
        shares[i].given = MIN(MIN(prompt_left, schedule.span_tokens), room);
        room -= shares[i].given;
        int32_t most = shares[i].given == prompt_left ? MIN(schedule.decode_spans, room) : 0;
        shares[i].decoded = MIN(most, row->length - row->done - shares[i].given);
        room -= shares[i].decoded;
    }
    rows_fill_step(run->rows, shares, ROWS, step, origins);
    /* Only a step with a target for each token becomes a graph. */
    step->target_count = schedule.uses_graphs ? step->decode_count : 0;
}

/* The results start as NaN. */
static void run_step(Run *run, const Step *step, const int64_t *origins) {
    for (int i = 0; i < ARRAYS; i++) {
        rows_upload(&run->rig, run->tensors[i], i <= QUERIES ? run->values[i] : NULL,
                    run->widths[i], origins, step->token_count);
    }
    rig_run(&run->rig, step, attend, run);
    for (int i = QUERY_LATENTS; i < ARRAYS; i++) {
        rows_download(&run->rig, run->tensors[i], run->values[i], run->widths[i], origins,
                      step->token_count);
    }
}

/* Unless it is 0, `fault` goes into the latent of the longest row's token FAULTY. */
static Run compute(Side side, const Case *one, Schedule schedule, float fault) {
    LatentShape shape = {one->heads,
                         one->key_size,
                         ROTARY,
                         one->value_size,
                         LATENT,
                         one->query_rank,
                         1 / sqrtf((float)(one->key_size + ROTARY)),
                         one->rotates_neighbours};
    int32_t tokens = MIN(schedule.step_tokens, one->longest + 600);
    int32_t spans = MIN(ROWS * (1 + schedule.decode_spans), tokens);
    Blueprint blueprint = {.shapes = {{SUBLAYER_LATENT_ATTENTION, .latent = shape}},
                           .shape_count = 1,
                           .limits = {.max_tokens = tokens,
                                      .max_spans = spans,
                                      .max_targets = spans,
                                      .max_blocks = 4096,
                                      .max_length = MAX(one->longest, lengths[ROWS - 1])}};
    Run run = {.rig = rig_open(side, one->type, blueprint, schedule.uses_graphs), .one = one};
    create_layer(&run, shape, tokens);
    run.values[COMPRESSED][(run.rows[LONGEST_ROW].first + FAULTY) * run.widths[COMPRESSED] +
                           one->query_rank + 9] += fault;

    Step step = step_create(&run.rig.blueprint);
    int64_t *origins = NEW_ARRAY(int64_t, tokens);
    schedule.step_tokens = tokens;
    fill_step(&run, schedule, &step, origins);
    while (step.token_count > 0) {
        run_step(&run, &step, origins);
        fill_step(&run, schedule, &step, origins);
    }
    free(rig_read(&run.rig, run.cache)); /* for its guards */
    free(origins);
    step_free(&step);
    rig_close(&run.rig);
    return run;
}

static void run_free(Run *run) {
    rows_free(run->rows, ROWS);
    for (int i = 0; i < ARRAYS; i++) {
        free(run->values[i]);
    }
}

/* A score errs by roundings of the query, the latent and what `up` makes of one of them, which the
 * softmax magnifies by the score's size; the weights, the values and the output are rounded too. */
static void expect_tokens_close(const char *kind, int row, int64_t first, int64_t end,
                                const Run *found, const Run *expected) {
    char name[64];
    snprintf(name, sizeof name, "%d heads, row %d, %s", found->one->heads, row, kind);
    int64_t start = (found->rows[row].first + first) * found->widths[OUTPUTS];
    if (first < end) {
        expect_close(name, found->values[OUTPUTS] + start, expected->values[OUTPUTS] + start,
                     (end - first) * found->one->heads, found->one->value_size,
                     12 * rounding_of(found->one->type));
    }
}

START_TEST(latent_attention_matches_the_cpu_however_it_is_cut) {
    const Case *one = &cases[_i];
    Run expected = compute(REFERENCE, one, whole, 0);
    Run found = compute(TESTED, one, whole, 0);
    if (one->query_rank > 0) {
        expect_close("query latents", found.values[QUERY_LATENTS], expected.values[QUERY_LATENTS],
                     found.total, one->query_rank, rounding_of(one->type));
    }
    for (int row = ROWS - 1; row >= 0; row--) {
        int32_t first = row >= ROWS - TWINS ? COMMON : 0;
        int32_t length = found.rows[row].length;
        int32_t given = MAX(length - one->decoded, first);
        expect_tokens_close("given", row, first, given, &found, &expected);
        expect_tokens_close("generated", row, given, length, &found, &expected);
    }
    /* The short steps see more than one pass takes. */
    const Schedule others[] = {{300, 171, 2, false}, {97, one->longest > 2000 ? 90 : 31, 1, true}};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        Run cut = compute(TESTED, one, others[i], 0);
        expect_same_bits(others[i].uses_graphs ? "outputs of short steps" : "outputs of other cuts",
                         cut.values[OUTPUTS], found.values[OUTPUTS],
                         found.total * found.widths[OUTPUTS]);
        run_free(&cut);
    }
    run_free(&found);
    run_free(&expected);
}
END_TEST

START_TEST(a_latent_that_is_not_finite_reaches_exactly_those_that_see_it) {
    const Case *one = &cases[_i];
    Run clean = compute(TESTED, one, whole, 0);
    Run broken = compute(TESTED, one, whole, _i % 2 ? NAN : INFINITY);
    int64_t width = clean.widths[OUTPUTS];
    int64_t first = (clean.rows[LONGEST_ROW].first + FAULTY) * width;
    int64_t end = (clean.rows[LONGEST_ROW].first + one->longest) * width;
    int64_t numbers = 0;
    for (int64_t i = first; i < end; i++) {
        numbers += !isnan(broken.values[OUTPUTS][i]);
        broken.values[OUTPUTS][i] = clean.values[OUTPUTS][i];
    }
    expect(numbers == 0, "%ld outputs after the fault are not NaN", numbers);
    expect_same_bits("the other outputs", broken.values[OUTPUTS], clean.values[OUTPUTS],
                     clean.total * width);
    run_free(&broken);
    run_free(&clean);
}
END_TEST

const char *rig_suite(TCase *tests) {
    tcase_add_loop_test(tests, latent_attention_matches_the_cpu_however_it_is_cut, 0,
                        rig_runs_all() ? COUNT_OF(cases) : 2);
    if (rig_runs_all()) {
        tcase_add_loop_test(tests, a_latent_that_is_not_finite_reaches_exactly_those_that_see_it, 0,
                            2);
    }
    return "latent";
}
