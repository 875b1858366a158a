/* A row group is decoded a few rows at a time, through a small buffer for each column, so its size
 * makes no difference to memory. */
#include <fcntl.h>

#include <arrow/io/file.h>
#include <arrow/util/key_value_metadata.h>
#include <parquet/arrow/reader.h>
#include <parquet/arrow/schema.h>

#include "group_reader.h"

namespace {

constexpr int64_t column_buffer_bytes = 256 * KIB;
/* The footer's sizes say nothing of a long value that a dictionary repeats: hence the few rows. */
constexpr int64_t most_batch_rows = 64;
constexpr int64_t planned_batch_bytes = 4 * MIB;

struct Extent {
    int64_t start, size;
};

Extent extent_of(const parquet::ColumnChunkMetaData &chunk) {
    int64_t dictionary = chunk.has_dictionary_page() ? chunk.dictionary_page_offset() : 0;
    int64_t data = chunk.data_page_offset();
    bool starts_with_dictionary = dictionary > 0 && (dictionary < data || data == 0);
    return {starts_with_dictionary ? dictionary : data, chunk.total_compressed_size()};
}

void collect_leaves(const Column &column, const parquet::arrow::SchemaField &field,
                    std::vector<int> &leaves) {
    if (column.is_left_out) {
        return;
    }
    if (field.is_leaf()) {
        leaves.push_back(field.column_index);
    }
    for (size_t i = 0; i < field.children.size(); i++) {
        collect_leaves(column.children.at(i), field.children[i], leaves);
    }
}

class ParquetReader final : public GroupReader {
  public:
    explicit ParquetReader(const TableSource &opened) : source(opened) {
        int descriptor = fcntl(source.descriptor, F_DUPFD_CLOEXEC, 0);
        if (descriptor < 0) {
            throw std::system_error(errno, std::generic_category());
        }
        file = take(arrow::io::ReadableFile::Open(descriptor, arrow::system_memory_pool()));
        open_reader();
        check_row_count();
        check_not_joined();
        std::shared_ptr<arrow::Schema> schema;
        check(reader->GetSchema(&schema));
        std::vector<Column> columns = columns_plan(*schema, source);
        for (size_t i = 0; i < columns.size(); i++) {
            collect_leaves(columns[i], reader->manifest().schema_fields.at(i), leaves);
        }
    }

    int64_t group_count() const override {
        return footer->num_row_groups();
    }

    GroupSize enter(int64_t entered) override {
        batches.reset();
        group = static_cast<int>(entered);
        auto metadata = footer->RowGroup(group);
        size = {metadata->num_rows(), 0};
        for (int leaf : leaves) {
            int64_t bytes = metadata->ColumnChunk(leaf)->total_uncompressed_size();
            size.bytes += std::clamp<int64_t>(bytes, 0, GIB * KIB);
        }
        return size;
    }

    uint64_t hash() override {
        auto metadata = footer->RowGroup(group);
        Hash hash{source, static_cast<uint64_t>(metadata->num_rows())};
        for (int leaf : leaves) {
            const parquet::ColumnDescriptor *column = footer->schema()->Column(leaf);
            hash.add(column->path()->ToDotString());
            hash.add(column->physical_type());
            hash.add(column->converted_type());
            hash.add(MAX(column->type_scale(), 0));
            read_pieces(extent_of(*metadata->ColumnChunk(leaf)), 0,
                        [&hash](std::string_view piece) { hash.add(piece); });
        }
        return hash.value;
    }

    std::shared_ptr<arrow::RecordBatch> next_batch() override {
        if (!batches) {
            int64_t row_bytes = size.bytes / MAX(size.rows, 1) + 1;
            reader->set_batch_size(
                std::clamp<int64_t>(planned_batch_bytes / row_bytes, 1, most_batch_rows));
            batches = take(reader->GetRecordBatchReader({group}, leaves));
        }
        return take(batches->Next());
    }

  private:
    void open_reader() {
        parquet::ReaderProperties stored(arrow::system_memory_pool());
        stored.enable_buffered_stream();
        stored.set_buffer_size(column_buffer_bytes);
        stored.set_page_checksum_verification(true);
        auto pages = parquet::ParquetFileReader::Open(file, stored);
        footer = pages->metadata();
        /* This note has the writer's types in memory, which give the same JSON as Parquet's own.
         * But for a dictionary, Arrow would gather the whole group's values and copy them into
         * each batch. No option has it ignore the note. */
        auto notes = std::const_pointer_cast<arrow::KeyValueMetadata>(footer->key_value_metadata());
        if (notes && notes->Contains("ARROW:schema")) {
            check(notes->Delete("ARROW:schema"));
        }
        parquet::ArrowReaderProperties decoded;
        decoded.set_use_threads(false);
        decoded.set_pre_buffer(false);
        decoded.set_arrow_extensions_enabled(true);
        /* Spark's dates reach past the years that nanoseconds can hold. */
        decoded.set_coerce_int96_timestamp_unit(arrow::TimeUnit::MICRO);
        reader = take(parquet::arrow::FileReader::Make(arrow::system_memory_pool(),
                                                       std::move(pages), decoded));
    }

    /* Some writers leave the total at 0. */
    void check_row_count() const {
        uint64_t rows = 0;
        for (int i = 0; i < footer->num_row_groups(); i++) {
            rows += static_cast<uint64_t>(footer->RowGroup(i)->num_rows());
        }
        if (footer->num_rows() != 0 && rows != static_cast<uint64_t>(footer->num_rows())) {
            throw std::runtime_error("its footer has two different counts of rows");
        }
    }

    /* After `cat`, the last file's footer may fit the first file's pages. Only indexes should lie
     * between a file's pages and its footer. */
    void check_not_joined() {
        int64_t end = 0;
        for (int i = 0; i < footer->num_row_groups(); i++) {
            auto metadata = footer->RowGroup(i);
            for (int leaf = 0; leaf < metadata->num_columns(); leaf++) {
                Extent chunk = extent_of(*metadata->ColumnChunk(leaf));
                check_inside(chunk);
                end = MAX(end, chunk.start + chunk.size);
            }
        }
        const std::string_view joint = "PAR1PAR1";
        int64_t gap = MAX(source.size - footer->size() - end, 0);
        read_pieces({end, gap}, std::ssize(joint), [joint](std::string_view piece) {
            if (piece.find(joint) != std::string_view::npos) {
                throw std::runtime_error("it is several files, joined end to end");
            }
        });
    }

    void check_inside(Extent extent) const {
        if (extent.start < 0 || extent.size < 0 || extent.size > source.size - extent.start) {
            throw std::runtime_error("its footer has a column that lies outside the file");
        }
    }

    template <typename Use> void read_pieces(Extent extent, int64_t overlap, Use use) {
        std::string piece;
        for (int64_t done = 0; done < extent.size; done += hashed_piece_bytes) {
            int64_t bytes = MIN(extent.size - done, hashed_piece_bytes + overlap);
            piece.resize(static_cast<size_t>(bytes));
            if (take(file->ReadAt(extent.start + done, bytes, piece.data())) != bytes) {
                throw std::runtime_error("it has become shorter since it was opened");
            }
            use(piece);
            source.beat();
        }
    }

    const TableSource &source;
    std::shared_ptr<arrow::io::ReadableFile> file;
    std::shared_ptr<parquet::FileMetaData> footer;
    std::unique_ptr<parquet::arrow::FileReader> reader;
    std::vector<int> leaves; /* the columns that are read, as Parquet counts them */
    int group = 0;
    GroupSize size = {};
    std::unique_ptr<arrow::RecordBatchReader> batches; /* null until a row is asked for */
};

} // namespace

std::unique_ptr<GroupReader> parquet_reader_open(const TableSource &source) {
    return std::make_unique<ParquetReader>(source);
}
