#include "llmbatch/job/input_scan.h"

#include <inttypes.h>
#include <math.h>
#include <sys/stat.h>

#include "llmbatch/base/hash.h"

#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/base/thread.h"
#include "record_cost.h"

/* What a kill loses of a replica's work. */
static const double planned_part_seconds = 120;
/* A part's records are in memory at once, on rank 0 and on the rank that runs them. */
static const int64_t max_part_bytes = 256 * MIB;
static const int64_t max_planned_part_rows = 65536;
/* With fewer parts than this for each replica, one part more or less unbalances the job. */
static const int64_t parts_per_taker = 4;

static const double first_notice_seconds = 5;
static const double notice_gap_seconds = 60;

typedef struct {
    int64_t records;
    uint64_t hash;
    char *stamp;
} FileFacts;

typedef struct {
    const Options *options;
    CostModel *costs; /* NULL: no parts are wanted */
    double part_seconds;
    FileFacts *files;
    ARRAY(PartEdges) parts;
    double seconds, seconds_before_part;
    int64_t part_bytes;
} Scan;

uint64_t input_scan_hash_record(uint64_t hash, const Record *record) {
    return hash_more(hash ^ (uint64_t)record->at.offset ^ (uint64_t)record->at.line << 40,
                     record->json);
}

/* Changes whenever the file may have. No user can set the last time. */
static char *file_stamp(const char *path) {
    struct stat status;
    if (stat(path, &status) != 0) {
        return string_copy("unknown");
    }
    return string_format("%jd:%ju:%jd.%09ld:%jd.%09ld", (intmax_t)status.st_size,
                         (uintmax_t)status.st_ino, (intmax_t)status.st_mtim.tv_sec,
                         status.st_mtim.tv_nsec, (intmax_t)status.st_ctim.tv_sec,
                         status.st_ctim.tv_nsec);
}

static void scan_init(Scan *scan, const Options *options) {
    *scan = (Scan){.options = options, .files = NEW_ARRAY(FileFacts, options->operands.count)};
    for (size_t i = 0; i < options->operands.count; i++) {
        scan->files[i].stamp = file_stamp(options->operands.items[i]);
        pulse_beat();
    }
}

static void scan_free(Scan *scan) {
    for (size_t i = 0; i < scan->options->operands.count; i++) {
        free(scan->files[i].stamp);
    }
    free(scan->files);
    free(scan->parts.items);
}

static bool part_is_full(const Scan *scan, double next_seconds) {
    const PartEdges *part = &scan->parts.items[scan->parts.count - 1];
    int64_t rows = part->record_end - part->start.record;
    if (scan->part_bytes >= max_part_bytes) {
        return true;
    }
    if (scan->options->part_rows > 0) {
        return rows >= scan->options->part_rows;
    }
    /* Edges keep to a grid, so that their roundings do not add up to a last, tiny part. */
    double edge = (round(scan->seconds_before_part / scan->part_seconds) + 1) * scan->part_seconds;
    return rows >= max_planned_part_rows || scan->seconds + next_seconds / 2 > edge;
}

static void add_to_part(Scan *scan, const Record *record) {
    double seconds = cost_model_estimate(scan->costs, record);
    if (scan->parts.count == 0 || part_is_full(scan, seconds)) {
        ARRAY_PUSH(&scan->parts, (PartEdges){.start = record->at});
        scan->seconds_before_part = scan->seconds;
        scan->part_bytes = 0;
    }
    PartEdges *part = &scan->parts.items[scan->parts.count - 1];
    part->record_end = record->at.record + 1;
    part->hash = input_scan_hash_record(part->hash, record);
    scan->seconds += seconds;
    scan->part_bytes += (int64_t)(record->json.size + sizeof *record);
}

static bool scan_records(Scan *scan, Error *error) {
    const Options *options = scan->options;
    RecordReader *reader =
        record_reader_open(options->operands.items, options->operands.count, error);
    ReadStatus status = reader ? READ_RECORD : READ_FAILED;
    double next_notice = clock_seconds() + first_notice_seconds;
    for (int64_t count = 0;
         status == READ_RECORD && (options->limit == 0 || count < options->limit) &&
         !(scan->costs && input_trial_is_hopeless(&scan->costs->trial));
         count++) {
        Record record;
        status = record_reader_next(reader, &record, error);
        if (status == READ_RECORD) {
            FileFacts *file = &scan->files[record.at.file];
            file->records++;
            file->hash = input_scan_hash_record(file->hash, &record);
            if (scan->costs) {
                add_to_part(scan, &record);
            }
            pulse_beat();
            if (count % KIB == 0 && clock_seconds() > next_notice) {
                log_info("scanning the input: %s records so far", readable_count(count).text);
                next_notice += notice_gap_seconds;
            }
        }
    }
    record_reader_close(reader);
    return status != READ_FAILED;
}

static json_t *describe_files(const Scan *scan) {
    json_t *inputs = json_array();
    for (size_t i = 0; i < scan->options->operands.count; i++) {
        json_t *input = json_object();
        json_put(input, "path", json_string_lossy(text_of(scan->options->operands.items[i])));
        json_put(input, "records", json_integer(scan->files[i].records));
        json_put(input, "hash", json_sprintf("%016" PRIx64, scan->files[i].hash));
        json_put(input, "stamp", json_string(scan->files[i].stamp));
        json_push(inputs, input);
    }
    return inputs;
}

json_t *input_scan_describe(const Options *options, const json_t *known, Error *error) {
    Scan scan;
    scan_init(&scan, options);
    bool untouched = json_array_size(known) == options->operands.count;
    for (size_t i = 0; untouched && i < options->operands.count; i++) {
        untouched = text_equal(json_text(json_object_get(json_array_get(known, i), "stamp")),
                               text_of(scan.files[i].stamp));
    }
    json_t *inputs = untouched                    ? json_deep_copy(known)
                     : scan_records(&scan, error) ? describe_files(&scan)
                                                  : NULL;
    scan_free(&scan);
    return inputs;
}

/* How many parts a job that came out at `planned` should have instead, or 0. */
static int64_t balanced_part_count(const PartSizing *sizing, const CostModel *costs,
                                   int64_t planned) {
    if (sizing->takers == 1 || planned >= sizing->takers * parts_per_taker) {
        return 0;
    }
    /* A replica fills its batch before it decodes, so it would take small parts from the others. */
    bool generates = costs->generated_seconds > costs->given_seconds;
    return generates ? round_up(planned, sizing->takers) : sizing->takers * parts_per_taker;
}

bool input_scan(const Options *options, const PartSizing *sizing, Manifest *manifest,
                Error *error) {
    double part_seconds = planned_part_seconds;
    for (bool is_first = true;; is_first = false) {
        CostModel costs;
        Scan scan;
        scan_init(&scan, options);
        scan.costs = &costs;
        scan.part_seconds = part_seconds;
        bool ok = cost_model_init(&costs, options, sizing, error) && scan_records(&scan, error) &&
                  input_trial_check(&costs.trial, options, error);
        /* Only a job of a few minutes is scanned twice. */
        int64_t wanted = ok && is_first && options->part_rows == 0
                             ? balanced_part_count(sizing, &costs, (int64_t)scan.parts.count)
                             : 0;
        if (wanted > 0) {
            part_seconds = scan.seconds / (double)wanted;
        } else if (ok) {
            input_trial_warn(&costs.trial);
            manifest->inputs = describe_files(&scan);
            manifest->parts = scan.parts.items;
            manifest->part_count = (int64_t)scan.parts.count;
            scan.parts.items = NULL;
        }
        cost_model_free(&costs);
        scan_free(&scan);
        if (wanted == 0) {
            return ok;
        }
    }
}
