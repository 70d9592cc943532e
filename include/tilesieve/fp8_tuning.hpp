#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "tilesieve/fp8.hpp"

namespace tilesieve::fp8 {

/// A product to tune. The tuner makes operands of its own.
struct TuningCase {
  std::int64_t m = 0;
  std::int64_t n = 0;  ///< of the output, in a gated product too
  std::int64_t k = 0;
  std::int64_t batch = 1;  ///< of a product whose `b` is batched
  Device device;
  DType a_dtype = DType::kFloat8E4M3;
  DType b_dtype = DType::kFloat8E4M3;
  DType out_dtype = DType::kBFloat16;
  Scaling scaling = Scaling::kRow;  ///< of `b`: tensor, row or block
  bool bias = false;
  bool gated = false;
  Activation activation = Activation::kNone;
  Accumulate accumulate = Accumulate::kPrecise;
  bool batch_invariant = false;
  Backend backend = Backend::kAuto;  ///< sm90 and sm80 have entries of their own
  std::int64_t experts = 0;  ///< of a grouped product, whose `m` counts the rows of them all
};

struct TuningResult {
  std::int64_t m = 0;  ///< the bucket, which is what was measured
  std::string variant;
  double microseconds = 0;
  std::string default_variant;
  double default_microseconds = 0;
  int candidates = 0;  ///< how many were timed
  bool was_cached = false;
};

/// Times the likeliest variants, checks the fastest, and saves it for later calls in any process.
/// Returns the cache's entry if there is one, unless `again`. It waits for the device.
TILESIEVE_API TuningResult tune(const TuningCase& tuning_case, bool again = false);

/// The M whose entry serves `m` rows.
TILESIEVE_API std::int64_t tuning_bucket(std::int64_t m, bool grouped = false);

/// `$TILESIEVE_CACHE`, else `tilesieve/gemm.json` under the XDG cache folder.
TILESIEVE_API std::string tuning_cache_path();

/// Receives warnings, such as of a damaged cache, in the thread whose call met the cause. The
/// default, which an empty function restores, prints them to standard error.
TILESIEVE_API void set_warning_handler(std::function<void(const std::string&)> handler);

}  // namespace tilesieve::fp8
