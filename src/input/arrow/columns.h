/* Which of a table's values are read, and how a row of them is written as JSON. */
#ifndef LLMBATCH_INPUT_ARROW_COLUMNS_H
#define LLMBATCH_INPUT_ARROW_COLUMNS_H

#include <string>
#include <vector>

#include <arrow/type_fwd.h>

#include "module.h"

struct Column {
    std::string name;
    std::shared_ptr<arrow::DataType> type; /* of an extension type, its storage */
    std::string extension;                 /* that type's name, or empty */
    bool is_left_out = false;
    bool null_is_padding = false; /* as a member of an object, it is then left out */
    std::vector<Column> children; /* the type's fields, or a dictionary's values */
};

std::vector<Column> columns_plan(const arrow::Schema &schema, const TableSource &source);

/* Replaces `json`, and stops soon after `most_bytes`. The batch has passed Validate(), which leaves
 * its offsets and indices unchecked: one that points outside its array is an exception. */
void row_write_json(const std::vector<Column> &columns, const arrow::RecordBatch &batch,
                    int64_t row, size_t most_bytes, std::string &json);

#endif
