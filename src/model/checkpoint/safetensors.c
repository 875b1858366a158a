/* The safetensors format: a little-endian 64-bit length, that much JSON, then the tensors' bytes,
 * which must fill the rest of the file without gap or overlap. */
#include <endian.h>
#include <inttypes.h>

#include "llmbatch/base/json.h"
#include "llmbatch/model/checkpoint.h"

static const uint64_t max_header_bytes = 100000000; /* the format's own limit */

static const struct {
    const char *name;
    int64_t size;
    bool is_float;
    NumberType type;
} element_types[] = {
    {"BF16", 2, true, TYPE_BFLOAT16},
    {"F16", 2, true, TYPE_FLOAT16},
    {"F32", 4, true, TYPE_FLOAT32},
    {"F64", .size = 8},
    {"F8_E4M3", 1, true, TYPE_FLOAT8},
    {"F8_E5M2", .size = 1},
    {"F8_E8M0", .size = 1},
    {"BOOL", .size = 1},
    {"I8", .size = 1},
    {"U8", .size = 1},
    {"I16", .size = 2},
    {"U16", .size = 2},
    {"I32", .size = 4},
    {"U32", .size = 4},
    {"I64", .size = 8},
    {"U64", .size = 8},
};

/* Sets the tensor's type and shape, and returns through `bytes` the size that they imply. */
static bool read_type_and_shape(const json_t *entry, Tensor *tensor, int64_t *bytes, Error *error) {
    Text type = json_text(json_object_get(entry, "dtype"));
    *bytes = 0;
    for (size_t i = 0; i < COUNT_OF(element_types); i++) {
        if (text_equal(type, text_of(element_types[i].name))) {
            tensor->type_name = element_types[i].name;
            tensor->is_float = element_types[i].is_float;
            tensor->type = element_types[i].type;
            *bytes = element_types[i].size;
        }
    }
    if (*bytes == 0) {
        return FAIL(error, "its type '%s' is unknown", type.data);
    }
    const json_t *shape = json_object_get(entry, "shape");
    bool valid = json_is_array(shape) && json_array_size(shape) <= MAX_TENSOR_RANK;
    for (; valid && (size_t)tensor->rank < json_array_size(shape); tensor->rank++) {
        int64_t *size = &tensor->shape[tensor->rank];
        valid =
            json_whole_number(json_array_get(shape, (size_t)tensor->rank), 0, INT64_MAX, size) &&
            !__builtin_mul_overflow(*bytes, *size, bytes);
    }
    return valid || FAIL(error, "its shape is not valid");
}

static bool read_tensor(const json_t *entry, Text data, Tensor *tensor, Error *error) {
    int64_t bytes = 0;
    if (!read_type_and_shape(entry, tensor, &bytes, error)) {
        return false;
    }
    const json_t *offsets = json_object_get(entry, "data_offsets");
    int64_t start = 0;
    int64_t end = 0;
    if (!json_whole_number(json_array_get(offsets, 0), 0, INT64_MAX, &start) ||
        !json_whole_number(json_array_get(offsets, 1), start, INT64_MAX, &end) ||
        end - start != bytes) {
        return FAIL(error, "its offsets do not match its shape");
    }
    if ((uint64_t)end > data.size) {
        return FAIL(error,
                    "it ends %" PRIu64 " bytes past the end of the file, which is cut short; "
                    "download it again",
                    (uint64_t)end - data.size);
    }
    tensor->bytes = (Text){data.data + start, (size_t)bytes};
    return true;
}

static int compare_places(const void *left, const void *right) {
    Text a = ((const Tensor *)left)->bytes;
    Text b = ((const Tensor *)right)->bytes;
    if (a.data != b.data) {
        return a.data > b.data ? 1 : -1;
    }
    return (a.size > b.size) - (a.size < b.size);
}

static bool check_tiling(TensorList *tensors, size_t first, Text data, Error *error) {
    if (tensors->count > first) {
        qsort(tensors->items + first, tensors->count - first, sizeof(Tensor), compare_places);
    }
    const char *end = data.data;
    for (size_t i = first; i < tensors->count; i++) {
        const Tensor *tensor = &tensors->items[i];
        if (tensor->bytes.data != end) {
            return FAIL(error, "the tensor %s overlaps another or follows a gap", tensor->name);
        }
        end += tensor->bytes.size;
    }
    return end == data.data + data.size || FAIL(error, "it has bytes after its last tensor");
}

static bool read_tensors(json_t *entries, Text data, TensorList *tensors, Error *error) {
    size_t first = tensors->count;
    const char *name = NULL;
    json_t *entry = NULL;
    json_object_foreach (entries, name, entry) {
        if (strcmp(name, "__metadata__") != 0) {
            ARRAY_PUSH(tensors, (Tensor){.name = string_copy(name)});
            if (!read_tensor(entry, data, &tensors->items[tensors->count - 1], error)) {
                return FAIL_WITHIN(error, "the tensor %s", name);
            }
        }
    }
    return check_tiling(tensors, first, data, error);
}

bool safetensors_parse(Text file, TensorList *tensors, Text *header, Error *error) {
    if (text_starts_with(file, text_of("version https://git-lfs"))) {
        return FAIL(error, "it is a Git LFS pointer, not the weights; run `git lfs pull`");
    }
    uint64_t length = UINT64_MAX;
    if (file.size >= sizeof length) {
        memcpy(&length, file.data, sizeof length);
        length = le64toh(length);
    }
    if (length > max_header_bytes || length > file.size - sizeof length) {
        return FAIL(error, "it is cut short, or is not a safetensors file");
    }
    *header = (Text){file.data + sizeof length, length};
    json_error_t syntax = {.text = "it is no object"};
    json_t *entries = json_loadb(header->data, header->size, JSON_REJECT_DUPLICATES, &syntax);
    Text data = {header->data + length, file.size - sizeof length - length};
    bool ok = json_is_object(entries) ? read_tensors(entries, data, tensors, error)
                                      : FAIL(error, "its header is damaged: %s", syntax.text);
    json_decref(entries);
    return ok;
}
