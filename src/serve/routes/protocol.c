#include "protocol.h"

#include <inttypes.h>

#include "llmbatch/base/log.h"

Row *protocol_add_row(const Service *service, Request *request, int64_t token_count,
                      int32_t top_count, Refusal *refusal) {
    if (token_count < 1 || token_count > service->longest_row) {
        error_set(&refusal->error, "row %zu has %s tokens, and the server takes 1 to %s",
                  request->rows.count, readable_count(token_count).text,
                  readable_count(service->longest_row).text);
        return NULL;
    }
    request->token_count += token_count;
    if (request->token_count > service->max_request_tokens) {
        refusal->status = HTTP_TOO_LARGE;
        error_set(&refusal->error,
                  "the request has more than the %s tokens of %s; send its rows in several",
                  readable_count(service->max_request_tokens).text, service->token_limit_option);
        return NULL;
    }
    RowShape shape = {.token_count = (int32_t)token_count,
                      .top_count = top_count,
                      .temperature_count = service->report.temperatures.count};
    ARRAY_PUSH(&request->rows, row_create(shape));
    return &request->rows.items[request->rows.count - 1];
}

bool protocol_set_token(const Service *service, Request *request, int32_t position, int64_t id,
                        Error *error) {
    size_t row = request->rows.count - 1;
    request->rows.items[row].tokens[position] = (int32_t)id;
    return (id >= 0 && id < service->vocab_size) ||
           FAIL(error, "token %d of row %zu is %" PRId64 ", and the model's ids are 0 to %d",
                position, row, id, service->vocab_size - 1);
}
