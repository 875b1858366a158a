/* An input is parsed twice: as a whole file, and as a header, followed by as many bytes of data as
 * its last byte says. The second way reaches the checks behind the length and the JSON. */
#include <endian.h>

#include "llmbatch/model/checkpoint.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void parse(Text file) {
    TensorList tensors = {0};
    Text header;
    Error error;
    bool ok = safetensors_parse(file, &tensors, &header, &error);
    size_t covered = ok ? sizeof(uint64_t) + header.size : file.size;
    for (size_t i = 0; i < tensors.count; i++) {
        const Tensor *tensor = &tensors.items[i];
        if (ok) {
            REQUIRE(tensor->bytes.data == file.data + covered);
            covered += tensor->bytes.size;
            uint64_t bytes = (uint64_t)number_type_size(tensor->type);
            for (int32_t axis = 0; axis < tensor->rank; axis++) {
                bytes *= (uint64_t)tensor->shape[axis];
            }
            REQUIRE(!tensor->is_float || bytes == tensor->bytes.size);
        }
        free(tensor->name);
    }
    REQUIRE(covered == file.size);
    free(tensors.items);
}

static void parse_as_header(Text header, size_t data_bytes) {
    uint64_t length = htole64(header.size);
    size_t size = sizeof length + header.size + data_bytes;
    char *file = allocate(size, 1);
    memcpy(file, &length, sizeof length);
    memcpy(file + sizeof length, header.data, header.size);
    parse((Text){file, size});
    free(file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    parse((Text){(const char *)data, size});
    if (size > 0) {
        parse_as_header((Text){(const char *)data, size - 1}, data[size - 1]);
    }
    return 0;
}
