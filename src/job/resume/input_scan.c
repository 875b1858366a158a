/* Each file is cut into pieces on its own, and a piece is a part. But a file's first piece joins
 * the part before it where both are small, and is then read again to carry that part's hash on. */
#include "input_scan.h"

#include <inttypes.h>
#include <math.h>

#include "llmbatch/base/hash.h"

/* What a kill loses of a replica's work. */
static const double planned_part_seconds = 120;
/* A part's records are in memory at once, on rank 0 and on the rank that runs them. */
static const int64_t max_part_bytes = 256 * MIB;
static const int64_t record_overhead_bytes = 56;
static const int64_t max_planned_part_rows = 65536;
/* With fewer parts than this for each replica, one part more or less unbalances the job. */
static const int64_t parts_per_taker = 4;
static const double guessed_rows = 1e7;

typedef struct {
    PartEdges edges; /* its records count from the file's first */
    int64_t bytes;
    double seconds;
} Piece;

typedef struct {
    /* In the files before it. The first cut takes both to be 0, since nobody knows yet. */
    int64_t records_before;
    double seconds_before;
    bool is_to_be_cut;
    ARRAY(Piece) pieces;
    int64_t records;
    uint64_t hash;
    double seconds, generated_seconds;
    Workload workload;
    size_t last_part; /* 1 + the index of the last that starts in it, or 0 */
} ScannedFile;

typedef struct {
    const ScanOrders *orders;
    const Options *options;
    int64_t file_count;
    ScannedFile *files;
    int thread_count;
    CostModel *costs;    /* each thread's */
    RowGroup first_rows; /* of the first usable record */
    RecordCost first_cost;
    double part_seconds;
    int64_t records_taken; /* only under --limit, when there is one thread */
    ARRAY(PartEdges) parts;
    Workload workload;
} Scan;

uint64_t input_scan_hash_record(uint64_t hash, const Record *record) {
    Text stored = {(const char *)&record->group_hash, sizeof record->group_hash};
    return hash_more(hash ^ (uint64_t)record->at.offset ^ (uint64_t)record->at.line << 40,
                     record->is_table_row ? stored : record->json);
}

json_t *input_scan_describe_file(const char *path, int64_t records, uint64_t hash,
                                 const InputStamp *stamp) {
    json_t *input = json_object();
    json_put(input, "path", json_string_lossy(text_of(path)));
    json_put(input, "records", json_integer(records));
    json_put(input, "hash", json_sprintf("%016" PRIx64, hash));
    json_put(input, "stamp", json_string(stamp->text));
    return input;
}

static int64_t rows_of(const PartEdges *edges) {
    return edges->record_end - edges->start.record;
}

static int64_t most_rows(const Scan *scan) {
    return scan->options->part_rows > 0 ? scan->options->part_rows : max_planned_part_rows;
}

/* What is left, at the file's start, of a part of --part-rows that earlier files began. */
static int64_t first_piece_rows(const Scan *scan, const ScannedFile *file) {
    int64_t rows = scan->options->part_rows;
    return rows > 0 ? rows - file->records_before % rows : max_planned_part_rows;
}

/* Edges keep to a grid, so that their roundings do not add up to a last, tiny part. */
static double next_edge(const Scan *scan, const ScannedFile *file, double record_seconds) {
    double start = (file->seconds_before + file->seconds) / scan->part_seconds;
    double cell = file->pieces.count == 0 ? floor(start + record_seconds / scan->part_seconds / 2)
                                          : round(start);
    return (cell + 1) * scan->part_seconds - file->seconds_before;
}

static bool piece_is_full(const Scan *scan, const ScannedFile *file, bool is_past_edge) {
    const Piece *piece = &file->pieces.items[file->pieces.count - 1];
    int64_t rows = file->pieces.count == 1 ? first_piece_rows(scan, file) : most_rows(scan);
    return piece->bytes >= max_part_bytes || rows_of(&piece->edges) >= rows ||
           (scan->options->part_rows == 0 && is_past_edge);
}

static ReadStatus cut_records(const Scan *scan, ScannedFile *file, PassReader *reader,
                              Error *error) {
    CostModel *costs = &scan->costs[pass_reader_thread(reader)];
    cost_model_begin_file(costs, scan->first_cost);
    double edge = 0;
    Record record;
    ReadStatus status = READ_RECORD;
    while ((status = pass_reader_next(reader, &record, error)) == READ_RECORD) {
        double seconds = cost_model_estimate(costs, &record);
        if (file->records == 0 || piece_is_full(scan, file, file->seconds + seconds / 2 > edge)) {
            edge = next_edge(scan, file, seconds);
            ARRAY_PUSH(&file->pieces, (Piece){.edges.start = record.at});
        }
        Piece *piece = &file->pieces.items[file->pieces.count - 1];
        piece->edges.record_end = ++file->records;
        piece->edges.hash = input_scan_hash_record(piece->edges.hash, &record);
        piece->bytes += record_bytes(&record) + record_overhead_bytes;
        piece->seconds += seconds;
        file->hash = input_scan_hash_record(file->hash, &record);
        file->seconds += seconds;
        file->generated_seconds += costs->mean.generated_seconds;
    }
    cost_model_end_file(costs, file->records, &file->workload);
    return status;
}

static bool cut_file(void *context, int64_t index, PassReader *reader, Error *error) {
    Scan *scan = context;
    ScannedFile *file = &scan->files[index];
    bool ok = true;
    if (file->is_to_be_cut) {
        free(file->pieces.items);
        free(file->workload.items);
        *file = (ScannedFile){.records_before = file->records_before,
                              .seconds_before = file->seconds_before};
        pass_reader_open(reader, index, records_allowed(scan->options, scan->records_taken));
        ok = cut_records(scan, file, reader, error) != READ_FAILED;
    }
    if (scan->options->limit > 0) {
        scan->records_taken += file->records;
    }
    return ok;
}

/* Carries the hash of a file's last part on through the first pieces of the files that joined it.
 */
static bool hash_joined_pieces(void *context, int64_t index, PassReader *reader, Error *error) {
    Scan *scan = context;
    if (scan->files[index].last_part == 0) {
        return true;
    }
    PartEdges *part = &scan->parts.items[scan->files[index].last_part - 1];
    ReadStatus status = READ_END;
    for (int64_t next = index + 1; status == READ_END && next < scan->file_count &&
                                   scan->files[next].records_before < part->record_end;
         next++) {
        pass_reader_open(reader, next, part->record_end - scan->files[next].records_before);
        Record record;
        while ((status = pass_reader_next(reader, &record, error)) == READ_RECORD) {
            part->hash = input_scan_hash_record(part->hash, &record);
        }
    }
    return status != READ_FAILED;
}

static bool watch(void *context) {
    const ScanOrders *orders = ((const Scan *)context)->orders;
    return !orders->is_needed || orders->is_needed(orders->context);
}

static PassResult run_pass(Scan *scan, const char *activity, PassTask *task, Error *error) {
    InputPass pass = {.options = scan->options,
                      .activity = activity,
                      .task_count = scan->file_count,
                      .depth = READ_SKIMMED,
                      .context = scan,
                      .run = task,
                      .watch = watch};
    return input_pass_run(&pass, error);
}

static PassResult cut_files(Scan *scan, const char *activity, Error *error) {
    scan->records_taken = 0;
    PassResult result = run_pass(scan, activity, cut_file, error);
    for (int64_t i = 1; i < scan->file_count; i++) {
        const ScannedFile *before = &scan->files[i - 1];
        scan->files[i].records_before = before->records_before + before->records;
        scan->files[i].seconds_before = before->seconds_before + before->seconds;
    }
    return result;
}

/* A planned part is the pieces whose middles lie in one cell of the grid. */
static void join_pieces(Scan *scan) {
    scan->parts.count = 0;
    int64_t part_bytes = 0;
    double part_cell = 0;
    for (int64_t i = 0; i < scan->file_count; i++) {
        ScannedFile *file = &scan->files[i];
        file->last_part = 0;
        double seconds = file->seconds_before;
        for (size_t n = 0; n < file->pieces.count; n++) {
            const Piece *piece = &file->pieces.items[n];
            double cell = floor((seconds + piece->seconds / 2) / scan->part_seconds);
            int64_t cost = MAX(llround(piece->seconds * 1e6), 1);
            PartEdges *last = scan->parts.count ? &scan->parts.items[scan->parts.count - 1] : NULL;
            if (last && n == 0 && part_bytes + piece->bytes <= max_part_bytes &&
                rows_of(last) + rows_of(&piece->edges) <= most_rows(scan) &&
                (scan->options->part_rows > 0 || cell == part_cell)) {
                last->record_end += rows_of(&piece->edges);
                last->cost += cost;
                part_bytes += piece->bytes;
            } else {
                PartEdges part = piece->edges;
                part.start.record += file->records_before;
                part.record_end += file->records_before;
                part.cost = cost;
                ARRAY_PUSH(&scan->parts, part);
                file->last_part = scan->parts.count;
                part_bytes = piece->bytes;
            }
            part_cell = cell;
            seconds += piece->seconds;
        }
    }
}

/* Makes the parts of a job of a few minutes smaller, and says whether it has. */
static bool balance_parts(Scan *scan) {
    double seconds = 0;
    double generated_seconds = 0;
    for (int64_t i = 0; i < scan->file_count; i++) {
        seconds += scan->files[i].seconds;
        generated_seconds += scan->files[i].generated_seconds;
    }
    int64_t takers = scan->orders->sizing->takers;
    int64_t planned = (int64_t)scan->parts.count;
    if (scan->options->part_rows > 0 || takers == 1 || planned >= takers * parts_per_taker) {
        return false;
    }
    /* A replica fills its batch before it decodes, so it would take small parts from the others. */
    bool generates = generated_seconds > seconds / 2;
    int64_t wanted = generates ? round_up(planned, takers) : takers * parts_per_taker;
    scan->part_seconds = seconds / (double)wanted;
    return true;
}

/* Marks the files whose edges depend on those before them, now that these are known. */
static void choose_files_to_cut_again(Scan *scan) {
    bool is_rebalanced = balance_parts(scan);
    for (int64_t i = 0; i < scan->file_count; i++) {
        ScannedFile *file = &scan->files[i];
        int64_t first_rows = first_piece_rows(scan, file);
        file->is_to_be_cut =
            is_rebalanced || (first_rows < most_rows(scan) && first_rows < file->records);
    }
}

/* A wrong field name should fail the job before a night's scan, not after it. */
static bool find_usable_record(Scan *scan, Error *error) {
    const Options *options = scan->options;
    CostModel *costs = &scan->costs[0];
    RecordReader *reader = record_reader_set(
        record_reader_open(options->operands.items, options->operands.count, error),
        options_reading(options, READ_TEXT));
    ReadStatus status = reader ? READ_RECORD : READ_FAILED;
    while (status == READ_RECORD && costs->trial.usable == 0 &&
           !input_trial_is_hopeless(&costs->trial) &&
           records_allowed(options, costs->trial.tried) > 0) {
        Record record;
        status = record_reader_next(reader, &record, error);
        if (status == READ_RECORD) {
            cost_model_learn(costs, &record);
        }
    }
    record_reader_close(reader);
    scan->first_cost = costs->mean;
    scan->first_rows = costs->latest;
    return status != READ_FAILED && input_trial_check(&costs->trial, options, error);
}

/* Cuts every file afresh, for the replica that the sizing has. */
static PassResult cut_all_files(Scan *scan, const char *activity, Error *error) {
    scan->first_cost = cost_model_price(&scan->costs[0], scan->first_rows, scan->first_cost.bytes);
    for (int64_t i = 0; i < scan->file_count; i++) {
        ScannedFile *file = &scan->files[i];
        file->is_to_be_cut = true;
        file->records_before = 0;
        file->seconds_before = 0;
    }
    return cut_files(scan, activity, error);
}

/* Parts are cut for a replica, which is chosen for the workload, which only the scan can tell. So
 * it takes the input for many records like the first, and cuts again if that chose wrongly. */
static PassResult cut_for_fastest_replica(Scan *scan, Error *error) {
    PartSizing *sizing = scan->orders->sizing;
    RowGroup guess = scan->first_rows;
    guess.rows = guessed_rows;
    if (!part_sizing_choose(sizing, &(Workload){.items = &guess, .count = 1}, error)) {
        return PASS_FAILED;
    }
    ReplicaSize guessed = sizing->size;
    PassResult result = cut_all_files(scan, "scanning the input", error);
    if (result != PASS_DONE) {
        return result;
    }
    for (int64_t i = 0; i < scan->file_count; i++) {
        workload_add_all(&scan->workload, &scan->files[i].workload, 1);
    }
    if (!part_sizing_choose(sizing, &scan->workload, error)) {
        return PASS_FAILED;
    }
    return sizing->size.shards == guessed.shards && sizing->size.stages == guessed.stages
               ? PASS_DONE
               : cut_all_files(scan, "scanning the input for another layout", error);
}

static PassResult find_parts(Scan *scan, Error *error) {
    PassResult result = cut_for_fastest_replica(scan, error);
    if (result == PASS_DONE) {
        join_pieces(scan);
        choose_files_to_cut_again(scan);
        result = cut_files(scan, "cutting the input into parts", error);
    }
    if (result != PASS_DONE) {
        return result;
    }
    join_pieces(scan);
    return run_pass(scan, "hashing the parts that span files", hash_joined_pieces, error);
}

static void take_result(Scan *scan, Manifest *manifest) {
    InputTrial *trial = &scan->costs[0].trial;
    for (int i = 1; i < scan->thread_count; i++) {
        trial->has_raw_prompt |= scan->costs[i].trial.has_raw_prompt;
    }
    input_trial_warn(trial);
    manifest->inputs = json_array();
    for (int64_t i = 0; i < scan->file_count; i++) {
        json_push(manifest->inputs,
                  input_scan_describe_file(scan->options->operands.items[i], scan->files[i].records,
                                           scan->files[i].hash, &scan->orders->stamps[i]));
    }
    manifest->parts = scan->parts.items;
    manifest->part_count = (int64_t)scan->parts.count;
    scan->parts.items = NULL;
    free(manifest->workload.items);
    manifest->workload = scan->workload;
    scan->workload = (Workload){0};
}

static void scan_free(Scan *scan) {
    for (int i = 0; i < scan->thread_count; i++) {
        cost_model_free(&scan->costs[i]);
    }
    for (int64_t i = 0; i < scan->file_count; i++) {
        free(scan->files[i].pieces.items);
        free(scan->files[i].workload.items);
    }
    free(scan->costs);
    free(scan->files);
    free(scan->parts.items);
    free(scan->workload.items);
}

PassResult input_scan(const ScanOrders *orders, Manifest *manifest, Error *error) {
    const Options *options = orders->options;
    Scan scan = {.orders = orders,
                 .options = options,
                 .file_count = (int64_t)options->operands.count,
                 .files = NEW_ARRAY(ScannedFile, options->operands.count),
                 .part_seconds = planned_part_seconds};
    scan.thread_count = (int)MIN(input_pass_thread_count(options), scan.file_count);
    scan.costs = NEW_ARRAY(CostModel, scan.thread_count);
    bool ok = true;
    for (int i = 0; ok && i < scan.thread_count; i++) {
        ok = cost_model_init(&scan.costs[i], options, orders->sizing, error);
    }
    PassResult result =
        ok && find_usable_record(&scan, error) ? find_parts(&scan, error) : PASS_FAILED;
    /* A trial may take the first records of a file that is still being written. */
    bool may_grow = options->limit > 0 && result == PASS_DONE;
    if (result != PASS_DROPPED && !may_grow &&
        !input_stamps_check_sizes(options, orders->stamps, 0, scan.file_count, error)) {
        error_set(error, "%s while it was scanned; run the command again once it is whole",
                  error->message);
        result = PASS_FAILED;
    }
    if (result == PASS_DONE) {
        take_result(&scan, manifest);
    }
    scan_free(&scan);
    return result;
}
