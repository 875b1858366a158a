/* The speeds by which a job weighs its layouts: from its cards' names, and from sysfs. */
#include "llmbatch/cluster/network.h"
#include "llmbatch/replica/gpu_speeds.h"
#include "unit.h"

#define RDMA(device, rate, state)                                                                  \
    {"sys/class/infiniband/" device "/ports/1/rate", rate "\n"}, {                                 \
        "sys/class/infiniband/" device "/ports/1/state", state "\n"                                \
    }
#define VIRTUAL(name, speed, state)                                                                \
    {"sys/class/net/" name "/speed", speed "\n"}, {                                                \
        "sys/class/net/" name "/operstate", state "\n"                                             \
    }
#define PHYSICAL(name, speed, state)                                                               \
    VIRTUAL(name, speed, state), {                                                                 \
        "sys/class/net/" name "/device/vendor", "0x15b3\n"                                         \
    }

/* In the kernel's formats. */
static const struct {
    double gigabits;
    const char *files[12][2];
} hosts[] = {
    {800,
     {RDMA("mlx5_0", "400 Gb/sec (4X NDR)", "4: ACTIVE"),
      RDMA("mlx5_1", "100 Gb/sec (2X HDR)", "4: ACTIVE"),
      RDMA("mlx5_2", "400 Gb/sec (4X NDR)", "4: ACTIVE"),
      RDMA("mlx5_3", "400 Gb/sec (4X NDR)", "2: INIT"), PHYSICAL("eno1", "1000", "up")}},
    {1,
     {RDMA("mlx5_0", "10 Gb/sec (4X SDR)", "1: DOWN"), PHYSICAL("eno1", "1000", "up"),
      VIRTUAL("veth0", "10000", "up")}},
    {400,
     {PHYSICAL("hsn0", "200000", "up"), PHYSICAL("hsn1", "200000", "up"),
      PHYSICAL("hsn2", "200000", "down")}},
    {0, {PHYSICAL("eth0", "-1", "up")}},
};

START_TEST(a_host_has_the_speed_of_its_fastest_active_ports) {
    for (int i = 0; hosts[_i].files[i][0]; i++) {
        unit_write_below(hosts[_i].files[i][0], hosts[_i].files[i][1]);
    }
    assert_near(network_speed(unit_folder()) * 8 / 1e9, hosts[_i].gigabits, 1e-9);
}
END_TEST

/* Of two nodes with two such cards each. The second has ports of that rate. */
static GpuSpeeds speeds_with(DeviceInfo card, double gigabits) {
    RankInfo ranks[] = {{.host = "a", .network_speed = 3200e9 / 8, .device_count = 2},
                        {.host = "b", .network_speed = gigabits * 1e9 / 8, .device_count = 2}};
    for (int i = 0; i < 4; i++) {
        card.uuid[0] = (char)('0' + i);
        ranks[i / 2].devices[i % 2] = card;
    }
    Layout layout;
    Error error;
    LayoutRules rules = {.on_gpu = true, .workers_per_device = 1};
    assert_ok(layout_create(ranks, 2, rules, &layout, &error), error);
    GpuSpeeds speeds = gpu_speeds_of(&layout);
    layout_free(&layout);
    return speeds;
}

/* NVIDIA's names, and its peaks in GB/s: of the memory, and of the links in one direction. */
static const struct {
    DeviceInfo card;
    double memory, link;
} cards[] = {
    {{.name = "NVIDIA A10", .flops = 86e12}, 600, 32},
    {{.name = "NVIDIA L40S", .flops = 170e12}, 864, 32},
    {{.name = "NVIDIA A100-SXM4-80GB", .flops = 248e12}, 2039, 300},
    {{.name = "NVIDIA A100 80GB PCIe", .flops = 248e12}, 1935, 32},
    {{.name = "NVIDIA H100 80GB HBM3", .flops = 660e12, .link = LINK_NVLINK}, 3350, 450},
    {{.name = "NVIDIA H200", .flops = 660e12}, 4800, 450},
    {{.name = "NVIDIA B200", .flops = 1406e12}, 8000, 900},
    {{.name = "NVIDIA GeForce RTX 5090", .flops = 204e12}, 1792, 32}, /* in a PCIe 4 slot */
};

START_TEST(a_card_is_taken_to_sustain_most_of_its_peaks) {
    GpuSpeeds speeds = speeds_with(cards[_i].card, 3200);
    assert_near(speeds.memory / 1e9 / cards[_i].memory, 0.8, 0.1);
    assert_near(speeds.link / 1e9 / cards[_i].link, 0.7, 0.1);
    assert_that(speeds.network <= speeds.link);
}
END_TEST

START_TEST(the_slowest_nodes_cards_share_its_ports) {
    const DeviceInfo card = {.name = "NVIDIA H200"};
    assert_near(speeds_with(card, 100).network / (100e9 / 8 / 2), 0.9, 0.05);
    assert_near(speeds_with(card, 0).network, speeds_with(card, 10).network, 0);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_loop_test(tests, a_host_has_the_speed_of_its_fastest_active_ports, 0,
                        COUNT_OF(hosts));
    tcase_add_loop_test(tests, a_card_is_taken_to_sustain_most_of_its_peaks, 0, COUNT_OF(cards));
    tcase_add_test(tests, the_slowest_nodes_cards_share_its_ports);
    return "speeds";
}
