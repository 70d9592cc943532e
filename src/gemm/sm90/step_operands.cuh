// What a math warpgroup's wgmmas read in one step: four slices of the stage that it points at.
#pragma once

#include <type_traits>

#include "gemm/sm90/block.cuh"
#include "hw/steering.cuh"

namespace tilesieve::gemm::sm90 {

inline constexpr int kSlices = kStepDepth / hw::kWgmmaDepthBytes;

template <class Config>
class StepOperands {
 public:
  // In the first stage, of the tokens and of the channels alike.
  using TokenSlices = decltype(Operands<Config>::tokens.rows_from(0));
  using ChannelSlices = decltype(Operands<Config>::channels.rows_from(0));
  using RowSlices = std::conditional_t<Config::kWide, TokenSlices, ChannelSlices>;
  using ColumnSlices = std::conditional_t<Config::kWide, ChannelSlices, TokenSlices>;

  TS_DEVICE StepOperands(RowSlices rows, ColumnSlices columns) : rows_(rows), columns_(columns) {
    if constexpr (kKeepsDescriptors) {
      TS_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) {
        kept_rows_[slice] = rows[slice];
        kept_columns_[slice] = columns[slice];
      }
    }
  }

  [[nodiscard]] TS_DEVICE int stage() const { return stage_; }

  TS_DEVICE void point_at(int stage) {
    if constexpr (kKeepsDescriptors) {
      const int units = (stage - stage_) * kStageUnits;
      TS_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) {
        hw::move_by(kept_rows_[slice], units);
        hw::move_by(kept_columns_[slice], units);
      }
    }
    stage_ = stage;
  }

  [[nodiscard]] TS_DEVICE auto rows(int slice) const {
    if constexpr (kKeepsDescriptors) return kept_rows_[slice];
    return RowSlices{rows_.start + stage_ * kStageUnits}[slice];
  }

  // From `first`, a multiple of 8.
  [[nodiscard]] TS_DEVICE auto columns(int slice, int first) const {
    if constexpr (kKeepsDescriptors) return kept_columns_[slice];
    return ColumnSlices{columns_.start + stage_ * kStageUnits + first * kStepDepth / 16}[slice];
  }

 private:
  // A short step has no time to build eight descriptors. Its tile takes one pass.
  static constexpr bool kKeepsDescriptors = Config::kWide && Config::kChannels <= 144;
  static constexpr int kStageUnits = sizeof(Operands<Config>) / 16;  // as descriptors count

  RowSlices rows_;
  ColumnSlices columns_;
  int stage_ = 0;
  hw::SharedOperand<std::uint8_t, hw::Major::kK> kept_rows_[kSlices]{};
  hw::SharedOperand<std::uint8_t, hw::Major::kK> kept_columns_[kSlices]{};
};

}  // namespace tilesieve::gemm::sm90
