// A stand-in for the caller's product: its shape and options, on random operands of the tuner's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "gemm/engine.hpp"
#include "tune/bench.hpp"

namespace tilesieve::tune {

class Trial {
 public:
  // Only the sizes, dtypes and options of `model` count; its memory is never touched.
  Trial(const gemm::Engine& engine, const gemm::Problem& model, Bench& bench);

  // Consecutive calls take turns with this many copies of the weights, or routings.
  [[nodiscard]] int copies() const { return copies_; }
  void enqueue(const gemm::Choice& choice, int call) const;

  // Runs `choice` on a poisoned output. Rows from all over it must be wholly written, and a sample
  // of their elements must agree with a float64 product.
  [[nodiscard]] bool computes_correctly(const gemm::Choice& choice) const;

 private:
  // Device memory that repeats a host pattern, whose prime length no stride divides.
  template <class T>
  struct Patterned {
    std::vector<T> pattern;  // one period, and a step of the next
    std::int64_t period = 0;
    T* data = nullptr;

    void fill(Bench& bench, const std::function<T()>& draw, std::int64_t count);
    // The host's copy of a step's worth of elements.
    [[nodiscard]] const T* at(const void* start, std::int64_t index) const {
      return &pattern[(static_cast<const T*>(start) - data + index) % period];
    }
  };

  void make_factors();
  void make_routings();
  [[nodiscard]] double number_at(const gemm::Numbers& numbers, int batch, int row, int step) const;
  [[nodiscard]] double product_at(const gemm::Operand& weights, int batch, int m, int n) const;

  const gemm::Engine& engine_;
  Bench& bench_;
  gemm::Problem problem_;
  int copies_ = 1;
  int weight_copies_ = 1;
  std::vector<std::int32_t> ends_;  // of the routings, one after another
  std::int64_t bytes_per_copy_ = 0;
  Patterned<std::uint8_t> tokens_;
  Patterned<std::uint8_t> weights_;
  Patterned<float> factors_;
  void* workspace_ = nullptr;
};

}  // namespace tilesieve::tune
