#include <endian.h>

#include "llmbatch/base/random.h"
#include "llmbatch/model/checkpoint.h"
#include "unit.h"

static const char sound_header[] =
    "{\"b\":{\"dtype\":\"F32\",\"shape\":[2,3],\"data_offsets\":[8,32]},"
    "\"empty\":{\"dtype\":\"F16\",\"shape\":[0,7],\"data_offsets\":[8,8]},"
    "\"a\":{\"dtype\":\"BF16\",\"shape\":[4],\"data_offsets\":[0,8]}}";
enum { HEADER_BYTES = sizeof sound_header - 1, DATA_START = 8 + HEADER_BYTES, DATA_BYTES = 32 };

static void assert_tiling(const TensorList *tensors, const char *next, const char *end) {
    for (size_t i = 0; i < tensors->count; i++) {
        const Tensor *tensor = &tensors->items[i];
        int64_t bytes = number_type_size(tensor->type);
        for (int32_t axis = 0; axis < tensor->rank; axis++) {
            bytes *= tensor->shape[axis];
        }
        assert_that(tensor->bytes.data == next);
        assert_that(!tensor->is_float || tensor->bytes.size == (size_t)bytes);
        next += tensor->bytes.size;
    }
    assert_that(next == end);
}

START_TEST(a_changed_header_is_refused_or_still_tiles_the_file) {
    static const char letters[] = "0123468-.e,[] FI";
    const uint64_t seeds = 20000;
    uint64_t accepted = 0;
    for (uint64_t seed = 0; seed < seeds; seed++) {
        char file[DATA_START + DATA_BYTES] = {0};
        memcpy(file, &(uint64_t){htole64(HEADER_BYTES)}, 8);
        memcpy(file + 8, sound_header, HEADER_BYTES);
        uint64_t changes = seed % 3;
        for (uint64_t i = 0; i < changes; i++) {
            file[random_below(seed, 2 * i, DATA_START)] =
                letters[random_below(seed, 2 * i + 1, sizeof letters - 1)];
        }
        size_t size = seed % 5 == 0 ? random_below(seed, 2 * changes, sizeof file) : sizeof file;
        TensorList tensors = {0};
        Text header;
        Error error;
        bool ok = safetensors_parse((Text){file, size}, &tensors, &header, &error);
        assert_that(changes > 0 || ok == (size == sizeof file));
        if (ok) {
            assert_tiling(&tensors, file + DATA_START, file + size);
            accepted += changes > 0;
        }
        for (size_t i = 0; i < tensors.count; i++) {
            free(tensors.items[i].name);
        }
        free(tensors.items);
    }
    ck_assert(accepted > seeds / 100);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_test(tests, a_changed_header_is_refused_or_still_tiles_the_file);
    return "safetensors";
}
