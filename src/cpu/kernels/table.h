/* All the kernels, for the source file of one instruction set to include last. */
#ifndef LLMBATCH_CPU_KERNELS_TABLE_H
#define LLMBATCH_CPU_KERNELS_TABLE_H

#include "activations.h"
#include "logits.h"
#include "microkernel.h"

#define KERNEL_TABLE(set_name, flops)                                                              \
    {                                                                                              \
        .name = (set_name), .is_supported = is_supported, .thread_flops = (flops),                 \
        .microkernel = microkernel, .dequantize = dequantize, .gate = gate, .soft_cap = soft_cap,  \
        .online_softmax = online_softmax, .all_finite = all_finite, .measure_mass = measure_mass,  \
        .find_between = find_between, .exponentiate = exponentiate, .total_weight = total_weight,  \
        .bound_draws = bound_draws,                                                                \
    }

#endif
