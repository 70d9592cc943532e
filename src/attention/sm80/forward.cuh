// The forward kernel: a block for each work item, whose warps all copy and all multiply. Two blocks
// share an SM, and each fills the other's gaps. docs/internals/sm80.md explains it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "attention/common/modified_rows.cuh"
#include "attention/common/softmax.cuh"
#include "attention/common/split_kv.cuh"
#include "attention/common/store_rows.cuh"
#include "attention/score/scale.cuh"
#include "attention/sm80/tiles.cuh"
#include "attention/sm80/warp_bits.cuh"

namespace tilesieve::attn::sm80 {

struct ForwardShape {
  int head_dim;
  int value_dim;
  int keys = 64;        // of a tile
  int slabs = 2;        // of 16 rows, that a warp holds
  int early_keys = 32;  // whose exponentials come before the wait for the values
  int warps = 4;
  int blocks = 2;         // that an SM's registers hold
  bool modifies = false;  // it serves score modifiers

  [[nodiscard]] TS_HOST_DEVICE constexpr int rows() const { return warps * slabs * kWarpRows; }
};

struct ForwardParams {
  Operand q, k, v, out;
  mask::Plan plan;
  ForwardSchedule schedule;
  RowResults results;
  ScoreScale scale;
  PairModifier modifier;
  float* row_maxima;
};

// The block's item. It is read again at each use, because the main loop has no registers to spare.
template <class Item>
class SharedItem {
 public:
  TS_DEVICE void store(const Item& item, hw::Site site = {}) {
    hw::store_shared(hw::address_of(item_), item, site);
  }
  [[nodiscard]] TS_DEVICE Item load(hw::Site site = {}) const {
    return hw::load_shared<Item>(hw::address_of(item_), site);
  }

 private:
  hw::Shared<Item> item_;
};

struct KeyStep {
  int first_key;  // negative after the last
  bool partial;
};

// An item's live key tiles, which every warp works out for itself, 32 at a time.
template <int kKeys>
class LiveTiles {
 public:
  TS_DEVICE LiveTiles(const ForwardParams& params, const SharedItem<ForwardItem>& item)
      : plan_(params.plan), item_(item) {}

  // The first tile stays even if it is empty, so that its copy need not wait for the plan.
  TS_DEVICE KeyStep first() {
    classify(item_.load());
    live_ |= 1;
    return next();
  }

  TS_DEVICE KeyStep next() {
    while (live_ == 0) {
      const ForwardItem item = item_.load();
      passed_ = past(item.block.key_tiles.gap, item.tiles.begin + passed_ + hw::kWarpSize) -
                item.tiles.begin;
      if (passed_ >= item.tiles.size()) return {-1, false};
      classify(item);
    }
    const int lane = hw::lowest_bit(live_);
    live_ &= live_ - 1;
    return {item_.load().first_key + (passed_ + lane) * kKeys, (partial_ >> lane & 1) != 0};
  }

 private:
  TS_DEVICE void classify(const ForwardItem& item) {
    const int tile = item.tiles.begin + passed_ + late_lane();
    const auto kind = tile < item.tiles.end ? plan_.classify(item.keys.mask_slice, item.block, tile)
                                            : mask::TileClass::kEmpty;
    live_ = hw::ballot(kind != mask::TileClass::kEmpty);
    partial_ = hw::ballot(kind != mask::TileClass::kWhole);
  }

  const mask::Plan& plan_;
  const SharedItem<ForwardItem>& item_;
  int passed_ = 0;  // tiles
  std::uint32_t live_ = 0;
  std::uint32_t partial_ = 0;
};

enum class Half : std::uint8_t { kKeys, kValues };

// Where the kernel's work items, keys and values come from: a plan, and dense tensors.
template <class Element, ForwardShape kShape>
struct DenseSource {
  using Params = ForwardParams;
  using Item = ForwardItem;
  using Steps = LiveTiles<kShape.keys>;
  static constexpr const char* kName = "sm80_attention_forward";
  static constexpr bool kTrains = true;

  // Of a partial tile.
  class Bits {
   public:
    TS_DEVICE void fetch(const Params& params, const Item& item, int first_key) {
      bits_.fetch(params.plan, item.keys.mask_slice, first_key);
    }

    // Returns the HiddenScores of the warp's slabs, as a function of their number.
    [[nodiscard]] TS_DEVICE auto make(const Params& params, const Item& item, int first_slab,
                                      int first_key) const {
      const SlabPair rows(params.plan, item.rows, first_slab / 2);
      return [held = bits_.make(params.plan, item.keys, rows, first_key)](int slab) {
        return HiddenScores<kShape.keys>::of_patches(held, slab);
      };
    }

   private:
    WarpBits<kShape.keys> bits_;
  };

  // What only the device knows of the schedule.
  class Tickets {
   public:
    TS_DEVICE explicit Tickets(const Params& params)
        : params_(params), order_(params.schedule.order(params.plan)) {}

    [[nodiscard]] TS_DEVICE int count() const { return order_.tickets; }

    // By a whole warp.
    [[nodiscard]] TS_DEVICE Item item(int ticket) const {
      ForwardSchedule::Stretch stretch{};
      return params_.schedule.item(params_.plan, order_, ticket, stretch);
    }

   private:
    const Params& params_;
    ForwardSchedule::Order order_;
  };

  static TS_DEVICE int first_key(const Item& item) { return item.first_key; }

  // Commits one group of copies.
  template <class Tile>
  static TS_DEVICE void copy(const Params& params, const Item& item, Half half, Tile& tile,
                             int first_key, hw::Site site = {}) {
    using Copy = Copier<Element, kShape.warps * hw::kWarpSize>;
    const Operand& operand = half == Half::kKeys ? params.k : params.v;
    const Extents& size = params.results.size;
    Copy().copy_tile(tile, Copy().origin(operand, item.rows.batch, item.keys.kv_head),
                     operand.row_stride, first_key, item.keys.key_end,
                     half == Half::kKeys ? size.head_dim : size.value_dim, site);
    hw::commit_copies(site);
  }

  // After the thread has waited for its copies.
  template <class Tile>
  static TS_DEVICE void complete(const Params& /*params*/, Half /*half*/, Tile& /*tile*/) {}

  static TS_DEVICE const ScoreScale& scale(const Params& params, const SharedItem<Item>& /*item*/) {
    return params.scale;
  }

  static TS_DEVICE KeyPart part(const Params& params, const Item& item) {
    return KeyPart::of(item.rows.split, params.results.splits, item.splits);
  }

  // Of the output.
  static TS_DEVICE float gain(const SharedItem<Item>& /*item*/) { return 1; }
};

template <class Element, ForwardShape kShape,
          template <class, ForwardShape> class SourceOf = DenseSource>
class ForwardKernel {
  using Source = SourceOf<Element, kShape>;
  using Item = typename Source::Item;
  static constexpr int kKeys = kShape.keys;
  static constexpr int kSlabs = kShape.slabs;
  static constexpr int kRows = kShape.rows();
  using SumPair = hw::Vector<float, 2>;  // over a thread's columns of its two rows
  static_assert(kSlabs <= 2, "a warp makes the mask's bits for 32 rows");
  static_assert(!kShape.modifies || (kSlabs == 1 && kShape.early_keys == kKeys));

 public:
  using Params = typename Source::Params;
  static constexpr int kThreads = kShape.warps * hw::kWarpSize;
  static constexpr int kBlocksPerMultiprocessor = kShape.blocks;
  static constexpr const char* kName = Source::kName;

  // One stage of each: keys arrive during the product with the values, and values during the other.
  struct SharedMemory {
    hw::Tile<Element, kRows, kShape.head_dim> queries;
    hw::Tile<Element, kKeys, kShape.value_dim> values;
    union {
      hw::Tile<Element, kKeys, kShape.head_dim> keys;
      hw::Tile<Element, kWarpRows, kStagedColumns> staging[kShape.warps];
    };
    SharedItem<Item> item;
    // Only training needs them, and the main loop has no registers to spare.
    hw::Shared<SumPair> rounded_sums[kSlabs][kThreads];
  };
  static_assert(sizeof(SharedMemory) <= hw::kPortableSharedBytes);

  static TS_DEVICE void run(const Params& params, SharedMemory& shared) {
    hw::name_role("math");
    // There is a block for each ticket, unless the mask has many sequences.
    for (int ticket = hw::block_index();; ticket += hw::block_count()) {
      const typename Source::Tickets tickets{params};
      if (ticket >= tickets.count()) return;
      if (ticket != hw::block_index()) hw::sync_block();
      if (warp() == 0) {
        const Item item = tickets.item(ticket);
        if (hw::lane_index() == 0) shared.item.store(item);
      }
      hw::sync_block();
      ForwardKernel(params, shared).attend();
    }
  }

 private:
  using Copy = Copier<Element, kThreads>;
  using Bits = typename Source::Bits;
  using Scores = Sums<kSlabs, kKeys>;
  using Exponents = hw::Array<Exponent, kSlabs>;
  using Weights = hw::Array<Fragments<Element, kKeys>, kSlabs>;

  TS_DEVICE ForwardKernel(const Params& params, SharedMemory& shared)
      : params_(params), shared_(shared) {}

  static TS_DEVICE int warp() { return static_cast<int>(own_index() / hw::kWarpSize); }
  static TS_DEVICE int first_slab() { return warp() * kSlabs; }

  [[nodiscard]] TS_DEVICE hw::SharedAddress rounded_sums(int slab) const {
    return hw::address_of(shared_.rounded_sums[slab][own_index()]);
  }

  [[nodiscard]] TS_DEVICE RowPairs pairs(KeyStep step) const {
    const mask::HeadPacking& packing = params_.results.packing;
    return pairs_of(Slab::of(shared_.item.load().rows, packing, first_slab()), packing,
                    step.first_key, late_lane());
  }

  TS_DEVICE void attend() {
    const Item item = shared_.item.load();
    TS_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) hw::store_shared(rounded_sums(slab), SumPair{});
    copy_queries(item.rows);
    Source::copy(params_, shared_.item.load(), Half::kKeys, shared_.keys, Source::first_key(item));
    typename Source::Steps steps(params_, shared_.item);

    for (KeyStep step = steps.first(); step.first_key >= 0;) {
      const KeyStep next = steps.next();
      Bits bits;
      if (step.partial) bits.fetch(params_, shared_.item.load(), step.first_key);

      // The keys are here, and all warps are done with the last values.
      hw::wait_copies<0>();
      Source::complete(params_, Half::kKeys, shared_.keys);
      hw::sync_block();
      Source::copy(params_, shared_.item.load(), Half::kValues, shared_.values, step.first_key);
      Scores scores = score();
      if constexpr (kShape.modifies) params_.modifier.template add<Element>(scores[0], pairs(step));
      if (step.partial) hide(scores, bits, step.first_key);
      const Exponents exponents = follow_maxima(scores);
      Weights weights;
      exponentiate<0, kShape.early_keys>(scores, exponents, weights);
      if constexpr (kShape.modifies) {
        if (params_.modifier.dropout.drops())
          drop_weights(params_.modifier.draws(pairs(step)), params_.modifier.dropout, scores[0]);
        round_to_fragments(scores[0], weights[0]);
      }

      // The values are here, and all warps are done with the keys.
      hw::wait_copies<0>();
      Source::complete(params_, Half::kValues, shared_.values);
      hw::sync_block();
      if (next.first_key >= 0)
        Source::copy(params_, shared_.item.load(), Half::kKeys, shared_.keys, next.first_key);
      exponentiate<kShape.early_keys, kKeys>(scores, exponents, weights);
      if (Source::kTrains && params_.results.residual != nullptr) {
        TS_UNROLL
        for (int slab = 0; slab < kSlabs; ++slab) add_rounded(rounded_sums(slab), weights[slab]);
      }
      add_values(weights);
      step = next;
    }
    store_results();
  }

  TS_DEVICE void copy_queries(const ItemRows& rows) {
    const Copy copy;
    const mask::HeadPacking& packing = params_.results.packing;
    TS_UNROLL
    for (int top = 0; top < kRows; top += Copy::kRowsAtOnce) {
      const Slab slab = Slab::of(rows, packing, (top + copy.row()) / kWarpRows);
      const auto [query, head] = packing.within_slab((top + copy.row()) % kWarpRows);
      const int row = slab.queries.begin + query;
      copy.copy_row(
          shared_.queries, top,
          params_.q.template row<Element>(slab.batch, row, slab.head + head) + copy.column(),
          row < slab.queries.end, params_.results.size.head_dim);
    }
  }

  // Q K^T, capped.
  TS_DEVICE Scores score() {
    Scores scores{};
    multiply_add<kShape.head_dim>(
        scores,
        [&](int slab, int k) {
          return load_.left(shared_.queries, (first_slab() + slab) * kWarpRows, k);
        },
        [&](int k, int key) { return load_.right_transposed(shared_.keys, key, k); });
    const ScoreScale& scale = Source::scale(params_, shared_.item);
    if (scale.capped) {
      TS_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) scale.cap(scores[slab]);
    }
    return scores;
  }

  TS_DEVICE void hide(Scores& scores, const Bits& bits, int first_key) const {
    const Item item = shared_.item.load();
    const auto hidden_in = bits.make(params_, item, first_slab(), first_key);
    TS_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      hidden_in(first_slab() + slab).for_each([&](int i, std::uint32_t is_hidden) {
        if (is_hidden != 0) scores[slab][i] = -kInfinity;
      });
    }
  }

  TS_DEVICE Exponents follow_maxima(Scores& scores) {
    Exponents exponents;
    TS_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      RowPair correction{};
      const float factor = kShape.modifies ? params_.modifier.to_exponent()
                                           : Source::scale(params_, shared_.item).to_exponent;
      exponents[slab] = {{factor, factor}};
      RowPair maxima = row_maxima(scores[slab]);
      if constexpr (kShape.modifies) {
        largest_.follow(maxima);
        if (params_.modifier.has_bias()) squeeze_lowest_logits(scores[slab], maxima);
      }
      if (softmax_[slab].follow_maximum(scores[slab], maxima, exponents[slab],
                                        weight_range_of<Element>(), correction)) {
        scale_rows(output_[slab], correction);
        const auto sums = hw::load_shared<SumPair>(rounded_sums(slab));
        hw::store_shared(rounded_sums(slab),
                         SumPair{sums[0] * correction[0], sums[1] * correction[1]});
      }
    }
    return exponents;
  }

  template <int kBegin, int kEnd>
  TS_DEVICE void exponentiate(Scores& scores, const Exponents& exponents, Weights& weights) {
    TS_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      softmax_[slab].template exponentiate<kBegin, kEnd>(scores[slab], exponents[slab]);
      // Under modifiers, dropout comes before the rounding.
      TS_UNROLL
      for (int i = kBegin / 2; i < kEnd / 2 && !kShape.modifies; i += 2) {
        weights[slab][i / 8][i / 2 % 4] =
            hw::opaque(hw::pack<Element>(scores[slab][i], scores[slab][i + 1]));
      }
    }
  }

  // output += weights V
  TS_DEVICE void add_values(const Weights& weights) {
    multiply_add<kKeys>(
        output_, [&](int slab, int key) { return weights[slab][key / kProductDepth]; },
        [&](int key, int column) { return load_.right(shared_.values, key, column); });
  }

  // The residual needs the sums of the weights as they were rounded.
  static TS_DEVICE void add_rounded(hw::SharedAddress at,
                                    const Fragments<Element, kKeys>& weights) {
    auto sums = hw::load_shared<SumPair>(at);
    TS_UNROLL
    for (int word = 0; word < kKeys / 4; ++word) {
      const auto pair = hw::unpack<Element>(weights[word / 4][word % 4]);
      sums[word % 2] += pair[0] + pair[1];
    }
    hw::store_shared(at, sums);
  }

  TS_DEVICE void store_results() {
    const RowResults& results = params_.results;
    const ItemRows rows = shared_.item.load().rows;
    TS_UNROLL
    for (int index = 0; index < kSlabs; ++index) {
      const Slab slab = Slab::of(rows, results.packing, first_slab() + index);
      OnlineSoftmax::Totals totals = softmax_[index].finish(results.sinks_of(slab));
      totals.amplify(Source::gain(shared_.item));
      const SlabPlace place = results.place_of(slab, Source::part(params_, shared_.item.load()));
      results.store_totals(place, totals);
      if (kShape.modifies && params_.row_maxima != nullptr)
        results.store_numbers(slab, params_.row_maxima,
                              largest_.of_quad(params_.modifier.to_logit()));
      const Dropout dropout = kShape.modifies ? params_.modifier.dropout : Dropout{};
      const auto own = hw::load_shared<SumPair>(rounded_sums(index));
      const RowPair rounded{quad_sum(own[0]), quad_sum(own[1])};
      if (place.part.is_split()) {
        results.store_partial<kShape.value_dim>(place, output_[index], rounded);
        continue;
      }
      if (Source::kTrains && results.residual != nullptr) {
        results.store_residual<Element, kShape.value_dim>(
            place, output_[index], residual_factors(totals, rounded, dropout));
      }
      store_rows<Element, Staged::kByWords>(
          output_[index], output_factors(totals, dropout), shared_.staging[warp()],
          {params_.out.template row<Element>(slab.batch, slab.queries.begin, slab.head),
           params_.out.row_stride, slab.queries.size(), results.size.value_dim, results.packing,
           params_.out.head_stride});
    }
  }

  const Params& params_;
  SharedMemory& shared_;
  SquareLoader load_{hw::lane_index()};
  hw::Array<OnlineSoftmax, kSlabs> softmax_;
  LargestScores largest_;
  Sums<kSlabs, kShape.value_dim> output_{};
};

template <class Element, ForwardShape kShape>
void launch_forward(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
                    Stream stream) {
  const ForwardSchedule schedule(problem, plan);
  const ScoreScale scale = ScoreScale::forward(problem);
  const ForwardParams params{
      .q = problem.q,
      .k = problem.k,
      .v = problem.v,
      .out = problem.out,
      .plan = plan,
      .schedule = schedule,
      .results = RowResults::of(problem, plan.tiling, schedule.splits(), workspace),
      .scale = scale,
      .modifier = {problem, scale},
      .row_maxima = problem.row_maxima};
  const int blocks = std::min(schedule.most_tickets(), 2 * schedule.usual_tickets());
  hw::launch<ForwardKernel<Element, kShape>>(blocks, params, stream);
  launch_merge<Element, /*kStartsEarly=*/false>(params.results, problem.out, plan.has_mask(),
                                                stream);
  launch_max_logit(problem, stream);
}

}  // namespace tilesieve::attn::sm80
