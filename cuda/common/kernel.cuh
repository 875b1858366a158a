/* What all kernels use: launching, vector loads of the activation types, the gate function, and
 * warp and block reductions in a fixed order. The build passes -fmad=false, so every fused
 * multiply-add is one that the source spells out, and two paths through a kernel round alike. */
#ifndef LLMBATCH_CUDA_COMMON_KERNEL_CUH
#define LLMBATCH_CUDA_COMMON_KERNEL_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "../runtime/device.h"

#define DEVICE_INLINE __device__ __forceinline__

namespace gpu {

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffU;
constexpr float LOG2_E = 1.4426950408889634F;
constexpr float LN_2 = 0.6931471805599453F;

struct Launch {
    int64_t blocks;
    int threads;
    int shared_bytes = 0;
    int blocks_y = 1;
    int cluster = 1;           /* blocks in a thread block cluster; more than one needs Hopper */
    bool starts_early = false; /* launch_early() sets it */
};

template <class... Parameters, class... Arguments>
void launch(Device *device, void (*kernel)(Parameters...), Launch shape, Arguments... arguments) {
    if (device->is_rehearsing) {
        cudaFuncAttributes attributes;
        check(device, cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
    }
    if (device->failed || device->is_rehearsing || shape.blocks == 0) {
        return;
    }
    if (shape.shared_bytes > 32 * KIB) {
        check(device,
              cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                   shape.shared_bytes),
              "reserve shared memory");
    }
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(shape.blocks, shape.blocks_y);
    config.blockDim = shape.threads;
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = device->stream;
    cudaLaunchAttribute attributes[2] = {};
    config.attrs = attributes;
    if (shape.cluster > 1) {
        attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
        attributes[config.numAttrs++].val.clusterDim = {unsigned(shape.cluster), 1, 1};
    }
    if (shape.starts_early) {
        attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    check(device, cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

/* Programmatic dependent launch. Where the device overlaps_launches, the kernel may start while
 * earlier ones still run, which hides its launch. Until await_earlier_kernels(), it must write no
 * global memory, and read only what no kernel of the step writes: the weights and the step. */
template <class... Parameters, class... Arguments>
void launch_early(Device *device, void (*kernel)(Parameters...), Launch shape,
                  Arguments... arguments) {
    shape.starts_early = device->overlaps_launches;
    launch(device, kernel, shape, arguments...);
}

/* Returns when all earlier kernels have ended and their writes are visible. The next kernel waits
 * for this one alone, so even a launch with nothing to do must call it. */
DEVICE_INLINE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* Once every block has called it, a next kernel from launch_early() may start. */
DEVICE_INLINE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/* The first line of a kernel that has nothing to do early. It admits the next before it waits, so
 * that a GEMM several launches ahead can already load its weights. */
DEVICE_INLINE void take_turn() {
    admit_next_kernel();
    await_earlier_kernels();
}

/* Calls `use` with a value of the device's activation type. */
template <class Use> void with_activation_type(const Device *device, Use use) {
    if (device->options.activation_type == TYPE_BFLOAT16) {
        use(__nv_bfloat16());
    } else {
        use(__half());
    }
}

template <class T> constexpr bool IS_BFLOAT16 = std::is_same_v<T, __nv_bfloat16>;

template <class T> DEVICE_INLINE uint32_t pack_pair(float low, float high) {
    uint32_t bits;
    if constexpr (IS_BFLOAT16<T>) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    } else {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    }
    return bits;
}

template <class T> DEVICE_INLINE float2 unpack_pair(uint32_t bits) {
    if constexpr (IS_BFLOAT16<T>) {
        return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000U)};
    } else {
        return {__half2float(__ushort_as_half(bits & 0xffffU)),
                __half2float(__ushort_as_half(bits >> 16))};
    }
}

/* COUNT neighbouring values, moved in accesses of up to 16 bytes and worked on as floats. */
template <int COUNT> struct Floats {
    float values[COUNT];

    DEVICE_INLINE float &operator[](int i) {
        return values[i];
    }

    template <class T> struct alignas(MIN(COUNT * sizeof(T), 16)) Words {
        uint32_t words[COUNT * sizeof(T) / 4];
    };

    template <class T> static DEVICE_INLINE Floats load(const T *from) {
        Words<T> stored = *reinterpret_cast<const Words<T> *>(from);
        Floats result;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            if constexpr (std::is_same_v<T, float>) {
                result[i] = __uint_as_float(stored.words[i]);
            } else {
                float2 pair = unpack_pair<T>(stored.words[i / 2]);
                result[i] = i % 2 ? pair.y : pair.x;
            }
        }
        return result;
    }

    template <class T> DEVICE_INLINE void store(T *to) const {
        Words<T> stored;
#pragma unroll
        for (int i = 0; i < int(sizeof stored / 4); i++) {
            if constexpr (std::is_same_v<T, float>) {
                stored.words[i] = __float_as_uint(values[i]);
            } else {
                stored.words[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
            }
        }
        *reinterpret_cast<Words<T> *>(to) = stored;
    }

    template <class T> DEVICE_INLINE void add(const T *from) {
        Floats addend = load(from);
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            values[i] += addend[i];
        }
    }

    template <class T> DEVICE_INLINE void add(const T *from, float factor) {
        Floats addend = load(from);
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            values[i] = fmaf(addend[i], factor, values[i]);
        }
    }

    DEVICE_INLINE float add_squares_to(float sum) const {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            sum = fmaf(values[i], values[i], sum);
        }
        return sum;
    }

    DEVICE_INLINE void scale(float factor, const float *weights) {
        Floats weight = load(weights);
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            values[i] = values[i] * factor * weight[i];
        }
    }
};

using Vector = Floats<VECTOR_VALUES>;

/* One instruction, within 2 ulp. Results under 2^-126 become 0. */
DEVICE_INLINE float power_of_two(float exponent) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
    return result;
}

/* The activation of SwiGLU or GeGLU. Both are g / (1 + 2^(linear g + cubic g^3)). */
struct Gate {
    float linear, cubic;

    explicit Gate(GateFunction function) {
        bool is_gelu = function == GATE_GELU_TANH;
        linear = -LOG2_E * (is_gelu ? sqrtf(8 / float(M_PI)) : 1);
        cubic = is_gelu ? 0.044715F * linear : 0;
    }

    /* Within a few ulp; the output has 16 bits. */
    DEVICE_INLINE float operator()(float g) const {
        return __fdividef(g, 1 + power_of_two(g * fmaf(cubic * g, g, linear)));
    }
};

DEVICE_INLINE float inverse_rms(float sum_of_squares, int count, float epsilon) {
    return 1.0F / sqrtf(sum_of_squares / float(count) + epsilon);
}

struct Sum {
    template <class T> DEVICE_INLINE T operator()(T a, T b) const {
        return a + b;
    }
};

struct Maximum {
    DEVICE_INLINE float operator()(float a, float b) const {
        return fmaxf(a, b);
    }
    DEVICE_INLINE uint64_t operator()(uint64_t a, uint64_t b) const {
        return MAX(a, b);
    }
};

/* A butterfly reduction over each run of `lanes` lanes, all of which get the result. */
template <class T, class Combine>
DEVICE_INLINE T lanes_reduce(T value, Combine combine, int lanes = WARP) {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        if (distance < lanes) {
            value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
        }
    }
    return value;
}

/* An inclusive prefix sum over the warp. */
template <class T> DEVICE_INLINE T inclusive_scan(T value) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        T lower = __shfl_up_sync(ALL_LANES, value, distance);
        value += int(threadIdx.x % WARP) >= distance ? lower : 0;
    }
    return value;
}

/* Over a block of THREADS, all of which get the result. Also a barrier. */
template <int THREADS, class T, class Combine> __device__ T block_reduce(T value, Combine combine) {
    constexpr int WARPS = THREADS / WARP;
    __shared__ T of_warp[WARPS];
    value = lanes_reduce(value, combine);
    __syncthreads();
    if (threadIdx.x % WARP == 0) {
        of_warp[threadIdx.x / WARP] = value;
    }
    __syncthreads();
    return lanes_reduce(of_warp[threadIdx.x % WARPS], combine, WARPS);
}

} // namespace gpu

#endif
