/* A family maps its config.json and its tensors' names to a list of sublayers. It has no
 * arithmetic of its own. Each has a file in this folder, and a place in family.c's list. */
#ifndef LLMBATCH_MODEL_FAMILIES_FAMILY_H
#define LLMBATCH_MODEL_FAMILIES_FAMILY_H

#include "../config_reader.h"
#include "../sublayers/kinds.h"

/* A model while its family describes it. */
typedef struct {
    ConfigReader *reader;
    const json_t *settings; /* the keys that the family reads, with the defaults filled in */
    ModelConfig *config;    /* its sizes and its norms' epsilon are set */
    Sublayer *head;
} Description;

/* A family reads the common keys and those of its `defaults`, and no others, just as its class in
 * Transformers ignores the rest. Null is for a key that is required, derived from others, or off.
 */
typedef struct Family {
    const char *model_type, *class_name;
    const char *defaults;
    const char *fixed;   /* settings that no config can change, or NULL */
    const char *section; /* of a multimodal config, with the text model's keys; or NULL */
    /* Adds the layers, and sets whatever else differs from Llama. It goes on after a refusal. */
    void (*describe)(const Description *model);
    /* In place of the defaults and `describe`: the families that the section's model_type may
     * name. The first is the default. */
    const struct Family *text_families[2];
} Family;

#define MEMBERS(...) #__VA_ARGS__
#define JSON(...) "{" #__VA_ARGS__ "}"

extern const Family llama_family, gpt_oss_family, mistral_family, mixtral_family, qwen2_family,
    qwen3_family, qwen3_moe_family, gemma2_family, gemma3_text_family, gemma3_family,
    smollm3_family, granite_family, phi3_family, qwen3_5_family, qwen3_5_text_family,
    qwen3_5_moe_family, qwen3_5_moe_text_family, qwen3_next_family, qwen2_moe_family,
    glm4_moe_family, minimax_m2_family, gemma4_family, gemma4_text_family, gemma4_unified_family,
    gemma4_unified_text_family, qwen3_vl_family, qwen3_vl_moe_family, ministral3_family,
    mistral3_family, olmo3_family, deepseek_v3_family, glm4_moe_lite_family;

/* Finds the family of config->source and has it describe the model. Returns the Description's
 * settings, which the caller releases, or NULL after refusing the family. */
json_t *family_describe(ConfigReader *reader, ModelConfig *config);

#endif
