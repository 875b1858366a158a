/* The part of prefill that goes from chunk to chunk; chunk.cuh has the arithmetic.
 *
 * A block takes one value head along one span, with the state in its accumulators. A warp has 16 of
 * the value's columns, and needs no other's until the output's norm. It works on transposes, S' and
 * U', since the sums of one MMA are then the next one's operand as they stand in the registers. */
#include "chunk.cuh"

namespace gpu {

/* Within the 99 KB that every card has, so only the keys, which are needed last, have two. */
struct Tiles {
    Tile keys[2], queries, values, mixers, reads;
    float from_start[CHUNK_TOKENS]; /* d_i */
    float to_end[CHUNK_TOKENS];     /* d_ij, where i is the chunk's last token */
};

/* 16 x 16 values as an MMA's left operand. As a right one, of its transpose, registers 0 and 2 give
 * the first eight columns, and 1 and 3 the others. */
using Operand = uint32_t[4];

template <class T>
static DEVICE_INLINE void pack_operand(Operand &to, const float (&left)[4],
                                       const float (&right)[4]) {
    to[0] = pack_pair<T>(left[0], left[1]);
    to[1] = pack_pair<T>(left[2], left[3]);
    to[2] = pack_pair<T>(right[0], right[1]);
    to[3] = pack_pair<T>(right[2], right[3]);
}

/* A warp's MMAs with the square of a tile that is `down` strips down and as many `across`. */
template <class T> class Squares {
  public:
    /* sums += own * square' */
    DEVICE_INLINE void by_transpose(float (&left)[4], float (&right)[4], const Operand &own,
                                    const Tile &tile, int down, int across) const {
        Operand square;
        load_fragments(square, tile.address() + Rows::moved(across_first, down, across));
        mma<T>(left, own, square[0], square[1]);
        mma<T>(right, own, square[2], square[3]);
    }

    /* sums += own * square */
    DEVICE_INLINE void by(float (&left)[4], float (&right)[4], const Operand &own, const Tile &tile,
                          int down, int across) const {
        Operand square;
        load_fragments_transposed(square, tile.address() + Rows::moved(down_first, down, across));
        mma<T>(left, own, square[0], square[1]);
        mma<T>(right, own, square[2], square[3]);
    }

    /* sums += square * own' */
    DEVICE_INLINE void onto(float (&sums)[2][4], const Operand &own, const Tile &tile, int down,
                            int across) const {
        Operand square;
        load_fragments(square, tile.address() + Rows::moved(down_first, down, across));
        mma<T>(sums[0], square, own[0], own[2]);
        mma<T>(sums[1], square, own[1], own[3]);
    }

    /* The square's transpose, as an operand. */
    DEVICE_INLINE void load_transpose(Operand &to, const Tile &tile, int down, int across) const {
        load_fragments_transposed(to, tile.address() + Rows::moved(across_first, down, across));
    }

  private:
    using Rows = Tile::Rows;

    /* The two orders in which ldmatrix can take a square's quarters. */
    uint32_t down_first = Rows::offset(threadIdx.x % 16, threadIdx.x % WARP / 16);
    uint32_t across_first =
        Rows::offset(threadIdx.x % 8 + threadIdx.x % WARP / 16 * 8, threadIdx.x / 8 % 2);
};

template <class T> class Scan {
  public:
    DEVICE_INLINE Scan(const DeltaHeads<T> &heads, const RecurrentRun &run, int head, Tiles &tiles)
        : heads(heads), tiles(tiles), head(head), key_head(head / heads.group_size()),
          end(run.first_token + run.token_count) {
    }

    DEVICE_INLINE void run(const RecurrentRun &run) {
        copy(tiles.keys[0], heads.keys(key_head), run.first_token);
        copy_all_but_keys(run.first_token);
        store_decays(load_decays(run.first_token));
        load_z(run.first_token);
        heads.load_state(state, run.source, head);
        for (int first = run.first_token, buffer = 0; first < end; first += CHUNK_TOKENS) {
            const int next = first + CHUNK_TOKENS;
            await_copies<0>();
            __syncthreads();
            copy(tiles.keys[1 - buffer], heads.keys(key_head), next);
            const float2 next_decays = load_decays(next);
            Operand updates[STRIPS];
            solve_and_read(updates, tiles.keys[buffer]);
            decay_state();
            __syncthreads();
            copy_all_but_keys(next);
            store_decays(next_decays);
            update_and_write(updates, tiles.keys[buffer], first);
            load_z(next);
            buffer = 1 - buffer;
        }
        heads.store_state(state, run.destination, head);
        await_copies<0>();
    }

  private:
    /* Of the chunk that starts at `first`, the thread's vector in strip 0. */
    template <class Value>
    DEVICE_INLINE ByToken<Value> own_vectors(ByToken<Value> of_head, int first) const {
        return of_head.own_vector(first + own_row);
    }

    DEVICE_INLINE bool has_token(int first, int strip) const {
        return strip * MMA_ROWS < end - first - own_row;
    }

    /* Tokens past the end become zeros, which change no state. */
    DEVICE_INLINE void copy(Tile &to, ByToken<T> of_head, int first, int first_strip = 0) const {
        const auto from = own_vectors(of_head, first);
        const uint32_t own = shared_address(to.at<T>(own_row, own_column));
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++) {
            if (strip >= first_strip) {
                copy_chunk_async(own + strip * MMA_ROWS * Tile::Rows::ROW_BYTES,
                                 from[strip * MMA_ROWS], has_token(first, strip));
            }
        }
    }

    DEVICE_INLINE void copy_all_but_keys(int first) const {
        copy(tiles.queries, heads.queries(key_head), first);
        copy(tiles.values, heads.values(head), first);
        copy(tiles.mixers, heads.mixers(head), first, first_strip_with(own_column));
        commit_copies();
    }

    /* The logs of d_i for the thread's token, and for the chunk's last. */
    DEVICE_INLINE float2 load_decays(int first) const {
        int last = MIN(first + CHUNK_TOKENS, end) - 1;
        int own = MIN(first + int(threadIdx.x % CHUNK_TOKENS), last);
        return {*heads.log_decay(own, head), *heads.log_decay(last, head)};
    }

    DEVICE_INLINE void store_decays(float2 logs) const {
        if (threadIdx.x < CHUNK_TOKENS) {
            tiles.from_start[threadIdx.x] = exp2f(logs.x);
            tiles.to_end[threadIdx.x] = exp2f(logs.y - logs.x);
        }
    }

    DEVICE_INLINE void load_z(int first) {
        const auto from = own_vectors(heads.z(head), first);
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++) {
            z[strip] = has_token(first, strip) ? load_packed(from[strip * MMA_ROWS]) : Packed<T>{};
        }
    }

    /* The decays of the two tokens that a lane has in each 8 columns of a transpose. */
    static DEVICE_INLINE Floats<2> of_columns(const float *decays, int tile) {
        return Floats<2>::load(decays + 8 * tile + threadIdx.x % 4 * 2);
    }

    /* What the state before the chunk gives: (v - d S' k)' and d S' q. */
    DEVICE_INLINE void recall(float (&errors)[2 * STRIPS][4], float (&reads)[STRIPS][2][4],
                              const Tile &keys) const {
#pragma unroll
        for (int depth = 0; depth < HEAD / MMA_ROWS; depth++) {
            Operand own;
            pack_operand<T>(own, state[2 * depth], state[2 * depth + 1]);
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++) {
                squares.by_transpose(errors[2 * strip], errors[2 * strip + 1], own, keys, strip,
                                     depth);
                squares.onto(reads[strip], own, tiles.queries, strip, depth);
            }
        }
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++) {
            Operand values;
            squares.load_transpose(values, tiles.values, strip, threadIdx.x / WARP);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                Floats<2> decays = of_columns(tiles.from_start, 2 * strip + half);
                float(&error)[4] = errors[2 * strip + half];
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    float2 pair = unpack_pair<T>(values[2 * half + i / 2]);
                    error[i] = fmaf(-decays[i % 2], error[i], i % 2 ? pair.y : pair.x);
                    reads[strip][half][i] *= tiles.from_start[sum_row(strip, i / 2)];
                }
            }
        }
    }

    static DEVICE_INLINE int sum_row(int strip, int half) {
        return strip * MMA_ROWS + half * 8 + threadIdx.x % WARP / 4;
    }

    /* Leaves the reads in their tile. `updates` gets U', decayed to the chunk's end. */
    DEVICE_INLINE void solve_and_read(Operand (&updates)[STRIPS], const Tile &keys) const {
        float errors[2 * STRIPS][4] = {};
        float reads[STRIPS][2][4] = {};
        recall(errors, reads, keys);
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++) {
            Operand own;
            pack_operand<T>(own, errors[2 * strip], errors[2 * strip + 1]);
            float solved[2][4] = {};
            squares.by_transpose(solved[0], solved[1], own, tiles.mixers, strip, strip);
            pack_operand<T>(own, solved[0], solved[1]);
#pragma unroll
            for (int later = strip + 1; later < STRIPS; later++) {
                squares.by_transpose(errors[2 * later], errors[2 * later + 1], own, tiles.mixers,
                                     later, strip);
            }
#pragma unroll
            for (int later = strip; later < STRIPS; later++) {
                squares.onto(reads[later], own, tiles.mixers, later, STRIPS + strip);
            }
#pragma unroll
            for (int half = 0; half < 2; half++) {
                Floats<2> decays = of_columns(tiles.to_end, 2 * strip + half);
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    solved[half][i] *= decays[i % 2];
                }
            }
            pack_operand<T>(updates[strip], solved[0], solved[1]);
        }
        store_reads(reads);
    }

    DEVICE_INLINE void store_reads(const float (&reads)[STRIPS][2][4]) const {
        const int column = threadIdx.x / WARP * MMA_ROWS + threadIdx.x % 4 * 2;
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const float *pair = &reads[strip][i / 2][i % 2 * 2];
                tiles.reads.store_pair<T>(sum_row(strip, i % 2), column + i / 2 * 8, pair[0],
                                          pair[1]);
            }
        }
    }

    DEVICE_INLINE void decay_state() {
        const float decay = tiles.from_start[CHUNK_TOKENS - 1];
#pragma unroll
        for (int i = 0; i < STATE_TILES * 4; i++) {
            state[i / 4][i % 4] *= decay;
        }
    }

    DEVICE_INLINE void update_state(const Operand &update, const Tile &keys, int strip) {
#pragma unroll
        for (int across = 0; across < HEAD / MMA_ROWS; across++) {
            squares.by(state[2 * across], state[2 * across + 1], update, keys, strip, across);
        }
    }

    /* The gated norm. */
    DEVICE_INLINE Packed<T> output(int strip) const {
        Vector read = Vector::load(tiles.reads.at<T>(strip * MMA_ROWS + own_row, own_column));
        Vector gate = unpack<T>(z[strip]);
        float sum = lanes_reduce(read.add_squares_to(0), Sum(), HEAD_LANES);
        read.scale(heads.read_factor(sum), norm_weights.values);
        Packed<T> packed;
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i += 2) {
            packed.words[i / 2] =
                pack_pair<T>(read[i] * silu(gate[i]), read[i + 1] * silu(gate[i + 1]));
        }
        return packed;
    }

    /* In turns, so that the tensor cores and the others work at once. */
    DEVICE_INLINE void update_and_write(const Operand (&updates)[STRIPS], const Tile &keys,
                                        int first) {
        const auto to = own_vectors(heads.values(head), first);
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++) {
            update_state(updates[strip], keys, strip);
            store_if(has_token(first, strip), to[strip * MMA_ROWS], output(strip));
        }
    }

    const DeltaHeads<T> &heads;
    Tiles &tiles;
    const int head, key_head, end;
    /* In each strip of a tile, the vector that this thread copies. */
    const int own_row = threadIdx.x / HEAD_LANES;
    const int own_column = threadIdx.x % HEAD_LANES * VECTOR_VALUES;
    alignas(16) const Vector norm_weights = Vector::load(heads.layer.norm_weight + own_column);
    const Squares<T> squares;
    float state[STATE_TILES][4];
    Packed<T> z[STRIPS];
};

template <class T>
static __global__ void __launch_bounds__(STATE_THREADS, 1)
    scan(const __grid_constant__ DeltaHeads<T> heads, const RecurrentRun *spans) {
    static_assert(STATE_THREADS == MMA_ROWS * HEAD_LANES);
    extern __shared__ __align__(128) char shared[];
    const RecurrentRun run = spans[blockIdx.x / heads.value_heads];
    take_turn();
    Scan<T>(heads, run, blockIdx.x % heads.value_heads, *reinterpret_cast<Tiles *>(shared))
        .run(run);
}

void scan_chunks(Device *device, Runs spans, const DeltaNet *layer, void *output) {
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        DeltaHeads<T> heads(device, layer, output);
        launch_early(device, scan<T>,
                     {int64_t{spans.count} * heads.value_heads, STATE_THREADS, sizeof(Tiles)},
                     heads, spans.first);
    });
}

} // namespace gpu
