// Runs row_sums.cuh on the simulator: the racy form, or with `--fixed` the right one.
#include <cstdint>
#include <iostream>
#include <string_view>
#include <vector>

#include "hw/sim/fault.hpp"
#include "hw/sim/session.hpp"
#include "row_sums.cuh"

namespace hw = tilesieve::hw;

template <class Kernel>
void simulate(int rows, std::uint64_t seed) {
  const std::vector<float> matrix(std::size_t{32} * rows, 1.0F);
  std::vector<float> sums(32);
  hw::sim::Session session({.seed = seed});
  session.declare("matrix", matrix.data(), matrix.size() * sizeof(float),
                  hw::sim::Contents::kInput);
  session.declare("sums", sums.data(), sums.size() * sizeof(float), hw::sim::Contents::kUnwritten);
  hw::launch<Kernel>(1, {matrix.data(), rows, sums.data()}, nullptr);
}

int main(int argc, char** argv) {
  const bool fixed = argc > 1 && std::string_view(argv[1]) == "--fixed";
  const auto run = fixed ? simulate<example::RowSums<false>> : simulate<example::RowSums<true>>;
  for (const int rows : {1, 4, 13}) {
    try {
      for (std::uint64_t seed = 0; seed < 6; ++seed) run(rows, seed);
      std::cout << "rows = " << rows << ": no faults\n";
    } catch (const hw::sim::Fault& fault) {
      std::cout << "rows = " << rows << ": " << fault.what() << '\n';
      return 1;
    }
  }
}
