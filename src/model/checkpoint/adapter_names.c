#include "adapter_names.h"

static const char *without_start(const char *name, const char *start) {
    return text_starts_with(text_of(name), text_of(start)) ? name + strlen(start) : name;
}

static const char *without_wrapper(const char *name) {
    return without_start(name, "base_model.model.");
}

/* Such as "layers.0.mlp.experts.3.up_proj.weight" or "lm_head.weight". The caller frees it. */
static char *plain_name(const char *name) {
    static const char *const renamed[][2] = {{".block_sparse_moe.", ".mlp."},
                                             {".w1.", ".gate_proj."},
                                             {".w3.", ".up_proj."},
                                             {".w2.", ".down_proj."}};
    name = without_start(without_wrapper(name), "model.");
    name = without_start(without_start(name, "language_model."), "model.");
    char *plain = string_copy(name);
    for (size_t i = 0; i < COUNT_OF(renamed); i++) {
        const char *at = strstr(plain, renamed[i][0]);
        if (at) {
            char *next = string_format("%.*s%s%s", (int)(at - plain), plain, renamed[i][1],
                                       at + strlen(renamed[i][0]));
            free(plain);
            plain = next;
        }
    }
    return plain;
}

AdapterNames adapter_names_create(const TensorList *tensors) {
    AdapterNames names = {tensors, json_object(), NEW_ARRAY(bool, tensors->count)};
    for (size_t i = 0; i < tensors->count; i++) {
        char *plain = plain_name(tensors->items[i].name);
        json_put(names.indices, plain, json_integer((json_int_t)i));
        free(plain);
    }
    return names;
}

void adapter_names_free(AdapterNames *names) {
    json_decref(names->indices);
    free(names->is_placed);
}

const Tensor *adapter_names_find(const AdapterNames *names, const char *module, const char *end) {
    char *name = string_format("%s.%s", module, end);
    char *plain = plain_name(name);
    const json_t *index = json_object_get(names->indices, plain);
    free(plain);
    free(name);
    return index ? &names->tensors->items[json_integer_value(index)] : NULL;
}

char *adapter_names_module(const Tensor *tensor) {
    const char *name = without_wrapper(tensor->name);
    const char *end = strstr(name, ".base_layer.");
    end = end ? end : strstr(name, ".lora_");
    return string_format("%.*s", (int)(end - name), name);
}

bool adapter_names_place(AdapterNames *names, const Tensor *tensor, Error *error) {
    names->is_placed[tensor - names->tensors->items] = true;
    return (tensor->is_float && tensor->type != TYPE_FLOAT8) ||
           FAIL(error, "the tensor %s is of type %s; only BF16, F16 and F32 are supported",
                tensor->name, tensor->type_name);
}

static bool is_for_a_tower(const Tensor *tensor) {
    static const char *const towers[] = {"vision_tower.", "multi_modal_projector.", "visual.",
                                         "audio_tower.",  "embed_vision.",          "embed_audio."};
    const char *name = without_start(without_wrapper(tensor->name), "model.");
    for (size_t i = 0; i < COUNT_OF(towers); i++) {
        if (text_starts_with(text_of(name), text_of(towers[i]))) {
            return true;
        }
    }
    return false;
}

bool adapter_names_check_placed(const AdapterNames *names, Error *error) {
    for (size_t i = 0; i < names->tensors->count; i++) {
        const Tensor *tensor = &names->tensors->items[i];
        if (!names->is_placed[i] && !is_for_a_tower(tensor)) {
            return FAIL(error, "the tensor %s has no place in the model", tensor->name);
        }
    }
    return true;
}
