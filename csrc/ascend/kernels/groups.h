// Reading a group list on the device, and dealing the groups' tiles out to the cores.
#pragma once

#include "ascend/kernels/common.h"

namespace lowp::ascend {

struct Span {
  int64_t begin, end;

  __aicore__ inline int64_t size() const { return end - begin; }

  __aicore__ inline Span within(int64_t length) const {
    return {clamped(begin, 0, length), clamped(end, 0, length)};
  }
};

// Gives each group's span from `first` on, counted from the window's origin. The host never sees
// the list, so whatever it holds, spans rise and stay inside the extent.
class GroupCursor {
 public:
  __aicore__ inline explicit GroupCursor(const Groups& groups) : groups_(groups) {
    while (index_ < groups.first) next();
  }

  __aicore__ inline Span next() {
    const int64_t begin = end_;
    if (groups_.list == 0) {
      end_ = groups_.extent;
    } else {
      const int64_t entry = global<int64_t>(groups_.list, 0).GetValue(index_);
      end_ = groups_.counts ? begin + clamped(entry, 0, groups_.extent - begin)
                            : clamped(entry, begin, groups_.extent);
    }
    ++index_;
    return {begin - groups_.origin, end_ - groups_.origin};
  }

  // What the groups so far leave over.
  __aicore__ inline Span rest() const {
    return {end_ - groups_.origin, groups_.extent - groups_.origin};
  }

 private:
  const Groups groups_;
  int64_t index_ = 0, end_ = 0;
};

// The turn carries on from one group to the next, so that small groups spread over all the cores.
class TileDealer {
 public:
  __aicore__ inline TileDealer(int64_t tile_rows, int64_t tile_columns, int64_t columns)
      : tile_rows_(tile_rows),
        tile_columns_(tile_columns),
        columns_(columns),
        across_(pieces(columns, tile_columns)),
        turn_(AscendC::GetBlockIdx()) {}

  // Finds this core's next tile among a group's rows. Call it until it returns false.
  __aicore__ inline bool next(const Span& group_rows, Span& rows, Span& columns) {
    const int64_t tiles = pieces(group_rows.size(), tile_rows_) * across_;
    if (turn_ >= tiles) {
      turn_ -= tiles;
      return false;
    }
    rows.begin = group_rows.begin + turn_ / across_ * tile_rows_;
    rows.end = smaller(rows.begin + tile_rows_, group_rows.end);
    columns.begin = turn_ % across_ * tile_columns_;
    columns.end = smaller(columns.begin + tile_columns_, columns_);
    turn_ += AscendC::GetBlockNum();
    return true;
  }

 private:
  const int64_t tile_rows_, tile_columns_, columns_, across_;
  int64_t turn_;
};

}  // namespace lowp::ascend
