/* Values are written as Python's json.dumps() would, so that a row reads as its line of JSON Lines
 * does. */
#include <charconv>
#include <cmath>
#include <ctime>
#include <stdexcept>

#include <arrow/array/data.h>
#include <arrow/record_batch.h>
#include <arrow/util/decimal.h>
#include <arrow/util/float16.h>
#include <arrow/util/ree_util.h>

#include "columns.h"

namespace {

using arrow::ArrayData;
using arrow::Type;

constexpr int64_t seconds_per_day = 86400;

void require_inside(int64_t start, int64_t count, int64_t size) {
    if (start < 0 || count < 0 || count > size - start) {
        throw std::runtime_error("an offset or an index points outside its array");
    }
}

/* `place` counts from the buffer's start. Not every writer aligns its buffers. */
template <typename Value> Value load(const ArrayData &array, size_t buffer, int64_t place) {
    Value value;
    memcpy(&value, array.buffers[buffer]->data() + place * int64_t{sizeof value}, sizeof value);
    return value;
}

bool load_bit(const ArrayData &array, size_t buffer, int64_t place) {
    return (load<uint8_t>(array, buffer, place / 8) >> place % 8 & 1) != 0;
}

bool is_null(const Column &column, const ArrayData &array, int64_t index) {
    require_inside(index, 1, array.length);
    return column.type->id() == Type::NA ||
           (array.MayHaveNulls() && !load_bit(array, 0, array.offset + index));
}

/* Also for the types that are stored as one. UINT64 comes back as its bits. */
int64_t load_integer(const arrow::DataType &type, const ArrayData &array, int64_t place) {
    bool is_unsigned = arrow::is_unsigned_integer(type.id());
    switch (type.bit_width()) {
    case 8:
        return is_unsigned ? load<uint8_t>(array, 1, place) : load<int8_t>(array, 1, place);
    case 16:
        return is_unsigned ? load<uint16_t>(array, 1, place) : load<int16_t>(array, 1, place);
    case 32:
        return is_unsigned ? int64_t{load<uint32_t>(array, 1, place)}
                           : load<int32_t>(array, 1, place);
    default:
        return load<int64_t>(array, 1, place);
    }
}

struct Range {
    int64_t start, count;
};

template <typename Offset> Range load_offsets(const ArrayData &array, int64_t place) {
    int64_t start = load<Offset>(array, 1, place);
    int64_t end = load<Offset>(array, 1, place + 1);
    require_inside(0, start, MAX(end, 0));
    return {start, MAX(end, 0) - start};
}

std::string_view bytes_in(const ArrayData &array, size_t buffer, Range range) {
    if (range.count == 0) {
        return {};
    }
    bool exists = buffer < array.buffers.size() && array.buffers[buffer];
    require_inside(range.start, range.count, exists ? array.buffers[buffer]->size() : 0);
    return {array.buffers[buffer]->data_as<char>() + range.start, static_cast<size_t>(range.count)};
}

std::string_view load_view(const ArrayData &array, int64_t place) {
    using View = arrow::BinaryViewType::c_type;
    auto view = load<View>(array, 1, place);
    if (view.is_inline()) {
        int64_t start = place * int64_t{sizeof view} + int64_t{sizeof view.inlined.size};
        return bytes_in(array, 1, {start, view.size()});
    }
    size_t buffer = 2 + size_t{static_cast<uint32_t>(view.ref.buffer_index)};
    return bytes_in(array, buffer, {view.ref.offset, view.size()});
}

int64_t ticks_per_second(const arrow::DataType &type) {
    constexpr int64_t of_unit[] = {1, 1000, 1000000, 1000000000};
    if (arrow::is_date(type.id())) {
        return type.id() == Type::DATE64 ? of_unit[arrow::TimeUnit::MILLI] : 1;
    }
    return of_unit[type.id() == Type::TIMESTAMP
                       ? static_cast<const arrow::TimestampType &>(type).unit()
                       : static_cast<const arrow::TimeType &>(type).unit()];
}

/* Whether the text can stand for a value without reaching into its neighbours. The rest of its
 * syntax is checked with the record's. */
bool is_self_contained(std::string_view text) {
    int64_t depth = 0;
    bool in_string = false;
    for (size_t at = 0; at < text.size(); at++) {
        char byte = text[at];
        if (byte == '"') {
            in_string = !in_string;
        } else if (in_string) {
            at += byte == '\\' ? 1 : 0;
        } else if (byte == '{' || byte == '[') {
            depth++;
        } else if (depth == 0 && (byte == ',' || byte == '}' || byte == ']')) {
            return false;
        } else if (byte == '}' || byte == ']') {
            depth--;
        }
    }
    return depth == 0 && !in_string && !text.empty();
}

struct RowWriter {
    std::string &json;
    size_t most_bytes;

    bool is_full() const {
        return json.size() > most_bytes;
    }

    void write_escape(char byte) {
        if (byte == '"' || byte == '\\' || byte == '\n') {
            json += '\\';
            json += byte == '\n' ? 'n' : byte;
        } else {
            json += "\\u00";
            write_hexadecimal(byte);
        }
    }

    void write_hexadecimal(char byte) {
        const char *digits = "0123456789abcdef";
        json += digits[static_cast<uint8_t>(byte) / 16];
        json += digits[static_cast<uint8_t>(byte) % 16];
    }

    /* Bytes that are not UTF-8 stay, and make the record a reject. */
    void write_string(std::string_view text) {
        text = text.substr(0, most_bytes);
        json += '"';
        size_t written = 0;
        for (size_t at = 0; at < text.size(); at++) {
            if (static_cast<uint8_t>(text[at]) < ' ' || text[at] == '"' || text[at] == '\\') {
                json += text.substr(written, at - written);
                write_escape(text[at]);
                written = at + 1;
            }
        }
        json += text.substr(written);
        json += '"';
    }

    void write_text(const Column &column, std::string_view text) {
        if (column.extension == "arrow.json" && text.size() <= most_bytes &&
            is_self_contained(text)) {
            json += text;
        } else {
            write_string(text);
        }
    }

    void write_fixed_bytes(const Column &column, std::string_view bytes) {
        bool is_uuid = column.extension == "arrow.uuid";
        json += '"';
        for (size_t at = 0; at < bytes.size() && !is_full(); at++) {
            if (is_uuid && (at == 4 || at == 6 || at == 8 || at == 10)) {
                json += '-';
            }
            write_hexadecimal(bytes[at]);
        }
        json += '"';
    }

    template <typename Number> void write_number(Number number) {
        char digits[32];
        json.append(digits, std::to_chars(digits, std::end(digits), number).ptr);
    }

    /* The fewest digits that give the number back, and never the look of an integer. */
    template <typename Real> void write_real(Real real) {
        if (std::isnan(real)) {
            json += "NaN";
        } else if (std::isinf(real)) {
            json += real < 0 ? "-Infinity" : "Infinity";
        } else {
            size_t start = json.size();
            write_number(real);
            json += json.find_first_of(".e", start) == std::string::npos ? ".0" : "";
        }
    }

    /* A string, since a double would lose digits. */
    template <typename Decimal> void write_decimal(const Column &column, std::string_view bytes) {
        Decimal decimal(reinterpret_cast<const uint8_t *>(bytes.data()));
        write_string(
            decimal.ToString(static_cast<const arrow::DecimalType &>(*column.type).scale()));
    }

    /* ISO 8601, in UTC. */
    void write_temporal(const arrow::DataType &type, int64_t count) {
        int64_t per_second = ticks_per_second(type);
        int64_t fraction = (count % per_second + per_second) % per_second;
        time_t seconds = type.id() == Type::DATE32
                             ? count * seconds_per_day
                             : count / per_second - (count % per_second < 0 ? 1 : 0);
        struct tm parts = {};
        if (gmtime_r(&seconds, &parts) == nullptr) { /* billions of years away */
            write_number(count);
            return;
        }
        char text[64];
        json += '"';
        if (!arrow::is_time(type.id())) {
            snprintf(text, sizeof text, "%04ld-%02d-%02d", parts.tm_year + 1900L, parts.tm_mon + 1,
                     parts.tm_mday);
            json += text;
        }
        if (!arrow::is_date(type.id())) {
            json += type.id() == Type::TIMESTAMP ? "T" : "";
            json.append(text, strftime(text, sizeof text, "%T", &parts));
            if (fraction != 0) {
                json += '.';
                json.append(std::to_string(per_second + fraction), 1); /* with its leading zeros */
            }
        }
        bool has_zone = type.id() == Type::TIMESTAMP &&
                        !static_cast<const arrow::TimestampType &>(type).timezone().empty();
        json += has_zone ? "Z\"" : "\"";
    }

    void write_list(const Column &column, const ArrayData &array, Range items) {
        const ArrayData &values = *array.child_data[0];
        require_inside(items.start, items.count, values.length);
        json += '[';
        for (int64_t i = 0; i < items.count && !is_full(); i++) {
            if (i > 0) {
                json += ',';
            }
            write_value(column.children[0], values, items.start + i);
        }
        json += ']';
    }

    void write_key(const Column &column, const ArrayData &keys, int64_t index) {
        size_t start = json.size();
        write_value(column, keys, index);
        if (json[start] != '"') {
            std::string key = json.substr(start);
            json.resize(start);
            write_string(key);
        }
        json += ':';
    }

    void write_map(const Column &column, const ArrayData &array, Range items) {
        const ArrayData &pairs = *array.child_data[0];
        const std::vector<Column> &halves = column.children[0].children;
        require_inside(items.start, items.count, pairs.length);
        json += '{';
        for (int64_t i = 0; i < items.count && !is_full(); i++) {
            json += i > 0 ? "," : "";
            write_key(halves[0], *pairs.child_data[0], pairs.offset + items.start + i);
            write_value(halves[1], *pairs.child_data[1], pairs.offset + items.start + i);
        }
        json += '}';
    }

    void write_object(const std::vector<Column> &members, const arrow::ArrayDataVector &arrays,
                      int64_t index) {
        json += '{';
        const char *separator = "";
        for (size_t i = 0; i < members.size() && !is_full(); i++) {
            if (!members[i].is_left_out &&
                !(members[i].null_is_padding && is_null(members[i], *arrays[i], index))) {
                json += separator;
                write_string(members[i].name);
                json += ':';
                write_value(members[i], *arrays[i], index);
                separator = ",";
            }
        }
        json += '}';
    }

    void write_union(const Column &column, const ArrayData &array, int64_t place) {
        const auto &type = static_cast<const arrow::UnionType &>(*column.type);
        auto code = load<uint8_t>(array, 1, place);
        require_inside(code, 1, std::ssize(type.child_ids()));
        require_inside(type.child_ids()[code], 1, type.num_fields());
        auto child = static_cast<size_t>(type.child_ids()[code]);
        write_value(column.children[child], *array.child_data[child],
                    type.id() == Type::DENSE_UNION ? load<int32_t>(array, 2, place) : place);
    }

    void write_nested(const Column &column, const ArrayData &array, int64_t place) {
        switch (column.type->id()) {
        case Type::STRUCT:
            return write_object(column.children, array.child_data, place);
        case Type::LIST:
            return write_list(column, array, load_offsets<int32_t>(array, place));
        case Type::LARGE_LIST:
            return write_list(column, array, load_offsets<int64_t>(array, place));
        case Type::LIST_VIEW:
            return write_list(column, array,
                              {load<int32_t>(array, 1, place), load<int32_t>(array, 2, place)});
        case Type::LARGE_LIST_VIEW:
            return write_list(column, array,
                              {load<int64_t>(array, 1, place), load<int64_t>(array, 2, place)});
        case Type::FIXED_SIZE_LIST: {
            int64_t size = static_cast<const arrow::FixedSizeListType &>(*column.type).list_size();
            return write_list(column, array, {place * size, size});
        }
        case Type::MAP:
            return write_map(column, array, load_offsets<int32_t>(array, place));
        case Type::SPARSE_UNION:
        case Type::DENSE_UNION:
            return write_union(column, array, place);
        case Type::DICTIONARY: {
            const auto &type = static_cast<const arrow::DictionaryType &>(*column.type);
            return write_value(column.children[0], *array.dictionary,
                               load_integer(*type.index_type(), array, place));
        }
        case Type::RUN_END_ENCODED:
            return write_value(column.children[1], *array.child_data[1],
                               arrow::ree_util::FindPhysicalIndex(array, 0, place));
        default:
            throw std::runtime_error("llmbatch cannot read the type " + column.type->ToString());
        }
    }

    void write_fixed(const Column &column, const ArrayData &array, int64_t place) {
        int64_t width = column.type->byte_width();
        std::string_view bytes = bytes_in(array, 1, {place * width, width});
        switch (column.type->id()) {
        case Type::DECIMAL32:
            return write_decimal<arrow::Decimal32>(column, bytes);
        case Type::DECIMAL64:
            return write_decimal<arrow::Decimal64>(column, bytes);
        case Type::DECIMAL128:
            return write_decimal<arrow::Decimal128>(column, bytes);
        case Type::DECIMAL256:
            return write_decimal<arrow::Decimal256>(column, bytes);
        default:
            return write_fixed_bytes(column, bytes);
        }
    }

    void write_present(const Column &column, const ArrayData &array, int64_t place) {
        const arrow::DataType &type = *column.type;
        switch (type.id()) {
        case Type::BOOL:
            json += load_bit(array, 1, place) ? "true" : "false";
            return;
        case Type::UINT64:
            return write_number(load<uint64_t>(array, 1, place));
        case Type::HALF_FLOAT:
            return write_real(
                arrow::util::Float16::FromBits(load<uint16_t>(array, 1, place)).ToFloat());
        case Type::FLOAT:
            return write_real(load<float>(array, 1, place));
        case Type::DOUBLE:
            return write_real(load<double>(array, 1, place));
        case Type::STRING:
        case Type::BINARY:
            return write_text(column, bytes_in(array, 2, load_offsets<int32_t>(array, place)));
        case Type::LARGE_STRING:
        case Type::LARGE_BINARY:
            return write_text(column, bytes_in(array, 2, load_offsets<int64_t>(array, place)));
        case Type::STRING_VIEW:
        case Type::BINARY_VIEW:
            return write_text(column, load_view(array, place));
        default:
            break;
        }
        if (arrow::is_integer(type.id()) || type.id() == Type::DURATION) {
            write_number(load_integer(type, array, place));
        } else if (arrow::is_temporal(type.id())) {
            write_temporal(type, load_integer(type, array, place));
        } else if (arrow::is_fixed_size_binary(type.id())) {
            write_fixed(column, array, place);
        } else {
            write_nested(column, array, place);
        }
    }

    void write_value(const Column &column, const ArrayData &array, int64_t index) {
        if (is_null(column, array, index)) {
            json += "null";
        } else {
            write_present(column, array, array.offset + index);
        }
    }
};

} // namespace

void row_write_json(const std::vector<Column> &columns, const arrow::RecordBatch &batch,
                    int64_t row, size_t most_bytes, std::string &json) {
    json.clear();
    RowWriter{json, most_bytes}.write_object(columns, batch.column_data(), row);
}
