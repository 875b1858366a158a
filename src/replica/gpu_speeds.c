#include "llmbatch/replica/gpu_speeds.h"

#include <ctype.h>
#include <math.h>

/* Hopper's rates of GEMMs are measured. The rest is the share of its peak that such a card can be
 * expected to sustain. The first two have only PCIe, and tend to share a node's one Ethernet port.
 */
const GpuType gpu_types[] = {
    {"A10", 22.5, {80e12, 500e9, 20e9, 1.5e9}},   {"L40S", 45, {220e12, 740e9, 20e9, 1.5e9}},
    {"A100", 80, {250e12, 1750e9, 230e9, 22e9}},  {"H100", 80, {640e12, 2900e9, 350e9, 45e9}},
    {"H200", 140, {640e12, 4200e9, 350e9, 45e9}}, {"B200", 179, {1400e12, 6800e9, 700e9, 45e9}},
};

static const double least_hopper_flops = 350e12;
static const double most_hopper_flops = 1000e12;
static const double pcie_speed = 20e9;
static const double least_nvlink_speed = 230e9;
static const double hopper_nvlink_speed = 350e9;
/* What leaves a node first leaves its card. */
static const double most_network_speed = 45e9;
/* Of a port's rate, what is left for the payload. */
static const double payload_share = 0.9;
/* Too slow a guess costs little, as it only favours stages. */
static const double unknown_node_speed = 10e9 / 8;

bool gpu_is_hopper(double flops) {
    return flops >= least_hopper_flops && flops <= most_hopper_flops;
}

/* So that an A100 is no A10, and a GH200 or an A10G is what it contains. */
static bool has_model_number(const char *name, const char *number) {
    const char *found = strstr(name, number);
    return found && !isdigit((unsigned char)found[strlen(number)]);
}

/* Such a card is slower than its namesake, and has NVLink to one neighbour at most. */
static bool is_lesser_form(const char *name) {
    return strstr(name, "PCI") || strstr(name, "NVL") || strstr(name, "MIG");
}

static GpuSpeeds usual_speeds(const DeviceInfo *device) {
    bool is_lesser = is_lesser_form(device->name);
    for (size_t i = 0; !is_lesser && i < COUNT_OF(gpu_types); i++) {
        if (has_model_number(device->name, gpu_types[i].name)) {
            return gpu_types[i].speeds;
        }
    }
    bool is_recent = device->flops >= least_hopper_flops;
    bool has_nvlink = !is_lesser && (is_recent || strstr(device->name, "SXM"));
    double nvlink_speed = is_recent ? hopper_nvlink_speed : least_nvlink_speed;
    return (GpuSpeeds){.flops = device->flops,
                       .memory = device->flops / (is_recent ? 220 : 160),
                       .link = has_nvlink ? nvlink_speed : pcie_speed};
}

static double link_speed(PeerLink found, double usual) {
    return found == LINK_UNSEEN   ? usual
           : found == LINK_NVLINK ? fmax(usual, least_nvlink_speed)
           : found == LINK_PCIE   ? pcie_speed
                                  : pcie_speed / 2; /* every byte crosses it twice */
}

/* A worker's share of its node's ports, where that is least. */
static double slowest_network(const Layout *layout) {
    const WorkerPlace *end = layout->workers.items + layout->workers.count;
    double least = INFINITY;
    for (const WorkerPlace *next = layout->workers.items; next < end;) {
        const WorkerPlace *first = next;
        while (next < end && strcmp(next->rank->host, first->rank->host) == 0) {
            next++;
        }
        double ports = first->rank->network_speed;
        least = fmin(least, (ports > 0 ? ports : unknown_node_speed) / (double)(next - first));
    }
    return payload_share * least;
}

GpuSpeeds gpu_speeds_of(const Layout *layout) {
    const DeviceInfo *device = layout->workers.items[0].device;
    GpuSpeeds speeds = usual_speeds(device);
    speeds.link = link_speed(device->link, speeds.link);
    speeds.network = fmin(slowest_network(layout), fmin(speeds.link, most_network_speed));
    return speeds;
}
