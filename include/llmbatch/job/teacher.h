/* The model that --model names, as every command sees it before any weight is read.
 * A Teacher owns what it points to; once threads share it, it never changes. */
#ifndef LLMBATCH_JOB_TEACHER_H
#define LLMBATCH_JOB_TEACHER_H

#include "llmbatch/engine/steering_rules.h"
#include "llmbatch/job/options.h"
#include "llmbatch/model/adapter.h"
#include "llmbatch/model/checkpoint.h"
#include "llmbatch/model/config.h"

/* What must be there. The rest is used where it is. */
typedef enum { NEED_TOKENIZER, NEED_CONFIG, NEED_WEIGHTS } TeacherNeed;

typedef struct {
    char *directory;
    ModelConfig *config;
    Tokenizer *tokenizer;            /* NULL: only rows of token ids can be used */
    ChatTemplate *chat;              /* or NULL */
    Checkpoint *checkpoint;          /* NULL with --load-format dummy */
    Adapter *adapter;                /* or NULL */
    const char *adapter_directory;   /* with an adapter: `directory`, or the options' --lora */
    const char *tokenizer_directory; /* one of the same two */
    int32_t vocab_size;
    int32_t max_length;     /* after --max-model-len */
    TokenList stop_tokens;  /* ascending; after --ignore-eos and --stop-token-ids */
    int32_t tokenizer_stop; /* the one among them that only the tokenizer names, or -1 */
    TokenList end_tokens;   /* the model's own, whatever those options say */
    bool ignores_end_tokens;
    ThinkMarks *think_marks; /* or NULL */
    NumberType gpu_type;     /* after --dtype */
    bool skips_adapter;      /* see teacher_check_adapter() */
} Teacher;

/* The folder for a path, or for a repo id in the local hub cache. The caller frees it. */
char *teacher_locate(const char *model, Error *error);

Teacher *teacher_load(const Options *options, TeacherNeed need, Error *error);
void teacher_free(Teacher *teacher); /* accepts NULL */

/* Fails if the model's folder holds an adapter that is not applied, because version 0.1.0 began the
 * output folder without it. */
MUST_CHECK bool teacher_check_adapter(const Teacher *teacher, Error *error);

/* The rules borrow from both arguments. `date` is what templates take for now. */
ExampleRules teacher_rules(const Teacher *teacher, const Options *options, time_t date);

#endif
