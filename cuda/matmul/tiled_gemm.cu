/* A TiledGemm on any card: the choice of its kernel, and of the shape of its tiles.
 *
 * FP8 is weight-only here (W8A16): memory is read at a byte a weight, and the input stays as it is.
 */
#include "main_loop.cuh"

namespace gpu {
namespace {

template <class Shape, Scales SCALES> void run(Device *device, TiledGemm gemm) {
    if (!gemm.groups.tiles) {
        gemm.tile_rows = Shape::ROWS;
    }
    int64_t tiles = most_row_tiles(gemm.rows, gemm.groups.count, gemm.tile_rows) *
                    GemmTile<Shape::WIDTH>::tiles_across(gemm);
    with_activation_type(device, [&](auto type) {
        launch(device, gemm_tile<decltype(type), Shape, SCALES>,
               {tiles, Shape::THREADS, Stage<Shape, SCALES>::RING_BYTES}, gemm, Gate(gemm.gate));
    });
}

/* Waves of tiles times a tile's cost. Only the device knows the groups' sizes; this takes them to
 * be equal. */
template <class Shape> int64_t likely_time(const Device *device, const TiledGemm &gemm) {
    if (gemm.groups.tiles && gemm.tile_rows > Shape::ROWS) {
        return INT64_MAX;
    }
    int64_t groups = MIN(gemm.groups.count, gemm.rows);
    int64_t height = gemm.groups.tiles ? gemm.tile_rows : Shape::ROWS;
    int64_t tiles =
        groups * divide_up(gemm.rows, groups * height) * GemmTile<Shape::WIDTH>::tiles_across(gemm);
    return divide_up(tiles, device->multiprocessors) * (Shape::ROWS + 32) * (Shape::WIDTH + 32);
}

/* A rehearsal loads the kernel of every shape. */
template <Scales SCALES, class... Shapes>
void run_best_shape(Device *device, const TiledGemm &gemm) {
    const struct {
        void (*run)(Device *, TiledGemm);
        int64_t time;
    } shapes[] = {{run<Shapes, SCALES>, likely_time<Shapes>(device, gemm)}...};
    auto *best = shapes;
    for (const auto &shape : shapes) {
        best = shape.time < best->time ? &shape : best;
        if (device->is_rehearsing) {
            shape.run(device, gemm);
        }
    }
    best->run(device, gemm);
}

/* Of FP8 weights, Hopper's kernels take those whose scales change only between WGMMAs. */
bool sm90_takes(const Device *device, const Matrix &weights) {
    constexpr int WGMMA_COLUMNS = 32;
    constexpr int PANEL_COLUMNS = 128;
    const bool scales_suit =
        !weights.scales || is_scaled_by_rows(weights) ||
        (weights.tile_rows % FP8_ALIGNMENT == 0 && weights.tile_columns % WGMMA_COLUMNS == 0 &&
         PANEL_COLUMNS % weights.tile_columns == 0);
    return device->is_hopper && scales_suit && !weights.input_rounding.is_forbidden;
}

} // namespace

void tiled_gemm(Device *device, const TiledGemm &gemm) {
    const Matrix &weights = gemm.weights;
#if HOPPER_KERNELS
    if (sm90_takes(device, weights)) {
        tiled_gemm_sm90(device, gemm);
        return;
    }
#endif
    if (!weights.scales) {
        run_best_shape<Scales::NONE, TileShape<128, 128, 2, 2, 64, 3>,
                       TileShape<64, 128, 1, 4, 64, 4>, TileShape<16, 64, 1, 4, 128, 4>>(device,
                                                                                         gemm);
    } else if (weights.tiles_across == 1 || weights.tile_columns % FP8_ALIGNMENT == 0) {
        run_best_shape<Scales::BY_RUNS, TileShape<128, 128, 1, 4, 64, 3>,
                       TileShape<64, 128, 1, 4, 64, 3>, TileShape<64, 64, 1, 4, 64, 4>,
                       TileShape<16, 32, 1, 2, 128, 4>>(device, gemm);
    } else {
        run<TileShape<128, 64, 1, 4, 64, 3>, Scales::BY_WEIGHTS>(device, gemm);
    }
}

bool widens_weights(const Device *device, const Matrix &weights) {
    return weights.scales && !sm90_takes(device, weights);
}

bool has_skinny_gemm(const Device *device, const Matrix &weights) {
    constexpr int PANEL_BYTES = 128;
    return sm90_takes(device, weights) && row_bytes(weights) % PANEL_BYTES == 0;
}

bool has_low_tiles(const Device *device, const Matrix &weights) {
    return !sm90_takes(device, weights) || has_skinny_gemm(device, weights);
}

} // namespace gpu
