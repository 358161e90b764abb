// Where a matmul's scales meet its float32 numbers outside the multiplying loops.
#pragma once

#include "cpu/kernels/vectors.h"

namespace lowp {
namespace {

// For each lane, where its row's scales start. Lanes past the last row repeat it.
LOWP_INLINE void find_rows(const Scale& scale, int64_t row, int64_t count,
                           const float* (&rows)[kLanes]) {
  const float* next = scale.data + row / scale.row_block * scale.row_stride;
  int64_t left = scale.row_block - row % scale.row_block;
  for (int lane = 0; lane < kLanes; ++lane) {
    rows[lane] = next;
    if (lane + 1 >= count || --left > 0) continue;
    next += scale.row_stride;
    left = scale.row_block;
  }
}

void pack_scales(const Scale& source, const Span& span, Panels panels) {
  Scale scale = source;
  const int64_t first = span.k0 / scale.k_block;
  const int64_t blocks = (span.k0 + span.k - 1) / scale.k_block - first + 1;
  scale.data += first * scale.k_stride;
  for (int64_t row = 0; row < span.rows; row += kLanes) {
    const int64_t count = span.rows - row;
    const float* rows[kLanes];
    find_rows(scale, span.row + row, count, rows);
    uint32_t* panel = panels.data + row / kLanes * panels.stride;
    const auto each_block = [&](auto read) LOWP_INLINE_LAMBDA {
      for (int64_t i = 0; i < blocks; ++i) store(panel + i * kLanes, read(i * scale.k_stride));
    };
    if (rows[0] == rows[kLanes - 1]) {
      each_block([&](int64_t at) { return splat(rows[0][at]); });
    } else if (scale.row_stride == 1 && scale.row_block == 1) {
      each_block([&](int64_t at) { return load_some(rows[0] + at, count); });
    } else if (scale.k_stride == 1) {
      for (int64_t at = 0; at < blocks; at += kLanes) {
        Words words[kLanes];
        LOWP_UNROLL
        for (int i = 0; i < kLanes; ++i) words[i] = Words(load_some(rows[i] + at, blocks - at));
        transpose(words);
        LOWP_UNROLL
        for (int i = 0; i < kLanes; ++i) store(panel + (at + i) * kLanes, words[i]);
      }
    } else {
      each_block([&](int64_t at) {
        Floats gathered = {};
        LOWP_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) gathered[lane] = rows[lane][at];
        return gathered;
      });
    }
  }
}

void scale_panels(const Scale& scale, const Span& span, Panels scales, Panels values) {
  const Line line = {span.k, scale.k_block - span.k0 % scale.k_block, scale.k_block};
  for (int64_t panel = 0, panels = ceil_div(span.rows, kLanes); panel < panels; ++panel) {
    uint32_t* words = values.data + panel * values.stride;
    for_each_run(line, [&](int64_t start, int64_t count, int64_t block) LOWP_INLINE_LAMBDA {
      const Floats factors = load<Floats>(scales.data + panel * scales.stride + block * kLanes);
      for (int64_t i = start; i < start + count; ++i) {
        store(words + i * kLanes, load<Floats>(words + i * kLanes) * factors);
      }
    });
  }
}

void add_scaled(float* sums, float* partial, float a_scale, const float* b_scales,
                int64_t columns) {
  in_steps<kLanes>(columns, [&](int64_t at, int64_t count) LOWP_INLINE_LAMBDA {
    const Floats scale = load_some(b_scales + at, count) * a_scale;
    store(sums + at, add_product(load<Floats>(sums + at), load<Floats>(partial + at), scale));
    store(partial + at, Floats{});
  });
}

void finish(Sums sums, int64_t rows, int64_t columns, const Epilogue& source) {
  const Epilogue epilogue = source;
  with_float_type(epilogue.out_dtype, [&](auto tag) LOWP_INLINE_LAMBDA {
    constexpr DType kType = decltype(tag)::kType;
    for (int64_t row = 0; row < rows; ++row) {
      const float* sum = sums.data + row * sums.stride;
      const float row_scale = epilogue.row_scales[row];
      char* out = epilogue.out + row * epilogue.out_stride * size_of(kType);
      in_steps<kLanes>(columns, [&](int64_t at, int64_t count) LOWP_INLINE_LAMBDA {
        const Floats total = load_some(sum + at, count);
        const Floats scale = load<Floats>(epilogue.column_scales + at) * row_scale;
        const Floats result = add_product(load<Floats>(epilogue.bias + at), total, scale);
        store_floats<kType>(out + at * size_of(kType), result, count);
      });
    }
  });
}

}  // namespace
}  // namespace lowp
