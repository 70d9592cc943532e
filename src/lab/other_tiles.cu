#include <array>
#include <cmath>
#include <optional>

#include "attention/sm90/forward/kernel.cuh"
#include "attention/sm90/variants.cuh"
#include "lab/other_tiles.hpp"

namespace tilesieve::lab {
namespace {

using attn::ForwardProblem;
using attn::sm90::ForwardShape;

struct Choice {
  int head_dim;
  mask::TileShape tile;
  void (*launch)(const ForwardProblem&, const mask::Plan&, void*, Stream,
                 const attn::eight_bit::Quantized&);
};

template <ForwardShape kShape>
constexpr Choice kChoice{kShape.head_dim,
                         {kShape.rows(), kShape.keys},
                         attn::sm90::launch_forward<attn::sm90::Forward<Float16, kShape>>};

constexpr ForwardShape at_128(int keys, int math_groups) {
  return {.head_dim = 128,
          .value_dim = 128,
          .keys = keys,
          .math_groups = math_groups,
          .query_stages = 1,
          .key_stages = math_groups == 2 ? 3 : 2,
          .support_registers = math_groups == 2 ? 56 : 32,
          .queries_in_registers = math_groups == 2};
}

constexpr std::array kChoices{kChoice<attn::sm90::kForwardShapes[0]>,
                              kChoice<attn::sm90::kTallShape>, kChoice<at_128(96, 2)>,
                              kChoice<at_128(64, 2)>, kChoice<at_128(64, 3)>};

// None if the `usual` tile is as near as any.
std::optional<Choice> choose(const ForwardProblem& problem, mask::TileShape usual,
                             mask::TileShape wanted) {
  const auto distance = [&](mask::TileShape tile) {
    const auto apart = [](double side, double wish) {
      return wish == 0 ? 0 : std::abs(std::log(side / wish));
    };
    return apart(tile.rows, wanted.rows) + apart(tile.keys, wanted.keys);
  };
  std::optional<Choice> best;
  if (problem.dtype != DType::kFloat16 || problem.precision != Precision::kNative ||
      problem.residual != nullptr || attn::sm90::needs_modified_shape(problem)) {
    return best;
  }
  const int channels = attn::in_panels(max_of(problem.size.head_dim, problem.size.value_dim));
  for (const Choice& choice : kChoices) {
    if (choice.head_dim == channels && distance(choice.tile) < distance(best ? best->tile : usual))
      best = choice;
  }
  return best;
}

}  // namespace

mask::Tiling NearestTile::forward_tiling(const ForwardProblem& problem) const {
  const mask::Tiling usual = usual_.forward_tiling(problem);
  const std::optional<Choice> choice = choose(problem, usual.tile, wanted_);
  return choice ? attn::forward_tiling_of(problem, choice->tile) : usual;
}

std::size_t NearestTile::forward_workspace(const ForwardProblem& problem) const {
  return max_of(usual_.forward_workspace(problem),
                attn::RowResults::workspace_bytes(
                    problem.size, attn::splits_of(problem, forward_tiling(problem))));
}

void NearestTile::forward(const ForwardProblem& problem, const mask::Plan& plan, void* workspace,
                          Stream stream) const {
  if (const auto choice = choose(problem, usual_.forward_tiling(problem).tile, wanted_)) {
    choice->launch(problem, plan, workspace, stream, {});
  } else {
    usual_.forward(problem, plan, workspace, stream);
  }
}

}  // namespace tilesieve::lab
