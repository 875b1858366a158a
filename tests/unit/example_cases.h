/* For test_example.c: records, each with the row that it gives or the cause of its reject.
 * They are written with ' for ", and a row as its text or its #ids, with the targets in brackets.
 * "..." ends a prompt to generate from, and "/" a row that was cut. */
#ifndef LLMBATCH_TESTS_EXAMPLE_CASES_H
#define LLMBATCH_TESTS_EXAMPLE_CASES_H

#include "llmbatch/input/example.h"

typedef struct {
    const char *record;
    const char *row;    /* or NULL, for a reject */
    const char *reason; /* part of a reject's */
    const char *extra;  /* NULL: empty */
    const char *id;
    const char *fields;
    ExampleRules rules;
} Case;

#define SYSTEM(text) "<|im_start|>system\n" text "<|im_end|>"
#define USER(text) "<|im_start|>user\n" text "<|im_end|>"
#define TOOL(text) "<|im_start|>tool\n" text "<|im_end|>"
#define HEADER "<|im_start|>assistant\n"
#define ANSWER(text) HEADER "[" text "<|im_end|>]"
#define CONTEXT(text) HEADER text "<|im_end|>"
#define Q "{'role':'user','content':'Q'}"
#define A "{'role':'assistant','content':'A'}"
#define B "{'role':'assistant','content':'B'}"
#define CALL "{'type': 'function', 'function': {'name': 'f', 'arguments': {'x': 1}}}"
#define TOOLS "[{'type': 'function', 'function': {'name': 'f'}}]"

static const Case cases[] = {
    /* Text and ids. */
    {"{'prompt':'Q'}", .row = "Q..."},
    {"{'text':'1\\u00002'}", .row = "1[NUL2]"},
    {"{'prompt':'Q:','completion':'A'}", .row = "Q:[A]"},
    {"{'prompt':'Q:','response':'A','completion':null}", .row = "Q:[A]"},
    {"{'prompt':'Q:','response':'B','completion':'A'}", .row = "Q:[A]",
     .extra = "{'response':'B'}"},
    {"{'prompt_token_ids':[5,6.0]}", .row = "#5#6..."},
    {"{'input_ids':[5,6,7]}", .row = "#5[#6#7]"},
    {"{'input_ids':[5,6,7,8],'labels':[5,6,-100.0,8]}", .row = "#5[#6]#7[#8]"},
    {"{'input_ids':[5,6],'attention_mask':[1,true]}", .row = "#5[#6]"},
    {"{'input_ids':[0,5,6,7,-1],'labels':[0,5,-100,7,0],'attention_mask':[0,1,1,1,0]}",
     .row = "#5#6[#7]", .extra = "{'attention_mask':[0,1,1,1,0]}"},
    {"{'input_ids':[5,6,7],'attention_mask':[1,0,1]}", .reason = "attention_mask[1] is 0"},
    {"{'input_ids':[5,6,7],'attention_mask':[1,1,2]}", .reason = "packed sequences"},
    {"{'input_ids':[5,6],'attention_mask':[0,0]}", .reason = "the row is empty"},
    {"{'input_ids':[5,6,7],'labels':[6,7,-100]}", .reason = "must not be shifted"},
    {"{'input_ids':[5,6,7],'labels':[5,6]}",
     .reason = "'labels' has 2 entries, but 'input_ids' has 3"},
    {"{'input_ids':[5,6],'labels':1}", .reason = "--field labels=none"},
    {"{'input_ids':[5,6],'labels':1}", .fields = "{'labels':'none'}", .row = "#5[#6]",
     .extra = "{'labels':1}"},
    {"{'input_ids':[5,6],'labels':[5,-100]}", .reason = "nothing to score"},
    {"{'input_ids':[5,6.5]}", .reason = "input_ids[1] is 6.5"},
    {"{'input_ids':[5,-1]}", .reason = "input_ids[1] is -1"},
    {"{'prompt_token_ids':[4294967301]}", .reason = "whole numbers from 0 to"},
    {"{'input_ids':'[5, 6]'}", .reason = "must be a list of token ids"},
    {"{'input_ids':[5]}", .reason = "one token"},
    {"{'prompt':''}", .reason = "the prompt is empty"},
    {"{'prompt':'Q: ','completion':''}", .reason = "nothing to score"},
    {"{'prompt':'Q','completion':4}", .reason = "'completion' must be a string, not 4"},
    {"{'prompt':['a','b']}", .reason = "a record of its own"},
    {"{'text':['a']}", .reason = "'text' must be a string"},

    /* Chats. */
    {"{'prompt':[" Q "]}", .row = USER("Q") HEADER "..."},
    {"{'messages':[" Q "," A "," Q "]}", .row = USER("Q") CONTEXT("A") USER("Q") HEADER "..."},
    {"{'messages':[" Q "," A "," Q "," A "]}", .row = USER("Q") ANSWER("A") USER("Q") ANSWER("A")},
    {"{'prompt':[" Q "," A "," Q "],'completion':[" A "]}",
     .row = USER("Q") CONTEXT("A") USER("Q") ANSWER("A")},
    {"{'prompt':[" Q "],'completion':'A'}", .row = USER("Q") ANSWER("A")},
    {"{'prompt':'Q','completion':[" A "]}", .row = USER("Q") ANSWER("A")},
    {"{'conversations':[{'from':'human','value':'Q'},{'from':'gpt','value':'A'}],'system':'S'}",
     .row = SYSTEM("S") USER("Q") ANSWER("A")},
    {"{'conversations':[{'from':'system','value':'S'}," Q "],'system':'T'}",
     .row = SYSTEM("S") USER("Q") HEADER "...", .extra = "{'system':'T'}"},
    {"{'messages':[{'role':'Human','content':'Q'},{'role':'model','content':'A'}],'system':'S'}",
     .row = USER("Q") ANSWER("A"), .extra = "{'system':'S'}"},
    {"{'instruction':'Q','input':'','output':'A','system':''}", .row = USER("Q") ANSWER("A")},
    {"{'instruction':'Q','input':'I','history':[['P','B']]}",
     .row = USER("P") CONTEXT("B") USER("Q\n\nI") HEADER "..."},
    {"{'messages':[{'role':'user','content':[{'type':'text','text':'a'},{'text':'b'}]}]}",
     .row = USER("a\nb") HEADER "..."},
    {"{'messages':[" Q ",{'role':'assistant','content':'A','reasoning_content':'R'}]}",
     .row = USER("Q") ANSWER("(R)A")},
    {"{'messages':[" Q ",{'role':'assistant','content':null,'tool_calls':[" CALL
     "]},{'role':'tool','content':'T'}," A "],'tools':[{'name':'f'}]}",
     .row = TOOLS USER("Q") ANSWER("[" CALL "]") TOOL("T") ANSWER("A")},
    {"{'conversations':[" Q
     ",{'from':'function_call','value':'{\\'name\\':\\'f\\',\\'arguments\\':{\\'x\\':1}}'},{'"
     "from':'observation','value':'T'}],'tools':'[{\\'name\\':\\'f\\'}]'}",
     .row = TOOLS USER("Q") CONTEXT("[" CALL "]") TOOL("T") HEADER "..."},
    {"{'prompt':[" Q ",{'role':'tool_call','content':{'name':'f','arguments':{'x':1}}}],"
     "'completion':[{'role':'tool_response','content':'T'}," A "]}",
     .row = USER("Q") CONTEXT("[" CALL "]") TOOL("T") ANSWER("A")},
    {"{'messages':[" Q ",{'role':'assistant','content':'A','tool_calls':[]}]}",
     .row = USER("Q") ANSWER("A")},
    {"{'messages':[" Q ",{'role':'assistant','tool_calls':[]}]}", .reason = "has no 'content'"},
    {"{'messages':[{'role':'assistant','tool_calls':{}}]}", .reason = "must be a list, not {}"},
    {"{'messages':[{'role':'assistant','tool_calls':'f()'}]}", .reason = "in 'tool_calls'"},
    {"{'messages':[{'role':'assistant','function_call':{}}]}", .reason = "has no 'content'"},
    {"{'messages':[{'role':'user','content':[{'type':'reasoning','text':'R'}]}]}",
     .reason = "only text"},
    {"{'messages':[{'role':'user','content':'{{ 6 * 7 }}'}]}",
     .row = USER("{{ 6 * 7 }}") HEADER "..."},
    {"{'messages':[" Q ",{'role':' assistant','content':'A'}]}", .reason = "a plain word"},
    {"{'messages':[]}", .reason = "a list of one or more messages"},
    {"{'messages':[" Q ",'A']}", .reason = "messages[1]: it must be an object"},
    {"{'messages':[{'content':'Q'}]}", .reason = "it needs 'role' and 'content'"},
    {"{'messages':[" Q ",{'role':'assistant','content':null}]}", .reason = "has no 'content'"},
    {"{'messages':[{'role':'user','content':5}]}", .reason = "'content' must be a string, not 5"},
    {"{'messages':[{'role':'user','content':[{'type':'image'}]}]}", .reason = "only text"},
    {"{'conversations':[{'from':'Ann','value':'Q'}]}", .reason = "'from' must be"},
    {"{'conversations':[{'from':'function_call','value':'f()'}]}", .reason = "not valid JSON"},
    {"{'messages':[" Q "],'tools':['f']}", .reason = "a list of JSON schemas"},
    {"{'messages':[" Q "],'chat_template_kwargs':[]}", .reason = "must be an object"},
    {"{'instruction':'Q','history':['P']}", .reason = "'history' must be"},

    /* OpenAI batch lines. */
    {"{'custom_id':'a','url':'/v1/chat/completions','body':{'model':'m','messages':[" Q "],'n':1}}",
     .row = USER("Q") HEADER "...", .id = "'a'",
     .extra = "{'url':'/v1/chat/completions','body':{'model':'m'}}"},
    {"{'body':{'prompt':'Q'}}", .row = "Q...", .extra = "{'body':{}}"},
    {"{'url':'/v1/embeddings','body':{'input':'Q'}}", .reason = "only /v1/chat/completions"},

    /* Several shapes in one record. */
    {"{'text':'T','messages':[" Q "],'input_ids':[5,6]}", .row = "#5[#6]",
     .extra = "{'text':'T','messages':[" Q "]}"},
    {"{'prompt':'P','messages':[" Q "]}", .row = USER("Q") HEADER "...", .extra = "{'prompt':'P'}"},
    {"{'instruction':'I','prompt':'Q'}", .row = "Q...", .extra = "{'instruction':'I'}"},
    {"{'text':'T','instruction':'Q'}", .row = USER("Q") HEADER "...", .extra = "{'text':'T'}"},

    /* Nulls, ids and fields that we do not know. */
    {"{'input_ids':null,'prompt':'Q','completion':null,'id':null,'note':null}", .row = "Q...",
     .extra = "{'note':null}"},
    {"{'messages':[{'role':'user','content':'Q','tool_calls':null,'reasoning_content':null}],'"
     "tools':null}",
     .row = USER("Q") HEADER "..."},
    {"{'prompt':'Q','id':9007199254740993,'custom_id':'c'}", .row = "Q...",
     .id = "9007199254740993", .extra = "{'custom_id':'c'}"},
    {"{'prompt':'Q','id':1.0,'meta':{'a':[0.1,'\\u0000']}}", .row = "Q...", .id = "1.0",
     .extra = "{'meta':{'a':[0.1,'\\u0000']}}"},
    {"{'input_ids':[5,6],'seed':'a text','n':0}", .row = "#5[#6]",
     .extra = "{'seed':'a text','n':0}"},
    {"{'question':'Q','prompt':null}",
     .reason = "has 'question', 'prompt' (null); say which to read, as in --field"},
    {"{'chat':[" Q "," A "]}", .reason = "as in --field messages=chat"},
    {"{'$(date)':[" Q "," A "]}", .reason = "as in --field messages=NAME"},
    {"{'data':[{'text':'T'}]}", .reason = "if a field holds all the rows"},
    {"{}", .reason = "no field at all"},

    /* What Python writes, and what is not JSON. */
    {"{'instruction':'NaN', 'input': NaN , 'id':18446744073709551615,'x':{'y':[-Infinity,1]}}",
     .row = USER("NaN") HEADER "...", .id = "'18446744073709551615'",
     .extra = "{'x':{'y':['-Infinity',1]},'llmbatch_as_written':{'input':'NaN','id':'"
              "18446744073709551615','x':'{\\'y\\':[-Infinity,1]}'}}"},
    {"{'prompt':'Q','id':9223372036854775807}", .row = "Q...", .id = "9223372036854775807"},
    {"{'text':9223372036854775808}", .reason = "'text' holds NaN, Infinity or an integer beyond"},
    {"{'messages':[{'role':'user','content':Infinity}," A "]}", .rules.regenerate = true,
     .reason = "'messages' holds NaN"},
    {"{'prompt':'\\ud83d'}", .reason = "half of a surrogate pair"},
    {"{'prompt':'caf\xe9'}", .reason = "saved as UTF-8"},
    {"{'prompt':{'0':'P','1':'Q'}}", .reason = "pandas writes rows"},
    {"{'prompt':'P','prompt':'Q'}", .reason = "duplicate object key"},
    {"{'prompt':'Q','a\\u0000':1}", .reason = "NUL byte in object key"},
    {"{'prompt':'Q'}{'prompt':'Q'}", .reason = "one object and nothing else"},
    {"{'prompt':'Q", .reason = "cut short"},
    {"[" Q "]", .reason = "the record is a list"},

    /* Settings out of range. */
    {"{'prompt':'Q','max_tokens':0}",
     .reason = "'max_tokens' must be a whole number of at least 1"},
    {"{'prompt':'Q','temperature':-0.1}", .reason = "at least 0, not -0.1"},
    {"{'prompt':'Q','temperature':'0.7'}", .reason = "'temperature' must be a number"},
    {"{'prompt':'Q','top_p':0}", .reason = "'top_p' must be"},
    {"{'prompt':'Q','min_p':1.5}", .reason = "'min_p' must be"},
    {"{'prompt':'Q','top_k':-2}", .reason = "'top_k' must be"},
    {"{'prompt':'Q','seed':true}", .reason = "--field seed=none"},
    {"{'prompt':'Q','n':4097}", .reason = "from 1 to 4096"},
    {"{'prompt':'Q','stop':['a','']}", .reason = "'stop' must be a non-empty string"},

    /* --field and --chat. */
    {"{'q':'Q:','a':'A','prompt':'P'}", .fields = "{'prompt':'q','completion':'a'}", .row = "Q:[A]",
     .extra = "{'prompt':'P'}"},
    {"{'prompt':'P','text':'1.'}", .fields = "{'text':'text'}", .row = "1[.]",
     .extra = "{'prompt':'P'}"},
    {"{'prompt':'1.'}", .fields = "{'text':'prompt'}", .row = "1[.]"},
    {"{'prompt':'Q'}", .fields = "{'prompt':'q'}", .reason = "conversations, q, instruction"},
    {"{'prompt':'Q'}", .rules.prompts_are_chat = true, .row = USER("Q") HEADER "..."},
    {"{'prompt':'Q','response':'A','s':'S'}", .rules.prompts_are_chat = true,
     .fields = "{'system':'s'}", .row = SYSTEM("S") USER("Q") ANSWER("A")},

    /* An answer that --field names. */
    {"{'messages':[" Q "," A "],'r':'B'}", .fields = "{'completion':'r'}",
     .row = USER("Q") ANSWER("B"), .extra = "{'messages':[" A "]}"},
    {"{'prompt':'Q','messages':[" Q "," A "],'r':[" Q "," B "]}", .fields = "{'completion':'r'}",
     .row = USER("Q") ANSWER("B"), .extra = "{'prompt':'Q','messages':[" A "]}"},
    {"{'conversations':[" Q "," A "," Q "],'r':{'from':'gpt','value':'B'}}",
     .fields = "{'response':'r'}", .row = USER("Q") CONTEXT("A") USER("Q") ANSWER("B")},
    {"{'prompt':'Q','r':" B "}", .fields = "{'output':'r'}", .row = USER("Q") ANSWER("B")},
    {"{'prompt':[{'role':'system','content':'S'}," Q "],'r':[" Q "," B "]}",
     .fields = "{'completion':'r'}", .row = SYSTEM("S") USER("Q") ANSWER("B")},
    {"{'instruction':'Q','output':'A','r':'B'}", .fields = "{'completion':'r'}",
     .row = USER("Q") ANSWER("B"), .extra = "{'output':'A'}"},
    {"{'input_ids':[5,6],'prompt':'Q:','r':'B'}", .fields = "{'completion':'r'}", .row = "Q:[B]",
     .extra = "{'input_ids':[5,6]}"},
    {"{'body':{'messages':[" Q "]},'r':'B'}", .fields = "{'completion':'r'}",
     .row = USER("Q") ANSWER("B"), .extra = "{'body':{}}"},
    {"{'messages':[" Q "," A "],'r':'B'}", .fields = "{'completion':'r'}", .rules.regenerate = true,
     .row = USER("Q") HEADER "...", .extra = "{'messages':[" A "],'r':'B'}"},
    {"{'messages':[" Q "," A ",{'role':'tool','content':'T'}," A "],'r':[" Q "," A
     ",{'role':'tool','content':'T'}," B "]}",
     .fields = "{'completion':'r'}", .row = USER("Q") CONTEXT("A") TOOL("T") ANSWER("B"),
     .extra = "{'messages':[" A "]}"},
    {"{'prompt':[{'role':'system','content':'S'}],'completion':[" Q "," A "]}",
     .row = SYSTEM("S") USER("Q") ANSWER("A")},
    {"{'prompt':'P','r':[" Q "," B "]}", .fields = "{'completion':'r'}",
     .reason = "--field messages=r reads it alone"},
    {"{'prompt':'Q'}", .fields = "{'completion':'r'}", .reason = "but the record lacks it"},
    {"{'prompt':'Q'}", .fields = "{'completion':'r'}", .rules.is_lenient = true, .row = "Q..."},
    {"{'messages':[" Q "," A "],'r':null}", .fields = "{'completion':'r'}",
     .reason = "has null there"},
    {"{'messages':[" Q "," A "]}", .fields = "{'completion':'r'}", .row = USER("Q") ANSWER("A")},
    {"{'text':'1.','r':'B'}", .fields = "{'completion':'r'}",
     .reason = "--field completion=r cannot be obeyed in a record that is read as text"},

    /* Other fields that it names. */
    {"{'prompt':'Q','s':'S'}", .fields = "{'system':'s'}", .reason = "--chat makes it a chat"},
    {"{'prompt':'Q','c':'C'}", .fields = "{'input':'c'}", .reason = "cannot be obeyed"},
    {"{'text':'1.','m':[0,1]}", .fields = "{'labels':'m'}", .reason = "cannot be obeyed"},
    {"{'query':'Q','response':'A','history':[['P','B']]}", .rules.prompts_are_chat = true,
     .fields = "{'prompt':'query','history':'history'}",
     .row = USER("P") CONTEXT("B") USER("Q") ANSWER("A")},
    {"{'prompt':'Q','id':1,'key':2}", .fields = "{'custom_id':'key'}", .row = "Q...", .id = "2",
     .extra = "{'id':1}"},
    {"{'text':'T','request':{'prompt':'Q'}}", .fields = "{'body':'request'}", .row = "Q...",
     .extra = "{'text':'T','request':{}}"},
    {"{'body':{'prompt':'Q','seed':'x'}}", .fields = "{'seed':'none'}", .row = "Q...",
     .extra = "{'body':{'seed':'x'}}"},
    {"{'body':{'input':[" Q "]}}", .fields = "{'messages':'input'}", .row = USER("Q") HEADER "...",
     .extra = "{'body':{}}"},

    /* Dolly's names where they mean something else. */
    {"{'instruction':'Q','input':'I','context':'C','output':'A','response':'B'}",
     .row = USER("Q\n\nI") ANSWER("A"), .extra = "{'context':'C','response':'B'}"},
    {"{'instruction':'Q','context':[1],'response':{'a':1}}", .row = USER("Q") HEADER "...",
     .extra = "{'context':[1],'response':{'a':1}}"},
    {"{'instruction':'Q','response':'A'}", .rules.task = TASK_GENERATE,
     .row = USER("Q") HEADER "...", .extra = "{'response':'A'}"},

    /* Turns that are left open. */
    {"{'prompt':[" Q "," A "],'continue_final_message':false}",
     .row = USER("Q") CONTEXT("A") HEADER "..."},
    {"{'body':{'messages':[" Q "," A "]}}", .row = USER("Q") CONTEXT("A") HEADER "...",
     .extra = "{'body':{}}"},
    {"{'messages':[" Q "],'add_generation_prompt':false}", .row = USER("Q") "..."},
    {"{'messages':[" Q "," A "],'continue_final_message':true}", .rules.regenerate = true,
     .row = USER("Q") HEADER "A..."},
    {"{'prompt':[" Q "," A "]}", .rules.task = TASK_SCORE, .row = USER("Q") ANSWER("A")},
    {"{'prompt':[" Q "," A "],'completion':'.','continue_final_message':true,'s':'S'}",
     .fields = "{'system':'s'}", .row = SYSTEM("S") USER("Q") HEADER "A[.<|im_end|>]"},
    {"{'prompt':[" Q "," A "],'completion':[" B "]}", .row = USER("Q") CONTEXT("A") ANSWER("B")},
    {"{'messages':[" Q "," A "],'continue_final_message':true,'add_generation_prompt':true}",
     .reason = "cannot be true"},

    /* Masks. */
    {"{'messages':[" Q "," A "," Q ",{'role':'assistant','content':'B','weight':0}]}",
     .row = USER("Q") ANSWER("A") USER("Q") CONTEXT("B")},
    {"{'messages':[" Q ",{'role':'assistant','content':'B','loss':false}]}",
     .reason = "nothing to score"},
    {"{'input_ids':[5,6],'completion_mask':[1]}", .reason = "'completion_mask' has 1 entries"},
    {"{'input_ids':[5,6],'assistant_masks':[0,2]}", .reason = "assistant_masks[1] is 2"},

    /* Arguments that are no object. */
    {"{'messages':[{'role':'assistant','tool_calls':[{'name':'f','arguments':'x='}]}]}",
     .reason = "messages[0]: the string in 'arguments': not valid JSON"},
    {"{'messages':[{'role':'assistant','tool_calls':[{'name':'f','arguments':'[1]'}]}]}",
     .reason = "must hold an object, not [1]"},

    /* --task, --regenerate and --targets. */
    {"{'messages':[" Q "," A "," Q "]}", .rules.task = TASK_SCORE,
     .row = USER("Q") ANSWER("A") USER("Q")},
    {"{'messages':[" Q "]}", .rules.task = TASK_SCORE, .reason = "nothing to score"},
    {"{'prompt':'Q:'}", .rules.task = TASK_SCORE, .reason = "nothing to score"},
    {"{'prompt':'Q:'}", .rules = {.task = TASK_SCORE, .target_all = true}, .row = "Q[:]"},
    {"{'messages':[" Q "," A "]}", .rules.task = TASK_GENERATE, .reason = "--regenerate"},
    {"{'text':'1.'}", .rules.task = TASK_GENERATE, .reason = "--field prompt=text"},
    {"{'messages':[" Q "," A "," Q "," A "]}", .rules.regenerate = true,
     .row = USER("Q") CONTEXT("A") USER("Q") HEADER "...", .extra = "{'messages':[" A "]}"},
    {"{'prompt':'Q:','completion':'A'}", .rules.regenerate = true, .row = "Q:...",
     .extra = "{'completion':'A'}"},
    {"{'instruction':'Q','output':'A'}", .rules.regenerate = true, .row = USER("Q") HEADER "...",
     .extra = "{'output':'A'}"},
    {"{'messages':[" A "]}", .rules.regenerate = true, .reason = "leaves no prompt"},
    {"{'prompt':'Q:','completion':'A'}", .rules.target_all = true, .row = "Q[:A]"},
    {"{'prompt_token_ids':[5,6]}", .rules.target_all = true, .row = "#5[#6]..."},

    /* --max-model-len and --truncate. */
    {"{'input_ids':[5,6,7]}", .rules.max_length = 3, .row = "#5[#6#7]"},
    {"{'input_ids':[5,6,7,8]}", .rules.max_length = 3,
     .reason = "has 4 tokens, but --max-model-len is 3"},
    {"{'prompt_token_ids':[5,6,7]}", .rules.max_length = 3, .reason = "--truncate"},
    {"{'input_ids':[5,6,7,8]}", .rules = {.max_length = 3, .truncate = true}, .row = "#5[#6#7]/"},
    {"{'prompt_token_ids':[5,6,7]}", .rules = {.max_length = 3, .truncate = true},
     .row = "#5#6/..."},
    {"{'messages':[" Q "," A "]}", .rules = {.max_length = 3, .truncate = true},
     .reason = "that --truncate leaves"},
};

#endif
