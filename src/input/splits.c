/* The hub's conventions: NAME-00002-of-00010.parquet is a numbered file of the split NAME; else a
 * word such as "train" or "dev" names the split, in a folder's name before the file's. The
 * dataset's card may give any files to a split of any name. */
#include "splits.h"

#include <fnmatch.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/log.h"

#define DIGITS "[0-9][0-9][0-9][0-9][0-9]"
#define BETWEEN_WORDS "-._ /0123456789"

enum { NUMBER_SIZE = sizeof "-00002" - 1, MOST_NAMED = 12 };

static const char *const split_words[][2] = {
    {"train", "train"},      {"training", "train"}, {"validation", "validation"},
    {"valid", "validation"}, {"dev", "validation"}, {"val", "validation"},
    {"test", "test"},        {"testing", "test"},   {"eval", "test"},
    {"evaluation", "test"}};

typedef struct {
    char *name; /* of numbered files, their pattern */
    const char *first_file;
    int64_t files, numbered_files; /* the second is what their names say, or 0 */
} Split;

typedef ARRAY(Split) Splits;

static Split split_of(const char *path) {
    for (const char *at = path_name(path); *at; at++) {
        if (fnmatch("-" DIGITS "-of-" DIGITS "*", at, 0) == 0) {
            const char *total = at + NUMBER_SIZE + strlen("-of-");
            return (Split){.name = string_format("%.*s-*-of-%.*s", (int)(at - path), path,
                                                 (int)strspn(total, "0123456789"), total),
                           .numbered_files = strtoll(total, NULL, 10)};
        }
    }
    for (const char *at = path; *at; at += strspn(at, BETWEEN_WORDS)) {
        Text word = {at, strcspn(at, BETWEEN_WORDS)};
        for (size_t i = 0; i < COUNT_OF(split_words); i++) {
            if (text_equal(word, text_of(split_words[i][0]))) {
                return (Split){.name = string_copy(split_words[i][1])};
            }
        }
        at += word.size;
    }
    return (Split){.name = string_copy("one without a name")};
}

static void add_file(Splits *splits, const char *path) {
    Split split = split_of(path);
    for (size_t i = splits->count; i-- > 0;) {
        if (strcmp(splits->items[i].name, split.name) == 0) {
            splits->items[i].files++;
            free(split.name);
            return;
        }
    }
    split.first_file = path;
    split.files = 1;
    ARRAY_PUSH(splits, split);
}

static bool refuse_several(const char *folder, const Splits *splits, Error *error) {
    Buffer list = {0};
    for (size_t i = 0; i < MIN(splits->count, MOST_NAMED); i++) {
        const Split *split = &splits->items[i];
        buffer_printf(&list, "%s%s", i > 0 ? ", " : "", split->name);
        if (split->numbered_files == 0) {
            buffer_printf(&list, " (%s%s)", split->first_file, split->files > 1 ? " and more" : "");
        }
    }
    error_set(error, "%s has %zu splits, so name the files or the folder of one: %s%s", folder,
              splits->count, list.data, splits->count > MOST_NAMED ? " and others" : "");
    buffer_free(&list);
    return false;
}

static bool check_whole(const char *folder, const Split *split, Error *error) {
    return split->numbered_files == 0 || split->files == split->numbered_files ||
           FAIL(error,
                "%s has %s file%s named %s, not %s: fetch it again, or name the files to read "
                "just those",
                folder, readable_count(split->files).text, plural(split->files), split->name,
                readable_count(split->numbered_files).text);
}

/* The card's header has a line "config_name: NAME" or two for each subset. */
static int64_t list_subsets(const char *header, Buffer *list) {
    const char *const key = "config_name:";
    int64_t count = 0;
    for (const char *at = strstr(header, key); at; at = strstr(at, key)) {
        at += strlen(key);
        at += strspn(at, " '\"");
        char *item = string_format(" %.*s,", (int)strcspn(at, "'\"\r\n"), at);
        if (!strstr(buffer_text(list).data, item)) {
            buffer_append_text(list, text_of(item));
            count++;
        }
        free(item);
    }
    return count;
}

static bool share_a_subfolder(const PathList *names) {
    Text first = {names->items[0], (size_t)(path_name(names->items[0]) - names->items[0])};
    for (size_t i = 0; i < names->count; i++) {
        const char *name = names->items[i];
        if (!text_equal(first, (Text){name, (size_t)(path_name(name) - name)})) {
            return false;
        }
    }
    return first.size > 0;
}

/* Subsets often repeat each other's rows. A download of just one still has the card of all. */
static bool check_one_subset(const char *folder, const char *header, const PathList *names,
                             Error *error) {
    Buffer list = {0};
    bool ok = share_a_subfolder(names) || list_subsets(header, &list) <= 1 ||
              FAIL(error, "%s has several subsets, so name the files or the folder of one:%.*s",
                   folder, (int)list.size - 1, list.data);
    buffer_free(&list);
    return ok;
}

static const char *line_start(const char *header, const char *at) {
    while (at > header && at[-1] != '\n') {
        at--;
    }
    return at;
}

/* The list item that has `key`: from its dash, up to a line that is indented less than the key. */
static Text item_around(const char *header, const char *key) {
    const char *start = line_start(header, key);
    size_t indent = (size_t)(key - start);
    while (start > header && strspn(start, " ") >= indent) {
        start = line_start(header, start - 1);
    }
    const char *end = key + strcspn(key, "\n");
    while (*end && strspn(end + 1, " ") >= indent) {
        end += 1 + strcspn(end + 1, "\n");
    }
    return (Text){start, (size_t)(end - start)};
}

/* `item` has "split: NAME", and "path:" with one pattern or a list of them. */
static Split declared_split(Text item, const char *name, const PathList *names) {
    const char *const between = " \r\n'\",[]{}";
    name += strspn(name, between);
    Split split = {.name = string_format("%.*s", (int)strcspn(name, between), name)};
    char *words = string_format("%.*s", (int)item.size, item.data);
    char *rest = NULL;
    ARRAY(const char *) patterns = {0};
    for (const char *word = strtok_r(words, between, &rest); word;
         word = strtok_r(NULL, between, &rest)) {
        ARRAY_PUSH(&patterns, word);
    }
    for (size_t i = names->count; i-- > 0;) {
        for (size_t j = 0; j < patterns.count; j++) {
            if (fnmatch(patterns.items[j], names->items[i], 0) == 0) {
                split.first_file = names->items[i];
                split.files++;
                break;
            }
        }
    }
    free((void *)patterns.items);
    free(words);
    return split;
}

static void splits_free(Splits *splits) {
    for (size_t i = 0; i < splits->count; i++) {
        free(splits->items[i].name);
    }
    free(splits->items);
}

/* Only splits with a file here count, and they may overlap: one that has all the files will do. */
static bool check_one_declared(const char *folder, const char *header, const PathList *names,
                               Error *error) {
    const char *const key = "split: ";
    Splits splits = {0};
    bool one_has_all = false;
    for (const char *at = strstr(header, key); at && !one_has_all; at = strstr(at + 1, key)) {
        Split split = declared_split(item_around(header, at), at + strlen(key), names);
        one_has_all = split.files == (int64_t)names->count;
        if (split.files > 0) {
            ARRAY_PUSH(&splits, split);
        } else {
            free(split.name);
        }
    }
    bool ok = one_has_all || splits.count <= 1 || refuse_several(folder, &splits, error);
    splits_free(&splits);
    return ok;
}

static bool check_card(const char *folder, const PathList *names, Error *error) {
    if (names->count == 1) {
        return true;
    }
    char *path = path_join(folder, "README.md");
    Buffer card = {0};
    bool exists = false;
    bool ok =
        path_check_exists(path, &exists, error) && (!exists || file_read_text(path, &card, error));
    char *header_end =
        ok && exists && strncmp(card.data, "---", 3) == 0 ? strstr(card.data, "\n---") : NULL;
    if (header_end) {
        *header_end = '\0';
        ok = check_one_subset(folder, card.data, names, error) &&
             check_one_declared(folder, card.data, names, error);
    }
    buffer_free(&card);
    free(path);
    return ok;
}

bool splits_check_one_whole(const char *folder, const PathList *names, Error *error) {
    Splits splits = {0};
    for (size_t i = 0; i < names->count; i++) {
        add_file(&splits, names->items[i]);
    }
    REQUIRE(splits.count > 0);
    bool ok = splits.count > 1                     ? refuse_several(folder, &splits, error)
              : splits.items[0].numbered_files > 0 ? check_whole(folder, &splits.items[0], error)
                                                   : check_card(folder, names, error);
    splits_free(&splits);
    return ok;
}
