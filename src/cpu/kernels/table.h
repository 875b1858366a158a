/* All the kernels, for the source file of one instruction set to include last. */
#ifndef LLMBATCH_CPU_KERNELS_TABLE_H
#define LLMBATCH_CPU_KERNELS_TABLE_H

#include "activations.h"
#include "logits.h"
#include "multiply.h"

#define KERNEL_TABLE(set_name, flops)                                                              \
    {                                                                                              \
        .name = (set_name), .is_supported = is_supported, .thread_flops = (flops),                 \
        .multiply = multiply, .widen = widen, .gate = gate, .soft_cap = soft_cap,                  \
        .fold_scores = fold_scores, .all_finite = all_finite, .measure_mass = measure_mass,        \
        .find_between = find_between, .exponentiate = exponentiate, .total_weight = total_weight,  \
        .bound_draws = bound_draws,                                                                \
    }

#endif
