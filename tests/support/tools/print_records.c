/* usage: print_records FILE [RECORD...]
 * Prints each record's text and a NUL. Then it seeks to those named, and prints them again. */
#include <stdio.h>

#include "llmbatch/base/memory.h"
#include "llmbatch/input/records.h"

static ReadStatus print_next(RecordReader *reader, Record *record, Error *error) {
    ReadStatus status = record_reader_next(reader, record, error);
    if (status == READ_RECORD) {
        REQUIRE(fwrite(record->json.data, 1, record->json.size, stdout) == record->json.size);
        REQUIRE(putchar('\0') != EOF);
    }
    return status;
}

int main(int argc, char **argv) {
    REQUIRE(argc > 1);
    Error error;
    RecordReader *reader = record_reader_open(argv + 1, 1, &error);
    ARRAY(InputPosition) positions = {0};
    Record record;
    ReadStatus status = READ_FAILED;
    while (reader && (status = print_next(reader, &record, &error)) == READ_RECORD) {
        ARRAY_PUSH(&positions, record.at);
    }
    for (int i = 2; i < argc && status != READ_FAILED; i++) {
        size_t index = strtoul(argv[i], NULL, 10);
        REQUIRE(index < positions.count);
        status = record_reader_seek(reader, positions.items[index], &error)
                     ? print_next(reader, &record, &error)
                     : READ_FAILED;
    }
    free(positions.items);
    record_reader_close(reader);
    if (status == READ_FAILED) {
        fprintf(stderr, "%s\n", error.message);
    }
    return status == READ_FAILED ? EXIT_REFUSED : EXIT_DONE;
}
