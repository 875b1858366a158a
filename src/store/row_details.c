#include "llmbatch/store/row_details.h"

#include "chunk_codec.h"
#include "json_output.h"

void row_details_take(Example *example, Buffer *text) {
    json_t *details = json_pack("{so* so* so* so}", "messages", example->messages, "tools",
                                example->tools, "chat_template_kwargs", example->chat_variables,
                                "extra", example->extra ? example->extra : json_object());
    REQUIRE(details);
    example->messages = example->tools = example->chat_variables = example->extra = NULL;
    json_write_line(text, details, JSON_COMPACT);
    json_decref(details);
}

int64_t row_details_stored_bytes(Text lines) {
    ChunkCodec codec = {0};
    Buffer frame = {0};
    int64_t bytes = 0;
    for (size_t at = 0; at < lines.size; at += CHUNK_BYTES) {
        chunk_encode(&codec, (Text){lines.data + at, MIN(lines.size - at, CHUNK_BYTES)}, 1, &frame);
        bytes += (int64_t)frame.size;
    }
    buffer_free(&frame);
    chunk_codec_clear(&codec);
    return bytes;
}
