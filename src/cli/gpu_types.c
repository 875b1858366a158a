#include "gpu_types.h"

typedef struct {
    double gibibytes, tflops, bandwidth, link_speed;
} GpuType;

/* Hopper's rates of GEMMs are measured. The rest is the share of its peak that such a card can be
 * expected to sustain. The first two have only PCIe. */
static const GpuType types[] = {
    {22.5, 80, 500, 20},  {45, 220, 740, 20},    {80, 250, 1750, 230},
    {80, 640, 2900, 350}, {140, 640, 4200, 350}, {179, 1400, 6800, 700},
};

static void fill_in(double *value, double usual) {
    *value = *value > 0 ? *value : usual;
}

void gpu_type_fill_in(Options *options) {
    const GpuType *type = &types[options->gpu_type];
    fill_in(&options->gpu_memory, type->gibibytes);
    fill_in(&options->gpu_tflops, type->tflops);
    fill_in(&options->gpu_bandwidth, type->bandwidth);
    fill_in(&options->link_speed, type->link_speed);
    /* What leaves a node first leaves its card. */
    fill_in(&options->network_speed, MIN(type->link_speed, 45));
}
