#include "input_match.h"

#include <inttypes.h>
#include <sys/stat.h>

#include "llmbatch/base/log.h"

/* The teacher may have further tokens, as a model tuned for chat has beyond its base. */
static bool check_tokenizer(const Teacher *teacher, const Manifest *old, Error *error) {
    if (!teacher->tokenizer || !json_is_object(old->tokenizer)) {
        return old->format.vocab_size == teacher->vocab_size ||
               FAIL(error, "one has no tokenizer to compare, and they have %s and %s logits",
                    readable_count(old->format.vocab_size).text,
                    readable_count(teacher->vocab_size).text);
    }
    const int64_t size = json_integer_value(json_member(old->tokenizer, "size"));
    if (size > tokenizer_size(teacher->tokenizer)) {
        return FAIL(error, "it has %s tokens, and the teacher's only %s", readable_count(size).text,
                    readable_count(tokenizer_size(teacher->tokenizer)).text);
    }
    json_t *hash = json_sprintf("%016" PRIx64,
                                tokenizer_vocabulary_hash_below(teacher->tokenizer, (int32_t)size));
    bool is_same = json_equal(hash, json_member(old->tokenizer, "vocabulary"));
    json_decref(hash);
    return is_same || FAIL(error, "some of its %s ids stand for other tokens in the teacher's",
                           readable_count(size).text);
}

/* What cannot be examined fails later, where it is used. */
static bool is_same_folder(const char *first, const char *second) {
    struct stat a;
    struct stat b;
    return stat(first, &a) == 0 && stat(second, &b) == 0 && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

bool input_folders_match(const Teacher *teacher, const Options *options, Error *error) {
    const InputFolders *inputs = options->input_folders;
    for (size_t i = 0; inputs && i < inputs->folders.count; i++) {
        const InputFolder *folder = &inputs->folders.items[i];
        if (is_same_folder(folder->path, options->output)) {
            return FAIL(error, "%s is both an input and the output: name a new folder with -o",
                        folder->path);
        }
        if (!check_tokenizer(teacher, folder->manifest, error)) {
            return FAIL_WITHIN(error, "%s was made by %s, which has another tokenizer",
                               folder->path,
                               json_text(json_member(folder->manifest->model, "path")).data);
        }
    }
    return true;
}
