#include "llmbatch/input/notes.h"

#include "llmbatch/base/log.h"

static const char for_generation[] = "it is for rows that generate, as with --regenerate";
static const char for_token_ids[] = "it goes with input_ids";
static const char for_chat_prompts[] = "it is for chats to generate from, as with --chat";
static const char for_template[] = "it needs a chat, and a --chat-template that shows it";
static const char for_answers[] =
    "it needs an assistant's message, and a --chat-template that shows it";
static const char unconstrained[] = "no option constrains an answer";
static const char packed[] = "--split-packed scores the sequences that it marks in input_ids";
static const char only_text[] = "only text reaches the model";

static const struct {
    const char *name, *advice;
} known_fields[] = {
    {"--field", "they lack the field that it names, and were read by their other fields"},

    /* Shapes that gave way to another. */
    {"input_ids", "--field input_ids=input_ids reads it first"},
    {"prompt_token_ids", "--field prompt_token_ids=prompt_token_ids reads it first"},
    {"messages", "--field messages=messages reads it first"},
    {"conversations", "--field conversations=conversations reads it first"},
    {"prompt", "--field prompt=prompt reads it first"},
    {"instruction", "--field instruction=instruction reads it first"},
    {"text", "--field text=text reads it first"},

    /* Answers. */
    {"completion", "--field completion=completion scores it"},
    {"response", "--field completion=response scores it"},
    {"output", "--field completion=output scores it"},
    {"answer", "--field completion=answer scores it"},
    {"chosen", "--field completion=chosen scores it, and --preference both answers"},
    {"rejected", "--field completion=rejected scores it, and --preference both answers"},
    {"rejected_response", "--field completion=rejected_response scores it, and --preference "
                          "--field rejected=rejected_response both answers"},
    {"rejected_messages", "--field completion=rejected_messages scores it, and --preference "
                          "--field rejected=rejected_messages both answers"},

    /* What goes into a prompt. */
    {"system", "--field system=system starts a chat that has no system turn with it"},
    {"system_prompt", "--field system=system_prompt starts a chat that has no system turn with it"},
    {"input", "it follows an instruction, which --field instruction=NAME names"},
    {"context", "--field input=context puts it after an instruction"},
    {"history", "--field history=history puts it before a prompt that is read as a chat"},
    {"tools", for_template},
    {"functions", "--field tools=functions gives it to the chat template"},
    {"documents", for_template},
    {"chat_template", "--chat-template FILE sets one for the whole job"},
    {"chat_template_kwargs", "it is for chats, as with --chat"},
    {"reasoning_effort", "--chat-template-kwargs gives it to a template that reads it"},
    {"enable_thinking", "--chat-template-kwargs gives it to a template that reads it"},
    {"continue_final_message", for_chat_prompts},
    {"add_generation_prompt", for_chat_prompts},
    {"image", only_text},
    {"images", only_text},
    {"videos", only_text},
    {"audios", only_text},

    /* Members of a message. */
    {"reasoning", for_answers},
    {"reasoning_content", for_answers},
    {"tool_calls", for_answers},
    {"weight", "a mark can only leave a whole assistant turn out, with 0 or false; "
               "--targets all scores every turn"},

    /* What goes with token ids. */
    {"labels", for_token_ids},
    {"attention_mask", for_token_ids},
    {"completion_mask", for_token_ids},
    {"assistant_masks", for_token_ids},
    {"loss_mask", "--field completion_mask=loss_mask chooses the targets of input_ids with it"},
    {"completion_ids", "join it to the prompt's in input_ids, with a completion_mask"},
    {"position_ids", packed},
    {"seq_lengths", packed},

    {"query_ids", "it is for rows to score, with --query-ids N"},
    {"--query-ids", "they generate or have no query_ids, so they store -1 and -inf"},

    /* A request's parameters. */
    {"max_tokens", "it is for rows that generate and have no max_completion_tokens"},
    {"max_completion_tokens", for_generation},
    {"max_new_tokens", "--field max_tokens=max_new_tokens reads it"},
    {"temperature", for_generation},
    {"top_p", for_generation},
    {"top_k", for_generation},
    {"min_p", for_generation},
    {"seed", for_generation},
    {"n", for_generation},
    {"stop", for_generation},
    {"stop_token_ids", for_generation},
    {"ignore_eos", "--ignore-eos sets it for the whole job"},
    {"top_logprobs", "--logprobs sets it for the whole job"},
    {"extra_body", "its members are read only where they stand in the request itself"},
    {"response_format", unconstrained},
    {"structured_outputs", unconstrained},
    {"guided_json", unconstrained},
    {"tool_choice", unconstrained},
    {"presence_penalty", for_generation},
    {"frequency_penalty", for_generation},
    {"repetition_penalty", for_generation},
    {"logit_bias", for_generation},
    {"min_tokens", for_generation},
    {"thinking_token_budget", for_generation},
};

_Static_assert(COUNT_OF(known_fields) == KNOWN_FIELD_COUNT, "each field has a counter");

void record_notes_ignore(RecordNotes *notes, const char *name) {
    for (size_t i = 0; i < KNOWN_FIELD_COUNT; i++) {
        if (strcmp(known_fields[i].name, name) == 0) {
            notes->is_ignored[i] = true;
        }
    }
}

void input_notes_count(InputNotes *sum, const RecordNotes *record) {
    for (size_t i = 0; i < KNOWN_FIELD_COUNT; i++) {
        sum->ignored[i] += record->is_ignored[i];
    }
    sum->cut_records += record->cut_tokens > 0;
    sum->cut_tokens += record->cut_tokens;
}

void input_notes_add(InputNotes *sum, const InputNotes *more) {
    for (size_t i = 0; i < KNOWN_FIELD_COUNT; i++) {
        sum->ignored[i] += more->ignored[i];
    }
    sum->cut_records += more->cut_records;
    sum->cut_tokens += more->cut_tokens;
}

json_t *input_notes_lines(const InputNotes *notes) {
    json_t *lines = json_array();
    if (notes->cut_records > 0) {
        json_push(lines, json_sprintf(
                             "--truncate cut %s token%s from %s record%s",
                             readable_count(notes->cut_tokens).text, plural(notes->cut_tokens),
                             readable_count(notes->cut_records).text, plural(notes->cut_records)));
    }
    for (size_t i = 0; i < KNOWN_FIELD_COUNT; i++) {
        int64_t records = notes->ignored[i];
        if (records > 0) {
            json_push(lines, json_sprintf("\"%s\" had no effect in %s record%s: %s",
                                          known_fields[i].name, readable_count(records).text,
                                          plural(records), known_fields[i].advice));
        }
    }
    return lines;
}

void input_notes_warn(const InputNotes *notes) {
    json_t *lines = input_notes_lines(notes);
    for (size_t i = 0; i < json_array_size(lines); i++) {
        log_warning("%s", json_string_value(json_array_get(lines, i)));
    }
    json_decref(lines);
}

json_t *input_notes_ignored_fields(const InputNotes *notes) {
    json_t *fields = json_object();
    for (size_t i = 0; i < KNOWN_FIELD_COUNT; i++) {
        if (notes->ignored[i] > 0) {
            json_put(fields, known_fields[i].name,
                     json_pack("{sI ss}", "records", (json_int_t)notes->ignored[i], "advice",
                               known_fields[i].advice));
        }
    }
    return fields;
}
