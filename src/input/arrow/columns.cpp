#include "columns.h"

#include <algorithm>

#include <arrow/extension_type.h>
#include <arrow/util/key_value_metadata.h>

namespace {

using arrow::Type;

bool is_left_out(const Column &column) {
    return column.is_left_out;
}

bool has_nothing_to_read(const Column &column, bool is_used) {
    const std::vector<Column> &children = column.children;
    switch (column.type->id()) {
    case Type::BINARY:
    case Type::LARGE_BINARY:
    case Type::BINARY_VIEW:
    case Type::FIXED_SIZE_BINARY:
        return !is_used && column.extension != "arrow.uuid";
    case Type::INTERVAL_MONTHS:
    case Type::INTERVAL_DAY_TIME:
    case Type::INTERVAL_MONTH_DAY_NANO:
        return true;
    case Type::STRUCT: /* an image keeps its path */
        return !children.empty() && std::ranges::all_of(children, is_left_out);
    case Type::MAP:
        return std::ranges::any_of(children[0].children, is_left_out);
    default:
        return std::ranges::any_of(children, is_left_out);
    }
}

Column plan(const arrow::Field &field, bool is_used) {
    Column column;
    column.name = field.name();
    column.type = field.type();
    if (column.type->id() == Type::EXTENSION) {
        const auto &extension = static_cast<const arrow::ExtensionType &>(*field.type());
        column.extension = extension.extension_name();
        column.type = extension.storage_type();
    } else if (field.metadata()) { /* one that this Arrow does not know */
        column.extension = field.metadata()->Get("ARROW:extension:name").ValueOr("");
    }
    if (column.type->id() == Type::DICTIONARY) {
        const auto &dictionary = static_cast<const arrow::DictionaryType &>(*column.type);
        column.children.push_back(plan(*arrow::field("", dictionary.value_type()), is_used));
    }
    for (const auto &child : column.type->fields()) {
        column.children.push_back(plan(*child, is_used));
    }
    column.is_left_out = has_nothing_to_read(column, is_used);
    return column;
}

/* Arrow gives the objects of a column the members of them all, and fills the gaps with null. Where
 * a tool's schema may show that a null is meant, ../padding.h decides. */
void mark_padding(Column &column) {
    for (Column &child : column.children) {
        child.null_is_padding = child.name != "default" && child.name != "const";
        if (child.name != "arguments") {
            mark_padding(child);
        }
    }
}

bool loses_values(const Column &column) {
    return column.is_left_out || std::ranges::any_of(column.children, loses_values);
}

} // namespace

std::vector<Column> columns_plan(const arrow::Schema &schema, const TableSource &source) {
    std::vector<Column> columns;
    for (const auto &field : schema.fields()) {
        bool is_used = source.is_used(source.context, field->name().c_str());
        columns.push_back(plan(*field, is_used));
        if (is_used) {
            mark_padding(columns.back());
        }
        if (loses_values(columns.back())) {
            source.note_left_out(source.context, field->name().c_str());
        }
    }
    return columns;
}
