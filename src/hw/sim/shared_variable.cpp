#include "hw/sim/shared_variable.hpp"

#include <algorithm>
#include <map>

#include "hw/sim/block.hpp"
#include "hw/sim/session.hpp"

namespace tilesieve::hw::sim {
namespace {

// By the end of their margins.
std::map<const void*, SharedVariable>& variables() {
  static std::map<const void*, SharedVariable> all;
  return all;
}

}  // namespace

SharedVariable::Instance::Instance(SharedVariable& variable, const Block& block, std::size_t bytes)
    : variable(variable),
      block(block),
      shadow(variable.name_, Space::kShared, bytes, false),
      bytes(bytes, std::byte{kPoison}) {}

SharedVariable::Instance::~Instance() {
  if (variable.in_place_ == this) variable.in_place_ = nullptr;
}

void SharedVariable::add(const std::string& name, void* data, std::size_t bytes,
                         std::size_t margin) {
  auto* start = static_cast<std::byte*>(data);
  SharedVariable& variable = variables()[start + bytes + margin];
  variable.name_ = name;
  variable.data_ = start;
  variable.bytes_ = bytes;
  variable.margin_start_ = start - margin;
}

SharedVariable* SharedVariable::around(const void* address) {
  const auto found = variables().upper_bound(address);
  const bool holds = found != variables().end() && found->second.margin_start_ <= address;
  return holds ? &found->second : nullptr;
}

SharedVariable::Instance& SharedVariable::put_in_place(Block& block) {
  if (in_place_ != nullptr && &in_place_->block == &block) return *in_place_;
  if (in_place_ != nullptr) std::copy_n(data_, bytes_, in_place_->bytes.begin());
  in_place_ = &block.variables.try_emplace(this, *this, block, bytes_).first->second;
  std::ranges::copy(in_place_->bytes, data_);
  return *in_place_;
}

}  // namespace tilesieve::hw::sim
