// The attention kernels and the planner, reached only as the dispatcher reaches them.
#include <algorithm>
#include <array>
#include <cstring>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "attention/problem.hpp"
#include "attention/quantize/room.hpp"
#include "attention/schedule/forward.cuh"
#include "hw/sim/fault.hpp"
#include "lab/check/kernel_under_test.hpp"
#include "mask/planner.hpp"

namespace tilesieve::lab {
namespace {

using attn::Extents;
using hw::sim::text;
using mask::kFar;

enum class Pattern : std::uint8_t {
  kFull,
  kCausal,
  kSpeckled,   // every tile is partial
  kDocuments,  // whole, partial and empty tiles; rows that see nothing; keys that nothing sees
  kCells,      // bitmaps; live tiles with empty ones between them
};

// A pipeline is as deep as a work item has steps: key tiles forward, and row blocks backward.
struct Workload {
  const char* name;
  int items;  // a head
  int steps;
  Pattern pattern = Pattern::kFull;
  int heads = 1;
  int kv_heads = 1;
  bool ragged = false;    // the last tiles are short, and so are the head dims
  bool extras = false;    // sinks, a soft cap, and a gradient for lse
  bool decoding = false;  // a few queries, so that forward splits keys
  bool residual = false;  // of a forward call
  bool invariant = false;
  bool peaked = false;  // most steps shift some row, and so undo their speculation
};

constexpr std::array kWorkloads = {
    Workload{.name = "1-tile", .items = 1, .steps = 1, .ragged = true},
    Workload{.name = "2-tiles", .items = 1, .steps = 2},
    Workload{.name = "3-tiles", .items = 1, .steps = 3, .pattern = Pattern::kSpeckled},
    Workload{.name = "3-by-3", .items = 3, .steps = 3},
    Workload{.name = "peaked", .items = 1, .steps = 4, .peaked = true},
    Workload{.name = "short-items", .items = 5, .steps = 1, .heads = 2, .kv_heads = 2},
    Workload{"causal", 3, 3, Pattern::kCausal, 2, 1, true, true, false, true},
    Workload{
        .name = "decoding", .items = 1, .steps = 7, .heads = 3, .decoding = true, .residual = true},
    Workload{.name = "uneven",
             .items = 1,
             .steps = 12,
             .pattern = Pattern::kDocuments,
             .decoding = true},
    Workload{.name = "segments", .items = 1, .steps = 17, .decoding = true, .invariant = true},
    Workload{.name = "packed", .items = 1, .steps = 1, .heads = 4, .decoding = true},
    Workload{.name = "documents", .items = 6, .steps = 6, .pattern = Pattern::kDocuments},
    Workload{.name = "grouped",
             .items = 3,
             .steps = 8,
             .pattern = Pattern::kDocuments,
             .heads = 3,
             .residual = true},
    Workload{.name = "bitmaps", .items = 4, .steps = 4, .pattern = Pattern::kCells, .ragged = true},
    Workload{.name = "25-tiles", .items = 1, .steps = 25, .pattern = Pattern::kSpeckled},
};

// The kernels with score modifiers share their pipelines with the others, and so take only these.
constexpr std::array<std::string_view, 4> kModifiedWorkloads{"1-tile", "3-tiles", "causal",
                                                             "decoding"};

// The score modifiers of a call, as bits.
enum Modifier : std::uint8_t { kBias = 1, kAlibi = 2, kDropout = 4, kMaxLogit = 8, kAll = 15 };

// The forward tiles that only some calls get.
enum class Tiles : std::uint8_t { kUsual, kTall, kLow, kOneCell };

struct Variant {
  DType dtype;
  int head_dim;
  int value_dim;
  Precision precision = Precision::kNative;
  const attn::Engine& (*engine)() = attn::sm90_engine;
  Tiles tiles = Tiles::kUsual;
  std::uint8_t modifiers = 0;
  const char* suffix = "";  // of its name
};

attn::Masking::Form form_of(Pattern pattern) {
  if (pattern == Pattern::kFull || pattern == Pattern::kCausal) return attn::Masking::kBand;
  return pattern == Pattern::kCells ? attn::Masking::kCells : attn::Masking::kIntervals;
}

mask::HiddenRows hidden_rows(Pattern pattern, int key, int q_len, int kv_len) {
  if (pattern == Pattern::kSpeckled) return {{0, key % 7 == 0 ? kFar : 0}, {0, 0}};
  // Four documents, in twelfths of each length. The third hides from itself.
  constexpr std::array kEnds = {0, 5, 6, 10, 12};
  std::size_t document = 0;
  while (std::int64_t{key} * 12 >= std::int64_t{kEnds[document + 1]} * kv_len) ++document;
  if (document == 2) return {{0, kFar}, {0, 0}};
  return {{0, kEnds[document] * q_len / 12}, {kEnds[document + 1] * q_len / 12, kFar}};
}

mask::Cells make_cells(Tensors& tensors, int q_len, int kv_len) {
  constexpr int kStriped = mask::kUniformBitmaps;
  auto* bitmaps = tensors.input<mask::Bitmap>("the bitmaps", kStriped + 1);
  std::memset(&bitmaps[mask::kAllHidden], 0xFF, sizeof(mask::Bitmap));
  std::memset(&bitmaps[kStriped], 0x35, sizeof(mask::Bitmap));
  const int across = ceil_div(kv_len, mask::kCellSide);
  const int down = ceil_div(q_len, mask::kCellSide);
  auto* grid = tensors.input<int>("the cells", std::size_t{1} * across * down);
  constexpr std::array kCycle = {kStriped, mask::kAllHidden, mask::kAllVisible, mask::kAllHidden};
  for (int cell = 0; cell < across * down; ++cell) {
    grid[cell] = kCycle[(cell / down / 2 + cell % down / 2) % kCycle.size()];
  }
  return {grid, bitmaps, across, down};
}

mask::Plan make_plan(Tensors& tensors, Pattern pattern, int q_len, int kv_len,
                     const mask::Tiling& tiling, int most_sequences = kFar) {
  mask::Plan outline{
      .q_len = q_len, .kv_len = kv_len, .tiling = tiling, .most_sequences = most_sequences};
  if (pattern == Pattern::kCausal) outline.band.min_lag = q_len - kv_len;
  if (form_of(pattern) == attn::Masking::kBand) return outline;
  if (pattern == Pattern::kCells) {
    outline.cells = make_cells(tensors, q_len, kv_len);
  } else {
    auto* hidden = tensors.input<mask::HiddenRows>("the mask", kv_len);
    for (int key = 0; key < kv_len; ++key) hidden[key] = hidden_rows(pattern, key, q_len, kv_len);
    outline.hidden = hidden;
  }
  return mask::plan_on_gpu(outline, tensors.scratch("the plan", mask::plan_bytes(outline)),
                           nullptr);
}

// Makes the tensors of one call. Only the size of its scores steers any synchronisation.
class Call {
 public:
  Call(Tensors& tensors, const Variant& variant, const Workload& workload)
      : engine_(variant.engine()), tensors_(tensors), variant_(variant), workload_(workload) {
    const int trimmed = workload.ragged ? 8 : 0;
    call_.dtype = variant.dtype;
    const int heads = variant.tiles == Tiles::kTall ? 4 * workload.heads : workload.heads;
    call_.size = {1,
                  workload.decoding ? 3 : attn::kFewQueries + 1,
                  1,
                  heads,
                  workload.kv_heads,
                  variant.head_dim - trimmed,
                  variant.value_dim - trimmed};
    call_.precision = variant.precision;
    call_.masking.form = form_of(workload.pattern);
    call_.masking.scattered = variant.tiles == Tiles::kOneCell;
    call_.masking.is_causal = variant.tiles != Tiles::kTall;
    if (variant.tiles == Tiles::kTall || variant.tiles == Tiles::kLow)
      call_.masking.form = attn::Masking::kIntervals;
    if (variant.tiles == Tiles::kLow) call_.masking.sequences = kFar;
    call_.batch_invariant = workload.invariant;
    call_.scale = workload.peaked ? 2.0F : 0.1F;
    call_.softcap = workload.extras ? 30.0F : 0.0F;
    // The first choice of a tile must see one modifier, and the rest wait for the lengths.
    if (has(kAlibi)) call_.modifiers.alibi.slopes = input_floats("the slopes", heads);
    if (has(kDropout)) call_.modifiers.dropout = attn::Dropout::of(0.1);
  }

  void forward() {
    const mask::TileShape tile = engine_.forward_tiling(call_).tile;
    // The keys of a lone row block would be split, and its pipeline would lose its depth.
    const int row_blocks = workload_.steps > 1 ? max_of(workload_.items, 2) : workload_.items;
    // These tiles serve only calls of many queries, and have twice the blocks to fill.
    const bool shares_sm = variant_.tiles == Tiles::kOneCell || variant_.tiles == Tiles::kLow;
    add_inputs(tile, row_blocks * (shares_sm ? 3 : 1), workload_.steps);
    const Extents& size = call_.size;
    const mask::Plan plan = make_plan(
        tensors_, workload_.pattern, size.q_len, size.kv_len, engine_.forward_tiling(call_),
        call_.precision == Precision::kNative ? kFar : attn::eight_bit::Room::of(call_).sequences);
    if (workload_.residual && call_.precision == Precision::kNative &&
        size.head_dim <= attn::kMostWideChannels) {
      call_.residual =
          static_cast<std::uint8_t*>(tensors_.output("the residual", residual_bytes()));
    }
    call_.out = output("out", size.q_len, size.heads, size.value_dim);
    call_.lse = output_floats("lse", size.heads * size.q_len);
    if (has(kMaxLogit)) {
      call_.max_logit = output_floats("max_logit", size.heads);
      call_.row_maxima = static_cast<float*>(
          tensors_.scratch("the rows' maxima", sizeof(float) * size.heads * size.q_len));
    }
    engine_.forward(call_, plan,
                    tensors_.scratch("the workspace", engine_.forward_workspace(call_)), nullptr);
  }

  void backward() {
    add_inputs(engine_.backward_tiling({call_}).tile, workload_.steps, workload_.items);
    // The longer of these lengths get taller tiles at head dim 64.
    const mask::Tiling tiling = engine_.backward_tiling({call_});
    const Extents& size = call_.size;
    const mask::Plan plan = make_plan(tensors_, workload_.pattern, size.q_len, size.kv_len, tiling);
    call_.residual = tensors_.input<std::uint8_t>("the residual", residual_bytes());
    call_.out = input("out", size.q_len, size.heads, size.value_dim);
    call_.lse = input_floats("lse", size.heads * size.q_len);
    attn::Strided d_bias = call_.modifiers.bias;
    if (call_.modifiers.has_bias()) {
      d_bias.data = tensors_.output("d_bias", sizeof(BFloat16) * size.q_len * size.kv_len);
      call_.lse[0] = -2 * attn::kHugeLse;
    }
    const attn::BackwardProblem problem{
        .forward = call_,
        .d_out = input("d_out", size.q_len, size.heads, size.value_dim),
        .d_q = output("d_q", size.q_len, size.heads, size.head_dim),
        .d_k = output("d_k", size.kv_len, size.kv_heads, size.head_dim),
        .d_v = output("d_v", size.kv_len, size.kv_heads, size.value_dim),
        .d_lse = workload_.extras ? input_floats("d_lse", size.heads * size.q_len) : nullptr,
        .d_sinks = workload_.extras ? output_floats("d_sinks", size.heads) : nullptr,
        .d_bias = d_bias,
    };
    engine_.backward(problem, plan,
                     tensors_.scratch("the workspace", engine_.backward_workspace(problem)),
                     nullptr);
  }

 private:
  [[nodiscard]] bool has(Modifier modifier) const {
    // With these, a call would not split its keys.
    if (workload_.decoding && (modifier == kDropout || modifier == kMaxLogit)) return false;
    return (variant_.modifiers & modifier) != 0;
  }

  [[nodiscard]] std::size_t residual_bytes() const {
    return std::size_t{1} * call_.size.q_len * call_.size.heads * call_.size.value_dim;
  }

  void add_inputs(mask::TileShape tile, int row_blocks, int key_tiles) {
    Extents& size = call_.size;
    size.q_len = row_blocks * tile.rows - (workload_.ragged ? tile.rows / 2 + 5 : 0);
    if (workload_.decoding) size.q_len = 3;
    size.kv_len = key_tiles * tile.keys - (workload_.ragged ? 19 : 0);
    call_.q = input("q", size.q_len, size.heads, size.head_dim);
    call_.k = input("k", size.kv_len, size.kv_heads, size.head_dim);
    call_.v = input("v", size.kv_len, size.kv_heads, size.value_dim);
    if (workload_.extras) call_.sinks = input_floats("sinks", size.heads);
    if (has(kBias)) add_bias();
  }

  void add_bias() {
    const Extents& size = call_.size;
    call_.modifiers.bias = {tensors_.gaussian("the bias", call_.dtype, size.q_len * size.kv_len),
                            call_.dtype,
                            {1, 1, size.q_len, size.kv_len},
                            {0, 0, size.kv_len, 1}};
    call_.modifiers.bias_in_pairs = size.kv_len % 2 == 0;
  }

  static attn::Operand laid_out(std::int64_t rows, std::int64_t heads, int channels) {
    return {nullptr, rows * heads * channels, heads * channels, channels};
  }

  attn::Operand input(const char* name, int rows, int heads, int channels) {
    attn::Operand operand = laid_out(rows, heads, channels);
    operand.data = tensors_.gaussian(name, call_.dtype, operand.batch_stride);
    return operand;
  }

  attn::Operand output(const char* name, int rows, int heads, int channels) {
    attn::Operand operand = laid_out(rows, heads, channels);
    operand.data = tensors_.output(name, operand.batch_stride * sizeof(BFloat16));
    return operand;
  }

  float* input_floats(const char* name, int count) {
    return static_cast<float*>(tensors_.gaussian(name, DType::kFloat32, count));
  }

  float* output_floats(const char* name, int count) {
    return static_cast<float*>(tensors_.output(name, count * sizeof(float)));
  }

  const attn::Engine& engine_;
  Tensors& tensors_;
  const Variant& variant_;
  const Workload& workload_;
  attn::ForwardProblem call_;
};

KernelUnderTest attention_under_test(const char* kernel, void (Call::*pass)(),
                                     const Variant& variant) {
  const bool is_bfloat16 = variant.dtype == DType::kBFloat16;
  KernelUnderTest tested{.name = text(kernel, is_bfloat16 ? "/bf16/" : "/fp16/", variant.head_dim,
                                      'x', variant.value_dim, variant.suffix),
                         .distinct = is_bfloat16};
  for (const Workload& workload : kWorkloads) {
    if ((variant.tiles == Tiles::kTall || variant.tiles == Tiles::kLow) &&
        (workload.decoding || workload.pattern == Pattern::kCells))
      continue;
    const bool is_native_forward =
        pass == &Call::forward && variant.precision == Precision::kNative;
    if ((workload.invariant || workload.peaked) && !is_native_forward) continue;
    if (variant.tiles == Tiles::kOneCell && (workload.decoding || workload.heads > 1)) continue;
    if (variant.modifiers != 0 && std::ranges::count(kModifiedWorkloads, workload.name) == 0)
      continue;
    tested.cases.push_back({workload.name, [=, &workload](Tensors& tensors) {
                              (Call(tensors, variant, workload).*pass)();
                            }});
  }
  return tested;
}

KernelUnderTest planner_under_test() {
  KernelUnderTest tested{.name = "planner"};
  for (const int length : {100, 5000, 70000}) {
    tested.cases.push_back({text(length, "-tokens"), [length](Tensors& tensors) {
                              make_plan(tensors, Pattern::kDocuments, length, length,
                                        {{64, 128}, {}, mask::Axis::kKeys});
                            }});
  }
  tested.cases.push_back({"bitmaps", [](Tensors& tensors) {
                            make_plan(tensors, Pattern::kCells, 2500, 5000, {{48, 128}});
                          }});
  return tested;
}

void add_modified_kernels(std::vector<KernelUnderTest>& all) {
  const auto add = [&](const char* kernel, void (Call::*pass)(), auto* engine, int head_dim,
                       int value_dim) {
    all.push_back(attention_under_test(kernel, pass,
                                       {.dtype = DType::kBFloat16,
                                        .head_dim = head_dim,
                                        .value_dim = value_dim,
                                        .engine = engine,
                                        .modifiers = kAll,
                                        .suffix = "/modified"}));
    all.back().distinct = head_dim == attn::kMostWideChannels;
  };
  for (const int dim : {64, 128, 256}) {
    add("forward", &Call::forward, attn::sm90_engine, dim, dim);
    add("backward", &Call::backward, attn::sm90_engine, dim, dim);
  }
  for (const int dim : {128, 256}) {
    add("sm80_forward", &Call::forward, attn::sm80_engine, dim, dim);
    add("sm80_backward", &Call::backward, attn::sm80_engine, dim, dim);
  }
  for (const auto& [head_dim, value_dim] : {std::pair{192, 128}, {512, 512}, {576, 512}}) {
    add("forward", &Call::forward, attn::sm90_engine, head_dim, value_dim);
  }
  for (const auto& [suffix, dim, modifier] : {std::tuple{"/bias", 64, kBias},
                                              {"/dropout", 64, kDropout},
                                              {"/alibi", 128, kAlibi},
                                              {"/max_logit", 128, kMaxLogit}}) {
    all.push_back(attention_under_test("forward", &Call::forward,
                                       {.dtype = DType::kBFloat16,
                                        .head_dim = dim,
                                        .value_dim = dim,
                                        .modifiers = modifier,
                                        .suffix = suffix}));
    all.back().distinct = modifier == kBias;
  }
  // Hopper runs that kernel's source for wide heads.
  add("sm80_backward", &Call::backward, attn::sm90_engine, 512, 512);
}

const RegisterKernels kAttention([] {
  std::vector<KernelUnderTest> all = {planner_under_test()};
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (const auto& [head_dim, value_dim] :
         {std::pair{64, 64}, {128, 128}, {192, 128}, {256, 256}}) {
      all.push_back(attention_under_test("forward", &Call::forward, {dtype, head_dim, value_dim}));
      all.push_back(
          attention_under_test("backward", &Call::backward, {dtype, head_dim, value_dim}));
      const Variant sm80{dtype, head_dim, value_dim, Precision::kNative, attn::sm80_engine};
      all.push_back(attention_under_test("sm80_forward", &Call::forward, sm80));
      all.push_back(attention_under_test("sm80_backward", &Call::backward, sm80));
    }
    for (const int dim : {80, 96}) {
      all.push_back(attention_under_test("forward", &Call::forward, {dtype, dim, dim}));
      all.back().distinct = false;
      all.push_back(attention_under_test("backward", &Call::backward, {dtype, dim, dim}));
      all.back().distinct = false;
    }
    for (const int dim : {64, 80}) {
      all.push_back(attention_under_test(
          "tall_forward", &Call::forward,
          {.dtype = dtype, .head_dim = dim, .value_dim = dim, .tiles = Tiles::kTall}));
      all.back().distinct &= dim == 64;
    }
    all.push_back(attention_under_test(
        "forward", &Call::forward,
        {.dtype = dtype, .head_dim = 64, .value_dim = 64, .tiles = Tiles::kLow, .suffix = "/low"}));
    for (const int dim : {64, 128}) {
      all.push_back(attention_under_test(
          "one_cell_forward", &Call::forward,
          {.dtype = dtype, .head_dim = dim, .value_dim = dim, .tiles = Tiles::kOneCell}));
      all.back().distinct &= dim == 128;
    }
  }
  for (const auto& [kernel, precision] :
       {std::pair{"int8", Precision::kInt8}, {"int8_fp8", Precision::kInt8Fp8}}) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
      for (const int dim : {64, 128, 256}) {
        all.push_back(attention_under_test(kernel, &Call::forward, {dtype, dim, dim, precision}));
        all.back().distinct &= dim > 64;
      }
    }
  }
  add_modified_kernels(all);
  return all;
});

}  // namespace
}  // namespace tilesieve::lab
