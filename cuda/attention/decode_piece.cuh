/* A piece is the run of keys and values that one warp of flash decoding copies to shared memory and
 * multiplies at a time. It has about as many bytes in either type of cache. */
#ifndef LLMBATCH_CUDA_ATTENTION_DECODE_PIECE_CUH
#define LLMBATCH_CUDA_ATTENTION_DECODE_PIECE_CUH

#include "fp8_cache.cuh"
#include "warp_attention.cuh"

namespace gpu {

template <class T, int HEAD_SIZE> struct PlainPiece {
    using Rows = SharedRows<HEAD_SIZE>;
    static constexpr int KEYS = 16;
    static constexpr int KEY_BYTES = KEYS * Rows::ROW_BYTES;
    static constexpr int BYTES = 2 * KEY_BYTES;
    using Warp = WarpAttention<T, HEAD_SIZE, 1, KEYS>;

    /* From place `first` of the block. Entries from the `valid`-th on become zeros. */
    template <Reading READING, class LayerHeads>
    static DEVICE_INLINE void copy_async(uint32_t to, const LayerHeads &heads, int32_t block,
                                         int kv_slice, int first, int valid, uint32_t lane) {
        const T *from = heads.keys(block, kv_slice) + first * HEAD_SIZE;
        Rows::template copy_async<KEYS, WARP, READING>(to, from, valid, lane);
        Rows::template copy_async<KEYS, WARP, READING>(to + KEY_BYTES, from + heads.VALUES_OFFSET,
                                                       valid, lane);
    }

    static DEVICE_INLINE void score(Warp &warp, uint32_t queries, uint32_t piece,
                                    ScoreScale scale) {
        warp.score(queries, piece, scale);
    }

    static DEVICE_INLINE void accumulate_values(Warp &warp, uint32_t piece) {
        warp.accumulate_values(piece + KEY_BYTES);
    }
};

/* The bytes stay as they lie in the cache, and are widened in registers after ldmatrix. */
template <class T, int HEAD_SIZE> struct Fp8Piece {
    using Block = Fp8Block<HEAD_SIZE>;
    static constexpr int KEYS = 32;
    static constexpr int KEY_BYTES = KEYS * HEAD_SIZE;
    static constexpr int MULTIPLIER_BYTES = KEYS * FP8_CACHE_SCALE_BYTES; /* of one part */
    static constexpr int BYTES = 2 * (KEY_BYTES + MULTIPLIER_BYTES);
    static constexpr int LOAD_BYTES = WARP * CHUNK_BYTES; /* four chunks of eight tokens */
    using Warp = WarpAttention<T, HEAD_SIZE, 1, KEYS>;

    template <Reading READING, class LayerHeads>
    static DEVICE_INLINE void copy_async(uint32_t to, const LayerHeads &heads, int32_t block,
                                         int kv_slice, int first, int valid, uint32_t lane) {
        const Block cached(heads, block, kv_slice);
        const char *from = cached.chunk(CACHED_KEYS, first, 0) + lane * CHUNK_BYTES;
#pragma unroll
        for (int part = 0; part < 2; part++) {
#pragma unroll
            for (int at = 0; at < KEY_BYTES; at += LOAD_BYTES) {
                copy_chunk_async<READING>(to + part * KEY_BYTES + at + lane * CHUNK_BYTES,
                                          from + part * Block::PART_BYTES + at,
                                          at / (8 * HEAD_SIZE) * 8 < valid);
            }
        }
        /* A lane copies the multipliers of eight tokens, with zeros for those that are not valid.
         */
        if (lane < 2 * KEYS / 8) {
            int token = lane % (KEYS / 8) * 8;
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to + 2 * KEY_BYTES +
                                                                               lane * CHUNK_BYTES),
                         "l"(cached.multiplier(CachePart(lane / (KEYS / 8)), first + token)),
                         "r"(min(max(valid - token, 0), 8) * FP8_CACHE_SCALE_BYTES)
                         : "memory");
        }
    }

    /* Where a lane points ldmatrix for four chunks, from `chunk`, of the `group`-th eight tokens.
     */
    static DEVICE_INLINE uint32_t matrices(int group, int chunk, uint32_t lane) {
        return (group * Block::CHUNKS + chunk) * Block::MATRIX_BYTES + lane * CHUNK_BYTES;
    }

    /* The multipliers of tokens 2 * pair and the next. */
    static DEVICE_INLINE uint32_t multiplier_pair(uint32_t piece, CachePart part, uint32_t pair) {
        uint32_t word;
        asm volatile("ld.shared.b32 %0, [%1];"
                     : "=r"(word)
                     : "r"(piece + 2 * KEY_BYTES + part * MULTIPLIER_BYTES + pair * 4));
        return word;
    }

    /* A lane has one key in every eight. An MMA sums over the 16 columns of a chunk. */
    static DEVICE_INLINE void score(Warp &warp, uint32_t queries, uint32_t piece,
                                    ScoreScale scale) {
        const uint32_t lane = warp.lane;
        uint32_t multipliers[KEYS / 8];
#pragma unroll
        for (int group = 0; group < KEYS / 8; group++) {
            multipliers[group] =
                __byte_perm(multiplier_pair(piece, CACHED_KEYS, group * 4 + lane / 8), 0,
                            lane / 4 % 2 ? 0x3232 : 0x1010);
        }
        warp.for_each_score([](float &score) { score = 0; });
#pragma unroll
        for (int first = 0; first < Block::CHUNKS; first += 4) {
            uint32_t keys[KEYS / 8][4];
#pragma unroll
            for (int group = 0; group < KEYS / 8; group++) {
                load_fragments(keys[group], piece + matrices(group, first, lane));
            }
#pragma unroll
            for (int i = 0; i < 4; i++) {
                uint32_t query[4];
                load_fragments(
                    query,
                    queries + Warp::Rows::offset(lane % 16, first + i + lane / 16 * Block::CHUNKS));
#pragma unroll
                for (int group = 0; group < KEYS / 8; group++) {
                    mma<T>(warp.scores[0][group], query,
                           widen_pair<T>(keys[group][i], 0, multipliers[group]),
                           widen_pair<T>(keys[group][i], 1, multipliers[group]));
                }
            }
        }
        if (scale.before_cap != 0) {
            warp.cap(scale);
        }
    }

    /* A lane has two neighbouring values in every eight. An MMA sums over 16 of them. */
    static DEVICE_INLINE void accumulate_values(Warp &warp, uint32_t piece) {
        const uint32_t lane = warp.lane;
        warp.rescale_output();
#pragma unroll
        for (int group = 0; group < KEYS / 8; group += 2) {
            const uint32_t early_pair = multiplier_pair(piece, CACHED_VALUES, group * 4 + lane % 4);
            const uint32_t late_pair =
                multiplier_pair(piece, CACHED_VALUES, group * 4 + 4 + lane % 4);
            uint32_t probabilities[4];
            warp.pack_probabilities(probabilities, 0, group / 2);
#pragma unroll
            for (int first = 0; first < Block::CHUNKS; first += 4) {
                uint32_t early[4], late[4];
                load_fragments_transposed(early, piece + KEY_BYTES + matrices(group, first, lane));
                load_fragments_transposed(late,
                                          piece + KEY_BYTES + matrices(group + 1, first, lane));
#pragma unroll
                for (int i = 0; i < 8; i++) {
                    int odd = i % 2;
                    mma<T>(warp.output[0][first + i / 2 + odd * Block::CHUNKS], probabilities,
                           widen_pair<T>(early[i / 2], odd, early_pair),
                           widen_pair<T>(late[i / 2], odd, late_pair));
                }
            }
        }
    }
};

} // namespace gpu

#endif
