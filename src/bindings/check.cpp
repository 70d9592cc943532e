// `tilesieve check` and `tilesieve banks`.
#include <tvm/ffi/container/array.h>

#include "bindings/ffi.hpp"
#include "core/sim_library.hpp"
#include "lab/check/checker.hpp"

namespace tilesieve::bindings {
namespace {

using Rows = ffi::Array<ffi::Array<ffi::Any>>;

const lab::Checker& checker() {
  return *reinterpret_cast<const lab::Checker* (*)()>(sim_symbol(lab::kCheckerSymbol))();
}

Rows variant_rows() {
  Rows rows;
  for (const lab::VariantInfo& variant : checker().variants()) {
    ffi::Array<ffi::String> cases;
    for (const std::string& name : variant.cases) cases.push_back(name);
    rows.push_back({ffi::String(variant.name), variant.distinct, cases});
  }
  return rows;
}

// One row, or none.
Rows finding_rows(int variant, int which_case, std::int64_t first_seed, int seeds) {
  Rows rows;
  if (const auto found = checker().check(variant, which_case, first_seed, seeds)) {
    rows.push_back({ffi::String(found->hazard), ffi::String(found->report),
                    static_cast<std::int64_t>(found->seed)});
  }
  return rows;
}

Rows rows_of(const std::vector<lab::BankRow>& banks) {
  Rows rows;
  for (const lab::BankRow& row : banks) {
    rows.push_back({ffi::String(row.kernel), ffi::String(row.file), row.line,
                    ffi::String(row.instruction), row.instructions, row.wavefronts, row.conflicts});
  }
  return rows;
}

Rows bank_rows(int variant, int which_case) {
  return rows_of(checker().banks(variant, which_case));
}

Rows bank_rows_of(const ffi::Function& work) {
  return rows_of(checker().banks_of([&] { work(); }));
}

}  // namespace

TILESIEVE_EXPORT(simulated_variants, variant_rows)
TILESIEVE_EXPORT(simulated_check, finding_rows)
TILESIEVE_EXPORT(simulated_banks, bank_rows)
TILESIEVE_EXPORT(simulated_banks_of, bank_rows_of)

}  // namespace tilesieve::bindings
