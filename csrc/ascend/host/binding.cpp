// Each function takes a stream handle and addresses, tiles the work, and queues one kernel.
#include "ascend/host/binding.h"

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <string>
#include <tuple>

#include "ascend/host/runtime.h"
#include "ascend/host/tiling.h"
#include "ascend/launch.h"

namespace lowp::ascend {
namespace {

// Structs arrive as tuples of their fields.
using BlocksTuple = std::tuple<int64_t, int64_t, int64_t>;
using StridedTuple = std::tuple<Address, int64_t, int64_t>;
using GroupsTuple = std::tuple<Address, bool, bool, int64_t, int64_t, int64_t, int64_t>;

template <class Struct, class Tuple>
Struct from(const Tuple& fields) {
  return std::apply([](auto... field) { return Struct{field...}; }, fields);
}

void require(bool condition, const char* expectation) {
  if (!condition)
    throw std::invalid_argument(std::string("the Ascend kernels need ") + expectation);
}

DType float_type(int dtype) {
  require(dtype >= 0 && dtype < int(DType::kCodes), "a float type");
  return DType(dtype);
}

CodecPlan plan_for(const BlocksTuple& blocks, int dtype, int64_t cores) {
  const auto [outer, length, inner] = blocks;
  require(std::min({outer, length, inner}) > 0, "a tensor that is not empty");
  return plan_codec({outer, length, inner}, float_type(dtype), cores);
}

Grid grid_for(uintptr_t stream, int64_t jobs, int64_t cores) {
  return {uint32_t(std::min(jobs, cores)), reinterpret_cast<void*>(stream)};
}

// Only the device knows the groups' sizes, so tiles are chosen for their mean.
int64_t typical_rows(const Groups& groups, int64_t rows) {
  return groups.split_depth ? rows
                            : (rows - 1) / std::max<int64_t>(1, groups.last - groups.first) + 1;
}

int64_t most_tiles(const Groups& groups, TileShape tile, int64_t rows, int64_t columns) {
  return std::max<int64_t>(1, groups.last - groups.first) * tile_count(tile, rows, columns);
}

bool tile_holds_blocks(int dtype, BlocksTuple blocks) {
  return plan_for(blocks, dtype, vector_cores()).strip_length == 1;
}

int64_t amax_parts(int dtype, BlocksTuple blocks) {
  const int64_t cores = vector_cores();
  return plan_amax_parts(plan_for(blocks, dtype, cores), cores).count;
}

void amax(uintptr_t stream, int dtype, BlocksTuple blocks, Address x, StridedTuple valid,
          float target, Address out) {
  const int64_t cores = vector_cores();
  const CodecPlan plan = plan_for(blocks, dtype, cores);
  const AmaxParts parts = plan_amax_parts(plan, cores);
  checked_launch("hifloat8_amax", [&] {
    launch_amax(grid_for(stream, plan.strips * parts.count, cores), DType(dtype),
                {x, out, from<ValidRows>(valid), plan.tiling, parts.count, parts.tiles_each,
                 target == 0 ? 0 : 1 / target});
  });
}

void quantize(uintptr_t stream, int dtype, BlocksTuple blocks, Address x, StridedTuple valid,
              float target, bool hybrid, Address codes, Address scale) {
  const int64_t cores = vector_cores();
  const CodecPlan plan = plan_for(blocks, dtype, cores);
  require(plan.strip_length == 1, "blocks that fit in a tile to quantize in one pass");
  checked_launch("hifloat8_quantize", [&] {
    launch_quantize(grid_for(stream, plan.strips, cores), DType(dtype),
                    {x, codes, scale, from<ValidRows>(valid), plan.tiling, 1 / target, hybrid});
  });
}

void encode(uintptr_t stream, int dtype, BlocksTuple blocks, Address x, StridedTuple valid,
            Address scale, bool hybrid, bool saturate, Address codes) {
  const int64_t cores = vector_cores();
  const CodecPlan plan = plan_for(blocks, dtype, cores);
  checked_launch("hifloat8_encode", [&] {
    launch_encode(grid_for(stream, plan.strips * plan.strip_length, cores), DType(dtype),
                  {x, scale, codes, from<ValidRows>(valid), plan.tiling, hybrid, saturate});
  });
}

void dequantize(uintptr_t stream, int dtype, BlocksTuple blocks, Address codes, Address scale,
                Address out) {
  const int64_t cores = vector_cores();
  const CodecPlan plan = plan_for(blocks, dtype, cores);
  checked_launch("hifloat8_dequantize", [&] {
    launch_dequantize(grid_for(stream, plan.strips * plan.strip_length, cores), DType(dtype),
                      {codes, scale, out, plan.tiling});
  });
}

void multiply(uintptr_t stream, int dtype, int64_t rows, int64_t columns, int64_t depth,
              GroupsTuple group_fields, StridedTuple a, bool transpose_a, StridedTuple b,
              bool transpose_b, bool accumulate, StridedTuple sums) {
  const DType type = DType(dtype);
  require(type == DType::kCodes || type == DType::kBFloat16 || type == DType::kFloat32,
          "codes, bfloat16 or float32 on the cube");
  require(std::min({rows, columns, depth}) > 0, "a product that is not empty");
  MultiplyArguments args = {from<Matrices>(a),
                            from<Matrices>(b),
                            from<Matrices>(sums),
                            rows,
                            columns,
                            depth,
                            from<Groups>(group_fields),
                            accumulate,
                            {}};
  require(std::max({rows, columns, depth, args.a.pitch, args.b.pitch, args.sums.pitch}) <=
              std::numeric_limits<int32_t>::max(),
          "sizes and pitches below 2^31 on the cube");
  const int64_t cores = cube_cores();
  args.tiling = plan_multiply(args.groups.last - args.groups.first, typical_rows(args.groups, rows),
                              columns, depth, type, cores);
  const TileShape tile = {args.tiling.tile_rows, args.tiling.tile_columns};
  checked_launch("hifloat8_multiply", [&] {
    launch_multiply(grid_for(stream, most_tiles(args.groups, tile, rows, columns), cores), type,
                    transpose_a, transpose_b, args);
  });
}

void finish(uintptr_t stream, int dtype, int64_t rows, int64_t columns, GroupsTuple group_fields,
            StridedTuple sums, StridedTuple row_scale, StridedTuple column_scale, StridedTuple bias,
            StridedTuple out) {
  require(std::min(rows, columns) > 0, "a result that is not empty");
  const Groups groups = from<Groups>(group_fields);
  const int64_t cores = vector_cores();
  const TileShape tile =
      plan_finish(groups.last - groups.first, typical_rows(groups, rows), columns, cores);
  checked_launch("hifloat8_finish", [&] {
    launch_finish(grid_for(stream, most_tiles(groups, tile, rows, columns), cores),
                  float_type(dtype),
                  {from<Matrices>(sums), from<Matrices>(out), from<Vectors>(row_scale),
                   from<Vectors>(column_scale), from<Vectors>(bias), rows, columns, groups,
                   tile.rows, tile.columns});
  });
}

}  // namespace

void define_kernels(pybind11::module_& module) {
  module.attr("FLOAT32") = int(DType::kFloat32);
  module.attr("BFLOAT16") = int(DType::kBFloat16);
  module.attr("FLOAT16") = int(DType::kFloat16);
  module.attr("CODES") = int(DType::kCodes);
  module.def("vector_cores", vector_cores);
  module.def("cube_cores", cube_cores);
  module.def("tile_holds_blocks", tile_holds_blocks);
  module.def("amax_parts", amax_parts);
  module.def("amax", amax);
  module.def("quantize", quantize);
  module.def("encode", encode);
  module.def("dequantize", dequantize);
  module.def("multiply", multiply);
  module.def("finish", finish);
}

}  // namespace lowp::ascend
