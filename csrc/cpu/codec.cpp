#include "cpu/codec.h"

#include <algorithm>
#include <cstring>

#include "common/hifloat8.h"
#include "cpu/threads.h"
#include "cpu/tiers.h"
#include "cpu/tiling.h"

namespace lowp {
namespace {

constexpr int64_t kElementsPerThread = 32768;
constexpr int64_t kUncachedCodes = 8 << 20;
constexpr float kOne = 1.0f;

// The part of a tensor that holds data, with the kernels that will walk it.
class Pass {
 public:
  Pass(const Tensor& x, const Sizes& scale_sizes, std::optional<int64_t> valid_rows = {}) {
    const int64_t rows = x.sizes.empty() ? 1 : x.sizes[0];
    const int64_t valid = std::clamp<int64_t>(valid_rows.value_or(rows), 0, rows);
    elements_ = valid ? x.numel() / rows * valid : 0;
    if (elements_) tiling_.emplace(x, scale_sizes, valid);
  }

  int64_t elements() const { return elements_; }
  bool blocks_lie_in_rows() const { return tiling_ && tiling_->blocks_lie_in_rows(); }

  // Each thread takes the same stretch of tiles in every pass.
  template <class Body>
  void for_each_tile(Body body) const {
    if (!tiling_) return;
    const int64_t count = tiling_->count();
    const int64_t workers = std::min(count, workers_for(elements_, kElementsPerThread));
    run_workers(workers, [&](int64_t worker) {
      const int64_t begin = count * worker / workers, end = count * (worker + 1) / workers;
      for (int64_t i = begin; i < end; ++i) {
        body(tiling_->tile(i));
      }
    });
  }

  void own_maxima(const Tile& tile, uint32_t* maxima) const {
    for (int64_t row = 0; row < tile.rows; ++row) {
      amax_row(tile, row, maxima + tile.scale_index(row));
    }
  }

  // Other threads may be at work on the same blocks.
  void shared_maxima(const Tile& tile, uint32_t* maxima) const {
    thread_local Scratch<uint32_t> scratch;
    const int64_t count = tile.scales_per_row();
    uint32_t* local = scratch.reserve(count);
    for (int64_t row = 0; row < tile.rows;) {
      const int64_t index = tile.scale_index(row);
      std::fill_n(local, count, 0);
      for (; row < tile.rows && tile.scale_index(row) == index; ++row) amax_row(tile, row, local);
      for (int64_t i = 0; i < count; ++i) raise_to(maxima + index + i, local[i]);
    }
  }

  void encode(const Tile& tile, const float* scales, EncodeMode mode, char* codes) const {
    for (int64_t row = 0; row < tile.rows; ++row) {
      kernels_.encode(tile.row_data(row), tile.source.dtype, tile.line,
                      scales + tile.scale_index(row), mode, codes + tile.out_index(row));
    }
  }

  void decode(const Tile& tile, const float* scales, const Tensor& out) const {
    for (int64_t row = 0; row < tile.rows; ++row) {
      kernels_.decode(tile.row_data(row), tile.line, scales + tile.scale_index(row), out.dtype,
                      out.data + tile.out_index(row) * size_of(out.dtype));
    }
  }

 private:
  void amax_row(const Tile& tile, int64_t row, uint32_t* maxima) const {
    kernels_.amax(tile.row_data(row), tile.source.dtype, tile.line, maxima);
  }

  static void raise_to(uint32_t* slot, uint32_t value) {
    uint32_t seen = __atomic_load_n(slot, __ATOMIC_RELAXED);
    while (seen < value && !__atomic_compare_exchange_n(slot, &seen, value, true, __ATOMIC_RELAXED,
                                                        __ATOMIC_RELAXED)) {
    }
  }

  const CodecKernels& kernels_ = current_kernels().codec;
  std::optional<Tiling> tiling_;
  int64_t elements_;
};

uint32_t* zeroed_maxima(const Tensor& out) {
  uint32_t* maxima = reinterpret_cast<uint32_t*>(out.data);
  std::fill_n(maxima, out.numel(), 0);
  return maxima;
}

// Runs on a worker, for the floating-point mode.
void maxima_to_scales(uint32_t* slots, int64_t count, float target) {
  const float reciprocal = 1.0f / target;
  for (int64_t i = 0; i < count; ++i) {
    float largest;
    std::memcpy(&largest, slots + i, sizeof largest);
    const bool usable = slots[i] != 0 && slots[i] < hif8::kFloatInf;
    const float scale = usable ? std::max(largest * reciprocal, 0x1p-126f) : 1.0f;
    std::memcpy(slots + i, &scale, sizeof scale);
  }
}

const float* data_or_one(const std::optional<Tensor>& scale) {
  return scale ? reinterpret_cast<const float*>(scale->data) : &kOne;
}

}  // namespace

void amax(const Tensor& x, std::optional<int64_t> valid_rows, const Tensor& out) {
  const Pass pass(x, out.sizes, valid_rows);
  uint32_t* maxima = zeroed_maxima(out);
  const auto reduce = pass.blocks_lie_in_rows() ? &Pass::own_maxima : &Pass::shared_maxima;
  pass.for_each_tile([&](const Tile& tile) { (pass.*reduce)(tile, maxima); });
}

void quantize(const Tensor& x, float target, bool hybrid, std::optional<int64_t> valid_rows,
              const Tensor& codes, const Tensor& scale) {
  advise_huge_pages(codes);
  const Pass pass(x, scale.sizes, valid_rows);
  const EncodeMode mode = {hybrid, true, codes.numel() >= kUncachedCodes};
  uint32_t* slots = zeroed_maxima(scale);
  const float* scales = reinterpret_cast<const float*>(scale.data);
  std::fill(codes.data + pass.elements(), codes.data + codes.numel(), 0);

  if (pass.blocks_lie_in_rows()) {
    // One trip through memory: each tile is encoded while it is still cached.
    pass.for_each_tile([&](const Tile& tile) {
      pass.own_maxima(tile, slots);
      for (int64_t row = 0; row < tile.rows; ++row) {
        maxima_to_scales(slots + tile.scale_index(row), tile.scales_per_row(), target);
      }
      pass.encode(tile, scales, mode, codes.data);
    });
    // No tile reaches the blocks of padding rows.
    if (valid_rows) std::replace(slots, slots + scale.numel(), 0u, hif8::power_of_two(0));
    return;
  }
  pass.for_each_tile([&](const Tile& tile) { pass.shared_maxima(tile, slots); });
  run_workers(1, [&](int64_t) { maxima_to_scales(slots, scale.numel(), target); });
  pass.for_each_tile([&](const Tile& tile) { pass.encode(tile, scales, mode, codes.data); });
}

void encode(const Tensor& x, const std::optional<Tensor>& scale, bool hybrid, bool saturate,
            const Tensor& codes) {
  advise_huge_pages(codes);
  const Pass pass(x, scale ? scale->sizes : Sizes());
  const float* scales = data_or_one(scale);
  const EncodeMode mode = {hybrid, saturate, codes.numel() >= kUncachedCodes};
  pass.for_each_tile([&](const Tile& tile) { pass.encode(tile, scales, mode, codes.data); });
}

void dequantize(const Tensor& codes, const std::optional<Tensor>& scale, const Tensor& out) {
  advise_huge_pages(out);
  const Pass pass(codes, scale ? scale->sizes : Sizes());
  const float* scales = data_or_one(scale);
  pass.for_each_tile([&](const Tile& tile) { pass.decode(tile, scales, out); });
}

}  // namespace lowp
