#include "chat_context.h"

#include "decode.h"
#include "padding.h"

/* Arrow has no type for free-form JSON, so datasets often hold it inside a string. Sets `*value` to
 * a new reference, or to NULL where the field is absent or an empty string. */
static bool take_json(Fields *fields, Field field, json_t **value, Error *reason) {
    json_t *given = fields_take(fields, field);
    if (!json_is_string(given)) {
        *value = json_incref(given);
        return true;
    }
    if (json_string_length(given) == 0) {
        return true;
    }
    *value = record_decode_nested(json_text(given), reason);
    if (json_is_null(*value)) {
        *value = NULL;
        return true;
    }
    return *value || FAIL_WITHIN(reason, "the string in \"%s\"", fields_name(fields, field));
}

static bool is_list_of_objects(const json_t *list) {
    size_t objects = 0;
    for (size_t i = 0; i < json_array_size(list); i++) {
        objects += json_is_object(json_array_get(list, i));
    }
    return json_is_array(list) && objects == json_array_size(list);
}

bool chat_context_read_tools(Fields *fields, json_t **tools, Error *reason) {
    padding_drop_from_schema(fields_peek(fields, FIELD_TOOLS));
    if (!take_json(fields, FIELD_TOOLS, tools, reason)) {
        return false;
    }
    /* ms-swift may have each schema in a string of its own. */
    json_t *list = json_is_array(*tools) ? json_array() : NULL;
    for (size_t i = 0; i < json_array_size(*tools); i++) {
        json_t *tool = json_array_get(*tools, i);
        tool = json_is_string(tool) ? record_decode_nested(json_text(tool), reason)
                                    : json_incref(tool);
        json_push(list, tool ? tool : json_null());
    }
    bool ok = !*tools || is_list_of_objects(list) ||
              fields_refuse(fields, FIELD_TOOLS, "a list of JSON schemas", reason);
    json_decref(*tools);
    /* Some templates announce tools even for an empty list. */
    *tools = json_array_size(list) > 0 ? json_incref(list) : NULL;
    json_decref(list);
    return ok;
}

/* Datasets have this name for other things too, so it is read only for a template that shows it. */
static bool read_documents(Fields *fields, const Dialect *dialect, json_t *variables,
                           Error *reason) {
    if (dialect->hides_documents) {
        fields->fate[FIELD_DOCUMENTS] = FATE_OVERRULED;
        return true;
    }
    padding_drop_from_value(fields_peek(fields, FIELD_DOCUMENTS), NULL);
    json_t *documents = NULL;
    bool ok = take_json(fields, FIELD_DOCUMENTS, &documents, reason) &&
              (!documents || is_list_of_objects(documents) ||
               fields_refuse(fields, FIELD_DOCUMENTS, "a list of objects", reason));
    if (ok && json_array_size(documents) > 0) {
        json_put(variables, "documents", json_incref(documents));
    }
    json_decref(documents);
    return ok;
}

bool chat_context_read_variables(Fields *fields, const Dialect *dialect, json_t *variables,
                                 Error *reason) {
    padding_drop_from_schema(fields_peek(fields, FIELD_CHAT_TEMPLATE_KWARGS));
    json_t *own = NULL;
    bool ok = read_documents(fields, dialect, variables, reason) &&
              take_json(fields, FIELD_CHAT_TEMPLATE_KWARGS, &own, reason) &&
              (!own || json_is_object(own) ||
               fields_refuse(fields, FIELD_CHAT_TEMPLATE_KWARGS, "an object", reason));
    if (ok && own) {
        padding_drop(own);
        REQUIRE(json_object_update(variables, own) == 0);
    }
    json_decref(own);
    return ok;
}
