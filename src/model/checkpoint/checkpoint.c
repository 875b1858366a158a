#include "llmbatch/model/checkpoint.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/hash.h"
#include "llmbatch/base/json.h"
#include "llmbatch/base/pulse.h"
#include "read_ahead.h"

static const char single_name[] = "model.safetensors";
static const char index_name[] = "model.safetensors.index.json";

/* Half the usual limit on descriptors. Any further files are only mapped. */
enum { MOST_OPEN_FILES = 512 };

struct Checkpoint {
    ARRAY(MappedFile) files;
    TensorList tensors;
    uint64_t header_hashes; /* summed, so that the index's order does not count */
};

/* Sets `*name` to the file that a checkpoint begins with, or to NULL. */
static bool find_first_file(const char *directory, const char **name, Error *error) {
    bool has_single = false;
    bool has_index = false;
    bool ok = directory_has(directory, single_name, &has_single, error) &&
              (has_single || directory_has(directory, index_name, &has_index, error));
    *name = has_single ? single_name : has_index ? index_name : NULL;
    return ok;
}

bool checkpoint_exists(const char *directory, bool *exists, Error *error) {
    const char *name = NULL;
    bool ok = find_first_file(directory, &name, error);
    *exists = name != NULL;
    return ok;
}

static bool map_file(const char *path, bool may_stay_open, MappedFile *mapping, Error *error) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) {
        return FAIL_ERRNO(error, "cannot open it");
    }
    struct stat status;
    bool ok = fstat(descriptor, &status) == 0 || FAIL_ERRNO(error, "cannot examine it");
    ok = ok && (status.st_size > 0 || FAIL(error, "it is empty"));
    if (ok) {
        mapping->size = (size_t)status.st_size;
        mapping->memory = mmap(NULL, mapping->size, PROT_READ, MAP_PRIVATE, descriptor, 0);
        ok = mapping->memory != MAP_FAILED || FAIL_ERRNO(error, "cannot map it");
    }
    mapping->descriptor = ok && may_stay_open && !descriptor_is_local(descriptor) ? descriptor : -1;
    REQUIRE(mapping->descriptor >= 0 || close(descriptor) == 0);
    return ok;
}

static bool add_file(Checkpoint *checkpoint, const char *directory, const char *name,
                     Error *error) {
    char *path = path_join(directory, name);
    MappedFile mapping = {0};
    Text header = {0};
    bool ok = map_file(path, checkpoint->files.count < MOST_OPEN_FILES, &mapping, error);
    if (ok) {
        ARRAY_PUSH(&checkpoint->files, mapping);
        ok = safetensors_parse((Text){mapping.memory, mapping.size}, &checkpoint->tensors, &header,
                               error);
    }
    if (ok) {
        checkpoint->header_hashes += hash_more(0, header);
    } else {
        error_add_context(error, "%s", path);
    }
    free(path);
    pulse_beat();
    return ok;
}

static bool add_indexed_files(Checkpoint *checkpoint, const char *directory, Error *error) {
    json_t *index = json_read_model_file(directory, index_name, true, error);
    json_t *map = json_object_get(index, "weight_map");
    bool ok = index && (json_object_size(map) > 0 ||
                        FAIL(error, "%s/%s has no weight_map", directory, index_name));
    json_t *opened = json_object();
    const char *tensor = NULL;
    json_t *file = NULL;
    json_object_foreach (map, tensor, file) {
        const char *name = json_string_value(file);
        ok = ok &&
             (name || FAIL(error, "%s/%s names no file for %s", directory, index_name, tensor));
        if (ok && !json_object_get(opened, name)) {
            json_put(opened, name, json_true());
            ok = add_file(checkpoint, directory, name, error);
        }
    }
    json_decref(opened);
    json_decref(index);
    return ok;
}

static int compare_names(const void *left, const void *right) {
    return strcmp(((const Tensor *)left)->name, ((const Tensor *)right)->name);
}

static bool sort_by_name(TensorList *tensors, const char *directory, Error *error) {
    if (tensors->count == 0) {
        return FAIL(error, "the checkpoint in %s holds no tensors", directory);
    }
    qsort(tensors->items, tensors->count, sizeof(Tensor), compare_names);
    for (size_t i = 1; i < tensors->count; i++) {
        if (compare_names(&tensors->items[i - 1], &tensors->items[i]) == 0) {
            return FAIL(error, "the tensor %s is in two files of %s", tensors->items[i].name,
                        directory);
        }
    }
    return true;
}

/* `name` is a file of tensors, or the index. */
Checkpoint *checkpoint_open_file(const char *directory, const char *name, Error *error) {
    Checkpoint *checkpoint = NEW(Checkpoint);
    bool ok = strcmp(name, index_name) == 0 ? add_indexed_files(checkpoint, directory, error)
                                            : add_file(checkpoint, directory, name, error);
    if (!ok || !sort_by_name(&checkpoint->tensors, directory, error)) {
        checkpoint_close(checkpoint);
        return NULL;
    }
    return checkpoint;
}

Checkpoint *checkpoint_open(const char *directory, Error *error) {
    const char *first = NULL;
    if (!find_first_file(directory, &first, error)) {
        return NULL;
    }
    if (!first) {
        error_set(error,
                  "%s has neither %s nor %s; other formats must first be saved as safetensors",
                  directory, single_name, index_name);
        return NULL;
    }
    return checkpoint_open_file(directory, first, error);
}

void checkpoint_close(Checkpoint *checkpoint) {
    if (!checkpoint) {
        return;
    }
    for (size_t i = 0; i < checkpoint->files.count; i++) {
        const MappedFile *file = &checkpoint->files.items[i];
        REQUIRE(munmap(file->memory, file->size) == 0);
        REQUIRE(file->descriptor < 0 || close(file->descriptor) == 0);
    }
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        free(checkpoint->tensors.items[i].name);
    }
    free(checkpoint->files.items);
    free(checkpoint->tensors.items);
    free(checkpoint);
}

const TensorList *checkpoint_tensors(const Checkpoint *checkpoint) {
    return &checkpoint->tensors;
}

static int compare_name_with_tensor(const void *name, const void *tensor) {
    return strcmp(name, ((const Tensor *)tensor)->name);
}

const Tensor *checkpoint_find(const Checkpoint *checkpoint, const char *name) {
    return bsearch(name, checkpoint->tensors.items, checkpoint->tensors.count, sizeof(Tensor),
                   compare_name_with_tensor);
}

const MappedFile *checkpoint_file_at(const Checkpoint *checkpoint, const char *address) {
    for (size_t i = 0; i < checkpoint->files.count; i++) {
        const MappedFile *file = &checkpoint->files.items[i];
        if ((uintptr_t)address - (uintptr_t)file->memory < file->size) {
            return file;
        }
    }
    return NULL;
}

static Text hashed_bytes(const Tensor *tensor) {
    return (Text){tensor->bytes.data, MIN(tensor->bytes.size, (size_t)(4 * KIB))};
}

uint64_t checkpoint_hash(const Checkpoint *checkpoint) {
    const TensorList *tensors = &checkpoint->tensors;
    ReadAhead *ahead = read_ahead_create(checkpoint);
    for (size_t i = 0; i < tensors->count; i++) {
        read_ahead_want(ahead, hashed_bytes(&tensors->items[i]));
    }
    read_ahead_advance(ahead);
    read_ahead_free(ahead);
    uint64_t hash = checkpoint->header_hashes;
    for (size_t i = 0; i < tensors->count; i++) {
        hash = hash_more(hash, hashed_bytes(&tensors->items[i]));
        pulse_beat();
    }
    return hash;
}
