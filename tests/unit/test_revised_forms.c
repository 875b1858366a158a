#include "unit.h"

#include "llmbatch/input/revised_forms.h"

/* Written with ' for ". */
#define Q "{'role':'user','content':'Q'}"
#define A "{'role':'assistant','content':'A'}"
#define ANSWER_WITH(members) "{'messages':[" Q ",{'role':'assistant','content':'A'," members "}]}"

static const struct {
    const char *record;
    bool is_revised;
    const char *completion; /* --field completion=, or NULL */
} cases[] = {
    {"{'text':'T','tools':[]}", false, NULL},
    {"{'input_ids':[5,6],'labels':[-100,6]}", false, NULL},
    {"{'prompt':'Q','chosen':'A'}", false, "chosen"},
    {"{'prompt':[" Q "," A "],'completion':[" A "]}", false, NULL},
    {"{'instruction':'Q','input':'I','output':'A'}", false, NULL},
    {"{'body':{'messages':[" Q "]}}", false, NULL},
    {ANSWER_WITH("'weight':1,'tool_calls':[],'reasoning':null,'language':'en'"), false, NULL},
    {"{'unknown':1}", false, NULL},
    {"{'input_ids':[5,6],'completion_mask':[0,1]}", true, NULL},
    {"{'messages':[" Q "," A "],'rejected':'B'}", true, "rejected"},
    {"{'prompt':'Q','chosen':[" Q "," A "]}", true, "chosen"},
    {"{'prompt':[" Q "," A "]}", true, NULL},
    {"{'instruction':'Q','response':'A'}", true, NULL},
    {"{'instruction':'Q','context':'C'}", true, NULL},
    {"{'body':{'messages':[" Q "," A "],'continue_final_message':true}}", true, NULL},
    {"{'messages':[" Q "],'tools':'[]'}", true, NULL},
    {"{'messages':[" Q "],'documents':[{'text':'D'}]}", true, NULL},
    {"{'conversations':[{'from':'function_call','value':'{}'}]}", true, NULL},
    {ANSWER_WITH("'loss':false"), true, NULL},
    {ANSWER_WITH("'reasoning':'R'"), true, NULL},
    {ANSWER_WITH("'tool_calls':[{}]"), true, NULL},
};

START_TEST(tells_the_forms_that_were_misread) {
    char *text = string_format("%s", cases[_i].record);
    for (char *quote = strchr(text, '\''); quote; quote = strchr(quote, '\'')) {
        *quote = '"';
    }
    json_t *fields = json_pack("{ss*}", "completion", cases[_i].completion);
    ExampleRules rules = {.fields = fields};
    Record record = {.json = text_of(text)};
    ck_assert_msg(record_has_revised_form(&rules, &record) == cases[_i].is_revised, "%s", text);
    json_decref(fields);
    free(text);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_loop_test(tests, tells_the_forms_that_were_misread, 0, COUNT_OF(cases));
    return "revised_forms";
}
