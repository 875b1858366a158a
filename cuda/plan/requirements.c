#include "requirements.h"

#include "latent_scratch.h"

enum { FIRST_DRIVER_WITH_NCCL_GRAPHS = 11030, FIRST_NCCL_WITH_GRAPHS = 20906 };

#define USE_THE_CPU "; the CPU runs this job, with --device cpu"

static bool supports_attention(const AttentionShape *shape, Error *error) {
    int32_t head = shape->head_size;
    if (head != 64 && head != 128 && head != 256 && head != 512) {
        return FAIL(error,
                    "the GPU back end has no kernels for attention heads of %d (it takes 64, 128, "
                    "256 or 512)" USE_THE_CPU,
                    head);
    }
    if (head > MAX_HEAD_SLICE && shape->score_cap != 0) {
        return FAIL(error,
                    "the GPU back end has no kernels for a soft cap on heads of %d" USE_THE_CPU,
                    head);
    }
    const int32_t unit = 2 * VECTOR_VALUES; /* a thread rotates one vector with another */
    return shape->rotary_size % unit == 0 ||
           FAIL(error,
                "the GPU back end has no kernels for RoPE on %d values of a head (it takes "
                "multiples of %d)" USE_THE_CPU,
                shape->rotary_size, unit);
}

static bool supports_delta_net(const DeltaNetShape *shape, Error *error) {
    return (shape->key_size == DELTA_HEAD_SIZE && shape->value_size == DELTA_HEAD_SIZE &&
            shape->conv_taps == DELTA_CONV_TAPS) ||
           FAIL(error,
                "the GPU back end has no kernels for Gated DeltaNet with heads of %d x %d and %d "
                "taps (it takes %d x %d and %d)" USE_THE_CPU,
                shape->key_size, shape->value_size, shape->conv_taps, DELTA_HEAD_SIZE,
                DELTA_HEAD_SIZE, DELTA_CONV_TAPS);
}

static bool supports_latent(const LatentShape *shape, int32_t rank_unit, Error *error) {
    bool has_known_heads =
        (shape->key_size == DEEPSEEK_KEY_SIZE && shape->value_size == DEEPSEEK_VALUE_SIZE) ||
        (shape->key_size == GLM_KEY_SIZE && shape->value_size == GLM_VALUE_SIZE);
    if (!has_known_heads || shape->latent_size != LATENT_SIZE ||
        shape->rotary_size != LATENT_ROTARY_SIZE) {
        return FAIL(error,
                    "the GPU back end has no kernels for latent attention with a latent of %d, "
                    "keys of %d + %d and values of %d (it takes the sizes of DeepSeek-V3 and "
                    "GLM-4.7-Flash)" USE_THE_CPU,
                    shape->latent_size, shape->key_size, shape->rotary_size, shape->value_size);
    }
    return shape->query_rank % rank_unit == 0 ||
           FAIL(error,
                "the GPU back end has no kernels for a q_lora_rank of %d (it takes multiples of "
                "%d)" USE_THE_CPU,
                shape->query_rank, rank_unit);
}

bool cuda_supports(const Blueprint *blueprint, Error *error) {
    int32_t unit = VECTOR_VALUES;
    for (int32_t i = 0; i < blueprint->shape_count; i++) {
        const SublayerShape *shape = &blueprint->shapes[i];
        if (shape->kind == SUBLAYER_ATTENTION && !supports_attention(&shape->attention, error)) {
            return false;
        }
        if (shape->kind == SUBLAYER_DELTA_NET && !supports_delta_net(&shape->delta_net, error)) {
            return false;
        }
        if (shape->kind == SUBLAYER_LATENT_ATTENTION &&
            !supports_latent(&shape->latent,
                             shape->fp8_columns > 0 ? FP8_VECTOR_VALUES : VECTOR_VALUES, error)) {
            return false;
        }
        if (shape->fp8_columns > 0) {
            unit = MAX(unit, FP8_VECTOR_VALUES);
        }
        if (shape->kind == SUBLAYER_MOE && shape->moe.is_mxfp4) {
            unit = MXFP4_ALIGNMENT;
        }
    }
    return blueprint->hidden_size % unit == 0 ||
           FAIL(error,
                "the GPU back end has no kernels for a hidden size of %d (it takes multiples of "
                "%d)" USE_THE_CPU,
                blueprint->hidden_size, unit);
}

/* A driver runs every build of its own major version and older. */
bool cuda_driver_suffices(int driver_version, int build_version, Error *error) {
    if (driver_version / 1000 >= build_version / 1000) {
        return true;
    }
    return FAIL(error,
                "the NVIDIA driver supports CUDA %d.%d, but llmbatch was built with CUDA %d.%d; "
                "update the driver, or rebuild with CUDA_HOME at a CUDA %d toolkit",
                driver_version / 1000, driver_version % 1000 / 10, build_version / 1000,
                build_version % 1000 / 10, driver_version / 1000);
}

bool cuda_driver_compiles(int driver_version, int build_version, Error *error) {
    return driver_version >= build_version ||
           FAIL(error,
                "the NVIDIA driver supports CUDA %d.%d and cannot compile the PTX of CUDA %d.%d "
                "that this GPU needs; update the driver, or add the GPU to CUDA_ARCHS and rebuild",
                driver_version / 1000, driver_version % 1000 / 10, build_version / 1000,
                build_version % 1000 / 10);
}

bool cuda_card_suffices(const char *name, int capability, int oldest_built, Error *error) {
    if (capability < 80) {
        return FAIL(error,
                    "%s has compute capability %d.%d, and llmbatch needs 8.0 (Ampere) or later; "
                    "use a newer GPU or --device cpu",
                    name, capability / 10, capability % 10);
    }
    if (capability < oldest_built) {
        return FAIL(error, "this build has no code for %s; rebuild with CUDA_ARCHS=%d", name,
                    capability);
    }
    return true;
}

void cuda_explain_no_context(int32_t ordinal, ComputeMode mode, const char *cause, Error *error) {
    if (mode == COMPUTE_EXCLUSIVE) {
        error_set(error,
                  "GPU %d is busy: it is in exclusive-process mode and another process holds it "
                  "(%s); end that process, which nvidia-smi lists, or use another GPU",
                  ordinal, cause);
    } else if (mode == COMPUTE_PROHIBITED) {
        error_set(error, "GPU %d is in prohibited mode, so no process may use it; use another GPU",
                  ordinal);
    } else {
        error_set(error, "cannot open GPU %d: %s; nvidia-smi shows its state and what else uses it",
                  ordinal, cause);
    }
}

const char *cuda_graph_obstacle(int64_t driver_version, int64_t nccl_version) {
    if (driver_version < FIRST_DRIVER_WITH_NCCL_GRAPHS) {
        return "a shard's NVIDIA driver is older than R465 (CUDA 11.3), which NCCL needs in graphs";
    }
    if (nccl_version < FIRST_NCCL_WITH_GRAPHS) {
        return "a shard's NCCL is older than 2.9.6, the first to run in graphs";
    }
    return NULL;
}
