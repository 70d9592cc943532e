// Where a call's keys were split between blocks, this merges their fp32 results in a fixed order.
#pragma once

#include <cstdint>

#include "attention/common/results.cuh"
#include "attention/lane_reduce.cuh"

namespace tilesieve::attn {

// A warp merges one row of one head, four channels to a lane. The loads of kBatch splits are in
// flight together.
template <class Element, bool kStartsEarly, int kBatch>
struct MergeKernel {
  struct Params {
    RowResults results;
    Operand out;
    bool uneven;  // rows may have fewer splits than room
  };
  using SharedMemory = hw::NoSharedMemory;
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * hw::kWarpSize;
  static constexpr const char* kName = "attention_merge";

  static TS_HOST_DEVICE std::int64_t rows(const Extents& size) {
    return std::int64_t{size.batch} * size.heads * size.q_len;
  }

  static void launch(const RowResults& results, const Operand& out, bool uneven, Stream stream) {
    hw::launch<MergeKernel>(ceil_div(checked_item_count(rows(results.size)), kWarps),
                            {results, out, uneven}, stream, {.starts_early = kStartsEarly});
  }

  static TS_DEVICE void run(const Params& params, SharedMemory& /*shared*/) {
    if constexpr (kStartsEarly) hw::let_next_kernel_start();
    const RowResults& results = params.results;
    const Extents& size = results.size;
    const int index = hw::block_index() * kWarps + hw::warp_index();
    if (index >= rows(size)) return;
    const Row row{index / size.heads / size.q_len, index / size.heads % size.q_len,
                  index % size.heads};
    if constexpr (kStartsEarly) hw::wait_for_previous_kernel();
    const std::int64_t first = std::int64_t{index} * results.splits;
    merge_row(
        results, params.out, row, first,
        params.uneven ? hw::load_global(&results.partial_rows[first].splits) : results.splits);
  }

  struct Row {
    int batch;
    int query;
    int head;
  };

  // By a warp. The output is multiplied by `gain`.
  static TS_DEVICE void merge_row(const RowResults& results, const Operand& out, const Row& which,
                                  std::int64_t first_part, int splits, float gain = 1) {
    const Extents& size = results.size;
    const auto [batch, row, head] = which;
    const int lane = hw::lane_index();
    const PartialRow* const parts = results.partial_rows + first_part;
    const float sink =
        results.sinks == nullptr ? -kInfinity : hw::load_global(results.sinks + head);
    for (int column = lane * 4; column < size.value_dim; column += hw::kWarpSize * 4) {
      const Merged merged =
          merge(parts, results.partial_sums + (first_part * size.value_dim + column), splits,
                size.value_dim);
      const RowTotal total = total_of(merged.shift, merged.sum, sink);
      const auto at = [&](int i) { return merged.values[i] * (total.normalizer * gain); };
      using Words = hw::Vector<std::uint32_t, 2>;
      hw::store_global(
          reinterpret_cast<Words*>(out.template row<Element>(batch, row, head) + column),
          Words{hw::pack<Element>(at(0), at(1)), hw::pack<Element>(at(2), at(3))});
      if (results.lse != nullptr && column == 0) {
        hw::store_global(
            results.lse + ((std::int64_t{batch} * size.heads + head) * size.q_len + row),
            total.lse);
      }
      if (results.residual == nullptr) continue;
      const std::int64_t index = (std::int64_t{batch} * size.q_len + row) * size.heads + head;
      const float factor = rounded_normalizer(total.normalizer, merged.sum, merged.rounded_sum);
      TS_UNROLL
      for (int i = 0; i < 4; i += 2) {
        const std::uint32_t pair =
            encode_pair<Element>(merged.values[i] * factor, merged.values[i + 1] * factor);
        hw::store_global(reinterpret_cast<std::uint16_t*>(
                             results.residual + (index * size.value_dim +
                                                 residual_position(column + i, size.value_dim))),
                         static_cast<std::uint16_t>(hw::permute_bytes(pair, 0, 0x31)));
      }
    }
  }

 private:
  struct Merged {
    Quad values;
    float shift;
    float sum;
    float rounded_sum;
  };

  static TS_DEVICE Merged merge(const PartialRow* parts, const float* sums, int splits,
                                int stride) {
    Merged merged{.shift = kNoShift};
    for (int first = 0; first < splits; first += kBatch) {
      TS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int split = min_of(first + i, splits - 1);
        const PartialRow part = hw::load_global(parts + split);
        const Quad values = hw::load_global(reinterpret_cast<const Quad*>(sums + split * stride));
        Fold fold = Fold::of(merged.shift, part.shift);
        if (first + i >= splits) fold.of_later = 0;
        merged.shift = fold.shift;
        merged.sum = fold(merged.sum, part.sum);
        merged.rounded_sum = fold(merged.rounded_sum, part.rounded_sum);
        TS_UNROLL
        for (int channel = 0; channel < 4; ++channel)
          merged.values[channel] = fold(merged.values[channel], values[channel]);
      }
    }
    return merged;
  }
};

// Follows the forward kernel. A longer batch than a row has splits would take registers, and so
// warps, for nothing.
template <class Element, bool kStartsEarly>
void launch_merge(const RowResults& results, const Operand& out, bool uneven, Stream stream) {
  if (results.splits == 1) return;
  const auto launch = results.splits <= 4 ? MergeKernel<Element, kStartsEarly, 4>::launch
                      : results.splits <= 8 || uneven
                          ? MergeKernel<Element, kStartsEarly, 8>::launch
                          : MergeKernel<Element, kStartsEarly, 16>::launch;
  launch(results, out, uneven, stream);
}

}  // namespace tilesieve::attn
