#include "tokenizer_file.h"

#include "json_cursor.h"
#include "llmbatch/base/file.h"
#include "llmbatch/base/memory.h"

/* Refuses a folder that has its tokenizer only in another format. */
static bool check_format(const char *directory, const char *path, Error *error) {
    static const char usual_way[] = "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)";
    static const char tekken_way[] =
        "convert_tekken_tokenizer() and save_pretrained(), as the manual's tokenizers.md shows";
    static const struct {
        const char *name, *way_out;
    } others[] = {
        {"tokenizer.model", usual_way}, {"tekken.json", tekken_way}, {"vocab.json", usual_way}};
    bool has_own = false;
    if (!path_check_exists(path, &has_own, error)) {
        return false;
    }
    for (size_t i = 0; !has_own && i < COUNT_OF(others); i++) {
        bool found = false;
        if (!directory_has(directory, others[i].name, &found, error)) {
            return false;
        }
        if (found) {
            return FAIL(error, "%s has %s but no tokenizer.json; Transformers writes one with %s",
                        directory, others[i].name, others[i].way_out);
        }
    }
    return true;
}

/* Moves the cursor from before an object to the value of its member `key`. */
static bool find_member(JsonCursor *cursor, const char *key) {
    Buffer name = {0};
    bool found = false;
    bool more = json_cursor_take(cursor, '{');
    while (more && json_cursor_string(cursor, &name) && json_cursor_take(cursor, ':')) {
        found = text_equal(buffer_text(&name), text_of(key));
        more = !found && json_cursor_skip(cursor).size > 0 && json_cursor_take(cursor, ',');
    }
    buffer_free(&name);
    return found;
}

static Text member_text(JsonCursor object, const char *key) {
    return find_member(&object, key) ? json_cursor_skip(&object) : text_of("");
}

/* Parses the file with a 0 in place of each of the two long values. */
static json_t *parse_rest(const TokenizerFile *file) {
    bool in_order = file->vocabulary.data < file->merges.data;
    const Text cuts[] = {in_order ? file->vocabulary : file->merges,
                         in_order ? file->merges : file->vocabulary};
    Buffer rest = {0};
    const char *at = file->content.data;
    for (size_t i = 0; i < COUNT_OF(cuts); i++) {
        buffer_append(&rest, at, (size_t)(cuts[i].data - at));
        buffer_append_text(&rest, text_of("0"));
        at = cuts[i].data + cuts[i].size;
    }
    buffer_append(&rest, at, (size_t)(file->content.data + file->content.size - at));
    json_t *root = json_loadb(rest.data, rest.size, JSON_ALLOW_NUL, NULL);
    buffer_free(&rest);
    return root;
}

bool tokenizer_file_read(TokenizerFile *file, const char *directory, Error *error) {
    file->path = path_join(directory, "tokenizer.json");
    if (!check_format(directory, file->path, error) ||
        !file_read_text(file->path, &file->content, error)) {
        return false;
    }
    JsonCursor model = {buffer_text(&file->content)};
    if (find_member(&model, "model")) {
        file->vocabulary = member_text(model, "vocab");
        file->merges = member_text(model, "merges");
    }
    if (file->vocabulary.size > 0 && file->merges.size > 0) {
        file->root = parse_rest(file);
    }
    if (!file->root) {
        /* It will be refused; the whole tree, or the line of the fault, tells why. */
        file->root = json_read_object(file->path, 0, error);
    }
    return file->root != NULL;
}

void tokenizer_file_free(TokenizerFile *file) {
    free(file->path);
    buffer_free(&file->content);
    json_decref(file->root);
}
