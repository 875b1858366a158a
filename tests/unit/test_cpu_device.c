/* The CPU as a device: its memory, its errors, and steps in flight. */
#include <sys/mman.h>
#include <unistd.h>

#include "cpu_rig.h"
#include "llmbatch/base/host_memory.h"

START_TEST(lists_one_device_named_for_its_instruction_set) {
    DeviceInfo *devices = NULL;
    int32_t count = 0;
    Error error;
    assert_ok(cpu_backend()->list_devices(&devices, &count, &error), error);
    ck_assert_int_eq(count, 1);
    assert_contains(devices[0].name, cpu_kernels(0)->name);
    ck_assert_int_gt(devices[0].memory_bytes, 0);
    ck_assert_int_le(devices[0].memory_bytes, sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
    free(devices);
}
END_TEST

START_TEST(refuses_odd_rotary_sizes_and_other_activation_types) {
    Error error;
    Blueprint odd = {
        .shapes = {{SUBLAYER_MLP, .mlp = {16}}, {SUBLAYER_ATTENTION, .attention = {1, 1, 40, 33}}},
        .shape_count = 2};
    ck_assert(!cpu_backend()->supports(&odd, &error));
    assert_contains(error.message, "33");
    ck_assert_ptr_null(
        cpu_backend()->open(&(DeviceOptions){.activation_type = TYPE_BFLOAT16}, &error));
    assert_contains(error.message, "bfloat16");
}
END_TEST

START_TEST(memory_is_counted_at_once_and_touched_only_when_used) {
    const Backend *cpu = cpu_backend();
    const int64_t bytes = 64 * MIB;
    Device *device = rig_open(0, 1, NULL, (Blueprint){0});
    int64_t before = cpu->free_bytes(device);
    char *memory = cpu->allocate(device, bytes);
    ck_assert_int_eq(cpu->free_bytes(device), before - bytes);
    ck_assert_uint_eq((uintptr_t)memory % 256, 0);
    int64_t pages = bytes / sysconf(_SC_PAGESIZE);
    unsigned char *resident = NEW_ARRAY(unsigned char, pages);
    ck_assert_int_eq(mincore(memory, (size_t)bytes, resident), 0);
    for (int64_t page = 0; page < pages; page++) {
        assert_that((resident[page] & 1) == 0);
    }
    char copied[4];
    cpu->upload(device, memory + bytes - 3, "abc", 3);
    cpu->download(device, copied, memory + bytes - 4, 4);
    ck_assert_mem_eq(copied, "\0abc", 4);
    cpu->close(device);
    free(resident);
}
END_TEST

static void must_not_run(void *context, const DeviceStep *step) {
    (void)context, (void)step;
    ck_abort_msg("a failed device ran a step");
}

START_TEST(the_first_failure_sticks) {
    const Backend *cpu = cpu_backend();
    Device *device = rig_open(0, 1, NULL, (Blueprint){0});
    ck_assert_ptr_null(cpu->allocate(device, (int64_t)1 << 59));
    ck_assert_ptr_null(cpu->allocate(device, 1));
    cpu->upload(device, NULL, "abc", 3);
    cpu->matrix_write(device, cpu->matrix_create(device, &(MatrixSpec){.rows = 1, .columns = 1}), 0,
                      &(WeightSlice){.rows = 1, .columns = 1});
    cpu->submit(device, &(Step){0}, must_not_run, NULL);
    Error error;
    StepResults results;
    ck_assert(!cpu->synchronize(device, &error));
    ck_assert(!cpu->wait(device, &results, &error));
    assert_contains(error.message, "cannot take 512.0 PiB");
    cpu->close(device);
}
END_TEST

enum { RING = 5 };

typedef struct {
    Device *device;
    Matrix *table, *head;
} Counter;

/* A model that predicts the token after its input, round a ring. */
static void count_up(void *context, const DeviceStep *step) {
    const Counter *counter = context;
    const float ones[RING] = {1, 1, 1, 1, 1};
    float residual[RING];
    float normed[RING];
    cpu_backend()->embed_norm(counter->device, step, counter->table, 1,
                              &(ResidualNorm){residual, normed, ones, .epsilon = 0});
    cpu_backend()->select(counter->device, step, normed, counter->head);
}

START_TEST(a_step_takes_a_drawn_token_before_the_host_has_seen_it) {
    const Backend *cpu = cpu_backend();
    float table[RING][RING] = {{0}};
    float head[RING][RING] = {{0}};
    for (int id = 0; id < RING; id++) {
        table[id][id] = head[(id + 1) % RING][id] = 1;
    }
    Device *device = rig_open(
        0, 1, NULL, (Blueprint){.hidden_size = RING, .head.vocab_size = RING, .limits.slots = 4});
    Counter counter = {device,
                       rig_matrix(device, USE_EMBEDDING, table[0], RING, RING, TYPE_FLOAT32),
                       rig_matrix(device, USE_HEAD, head[0], RING, RING, TYPE_FLOAT32)};
    int32_t token = 1;
    StepSpan span = {.token_count = 1};
    StepTarget target = {.token = NO_TOKEN, .slot = 3};
    Step step = {.token_count = 1,
                 .span_count = 1,
                 .target_count = 1,
                 .tokens = &token,
                 .spans = &span,
                 .targets = &target};
    cpu->submit(device, &step, count_up, &counter);
    step.decode_count = _i; /* a prefill span may start with it too */
    token = slot_reference(target.slot);
    for (int expected = 2; expected < 9; expected++) {
        StepResults oldest = rig_run(device, &step, count_up, &counter);
        ck_assert_int_eq(oldest.summaries[0].token, expected % RING);
    }
    cpu->close(device);
}
END_TEST

#define V1 "sys/fs/cgroup/memory/slurm/job_7/"
#define V2 "sys/fs/cgroup/slurm/job_7/"

static const struct {
    int64_t available;
    const char *files[6][2];
} machines[] = {
    {9000 * KIB, {{"proc/self/cgroup", "0::/\n"}}},
    {5000 - 3000 + 700,
     {{"proc/self/cgroup", "0::/slurm/job_7/task_0\n"},
      {V2 "task_0/memory.max", "max\n"},
      {V2 "memory.max", "5000\n"},
      {V2 "memory.current", "3000\n"},
      {V2 "memory.stat", "anon 2300\nfile 700\ninactive_file 500\nactive_file 200\n"}}},
    {5000 - 3000 + 700,
     {{"proc/self/cgroup", "9:cpuset:/other\n4:memory:/slurm/job_7/task_0\n0::/\n"},
      {V1 "task_0/memory.limit_in_bytes", "9223372036854771712\n"},
      {V1 "memory.limit_in_bytes", "5000\n"},
      {V1 "memory.usage_in_bytes", "3000\n"},
      {V1 "memory.stat", "cache 0\ntotal_inactive_file 500\ntotal_active_file 200\n"}}},
    /* A container, which sees its own group at the top. */
    {4000, {{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/memory.max", "4000\n"}}},
    {9000 * KIB, {{"proc/self/cgroup", "0::/slurm/job_7\n"}, {V2 "memory.max", "99999999\n"}}},
};

START_TEST(available_memory_is_the_least_that_any_control_group_leaves) {
    int64_t bytes = 0;
    Error error;
    ck_assert(!host_memory_available(unit_folder(), &bytes, &error));
    unit_write_below("proc/meminfo",
                     "MemTotal:  16000 kB\nMemFree:  10 kB\nMemAvailable:   9000 kB\n");
    for (int i = 0; machines[_i].files[i][0]; i++) {
        unit_write_below(machines[_i].files[i][0], machines[_i].files[i][1]);
    }
    assert_ok(host_memory_available(unit_folder(), &bytes, &error), error);
    ck_assert_int_eq(bytes, machines[_i].available);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_test(tests, lists_one_device_named_for_its_instruction_set);
    tcase_add_test(tests, refuses_odd_rotary_sizes_and_other_activation_types);
    tcase_add_test(tests, memory_is_counted_at_once_and_touched_only_when_used);
    tcase_add_test(tests, the_first_failure_sticks);
    tcase_add_loop_test(tests, a_step_takes_a_drawn_token_before_the_host_has_seen_it, 0, 2);
    tcase_add_loop_test(tests, available_memory_is_the_least_that_any_control_group_leaves, 0,
                        COUNT_OF(machines));
    return "cpu device";
}
