#include "unit.h"

#include <ftw.h>
#include <stdio.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/memory.h"

static char *folder;

const char *unit_folder(void) {
    if (!folder) {
        const char *parent = getenv("TMPDIR");
        folder = path_join(parent ? parent : "/tmp", "llmbatch-unit-XXXXXX");
        ck_assert_ptr_nonnull(mkdtemp(folder));
    }
    return folder;
}

char *unit_write_file(const char *name, Text content) {
    char *path = path_join(unit_folder(), name);
    FILE *file = fopen(path, "wb");
    ck_assert_ptr_nonnull(file);
    ck_assert_uint_eq(fwrite(content.data, 1, content.size, file), content.size);
    ck_assert_int_eq(fclose(file), 0);
    return path;
}

void unit_write_below(const char *name, const char *content) {
    char *parent = string_format("%s/%.*s", unit_folder(), (int)(path_name(name) - name), name);
    Error error;
    assert_ok(make_directories(parent, &error), error);
    free(unit_write_file(name, text_of(content)));
    free(parent);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static void remove_folder(void) {
    if (folder) {
        ck_assert_int_eq(nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
        free(folder);
        folder = NULL;
    }
}

int main(void) {
    TCase *tests = tcase_create("tests");
    tcase_set_timeout(tests, 300);
    tcase_add_checked_fixture(tests, NULL, remove_folder);
    Suite *suite = suite_create(unit_suite(tests));
    suite_add_tcase(suite, tests);
    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed > 0;
}
