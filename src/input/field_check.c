#include "llmbatch/input/field_check.h"

#include <fnmatch.h>

#include "decode.h"
#include "field_names.h"
#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/input/records.h"

/* A field may be rare, or in one file only. */
enum { RECORDS_IN_ALL = 1000000, LEAST_RECORDS_OF_A_FILE = 1000 };

typedef struct {
    FieldNames wanted;       /* a field stops being chosen once it is seen */
    bool hides[FIELD_COUNT]; /* a record has it under its usual name, and can do without */
    Reading reading;
    int64_t records;
    json_t *first; /* the first record that is valid, or NULL */
} Search;

static Field first_wanted(const Search *search) {
    Field field = 0;
    while (field < FIELD_COUNT && !search->wanted.chosen[field]) {
        field++;
    }
    return field;
}

/* Writers of JSON escape none of these characters. */
static bool may_hold(Text json, const char *name) {
    return fnmatch("*[!A-Za-z0-9_. -]*", name, 0) == 0 ||
           memmem(json.data, json.size, name, strlen(name));
}

/* Spares the decoding of most records. */
static bool may_hold_wanted(const Search *search, Text json) {
    for (Field field = 0; field < FIELD_COUNT; field++) {
        if (search->wanted.chosen[field] &&
            (may_hold(json, search->wanted.name[field]) ||
             (!search->hides[field] && may_hold(json, field_key(field))))) {
            return true;
        }
    }
    return false;
}

/* A name that no record has leaves the usual field unread. But a slip must not take an answer
 * away, which would turn scoring into generating. */
static bool can_hide(const json_t *record, Field field) {
    bool is_answer = field >= FIELD_COMPLETION && field <= FIELD_OUTPUT;
    bool leaves_prompt = field < FIELD_PROMPT &&
                         (json_member(record, "prompt") || json_member(record, "instruction"));
    return json_object_get(record, field_key(field)) && !is_answer && !leaves_prompt;
}

static void search_record(Search *search, Text json) {
    json_t *originals = NULL;
    Error reason; /* it is reported as a reject */
    json_t *record = record_decode(json, &originals, &reason);
    FieldNames *wanted = &search->wanted;
    const char *body_name = wanted->name[FIELD_BODY];
    const json_t *body = body_name ? json_object_get(record, body_name) : NULL;
    for (Field field = 0; field < FIELD_COUNT; field++) {
        const char *name = wanted->name[field];
        if (wanted->chosen[field]) {
            wanted->chosen[field] = !json_object_get(record, name) && !json_object_get(body, name);
            search->hides[field] |= can_hide(record, field);
        }
    }
    search->first = search->first ? search->first : json_incref(record);
    json_decref(record);
    json_decref(originals);
}

static bool search_file(Search *search, char *const *path, int64_t most_records, Error *error) {
    RecordReader *reader = record_reader_set(record_reader_open(path, 1, error), search->reading);
    ReadStatus status = reader ? READ_RECORD : READ_FAILED;
    for (int64_t count = 0;
         status == READ_RECORD && count < most_records && first_wanted(search) < FIELD_COUNT;
         count++) {
        Record record;
        status = record_reader_next(reader, &record, error);
        if (status == READ_RECORD && record.is_stored_row) {
            break; /* it has no fields */
        }
        if (status == READ_RECORD && (!search->first || may_hold_wanted(search, record.json))) {
            search_record(search, record.json);
        }
        search->records += status == READ_RECORD;
        pulse_beat();
    }
    record_reader_close(reader);
    return status != READ_FAILED;
}

static bool judge_unseen(const Search *search, Field field, Error *error) {
    const char *key = field_key(field);
    const char *name = search->wanted.name[field];
    if (search->hides[field]) {
        log_warning("--field %s=%s: no record has the field \"%s\" (%s read), so \"%s\" is left "
                    "unread. If that is meant, give --field %s=none",
                    key, name, name, readable_count(search->records).text, key, key);
        return true;
    }
    Buffer found = {0};
    field_names_list(search->first, &found);
    error_set(error,
              "--field %s=%s: no record has the field \"%s\" (%s read); the first has %s. To leave "
              "a field unread, give --field %s=none",
              key, name, name, readable_count(search->records).text, found.data, key);
    buffer_free(&found);
    return false;
}

bool field_check_input(Reading reading, char *const *paths, size_t count, Error *error) {
    Search search = {.reading = reading};
    bool ok = field_names_init(&search.wanted, reading.renames, error);
    for (size_t i = 0; ok && i < count && first_wanted(&search) < FIELD_COUNT; i++) {
        ok = search_file(&search, &paths[i],
                         MAX(RECORDS_IN_ALL / (int64_t)count, LEAST_RECORDS_OF_A_FILE), error);
    }
    /* An input without a valid record has another fault, which its reader will name. */
    for (Field field = 0; ok && search.first && field < FIELD_COUNT; field++) {
        ok = !search.wanted.chosen[field] || judge_unseen(&search, field, error);
    }
    json_decref(search.first);
    return ok;
}
