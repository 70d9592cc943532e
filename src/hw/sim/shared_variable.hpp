// CUDA's __shared__ variables. Each has one address in the program, so the blocks take turns with
// it: a block's bytes are put in place when it next touches the variable.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "hw/sim/shadow.hpp"

namespace tilesieve::hw::sim {

struct Block;

class SharedVariable {
 public:
  // One block's copy.
  struct Instance {
    Instance(SharedVariable& variable, const Block& block, std::size_t bytes);
    Instance(const Instance&) = delete;
    Instance& operator=(const Instance&) = delete;
    ~Instance();

    SharedVariable& variable;
    const Block& block;
    Shadow shadow;
    std::vector<std::byte> bytes;  // stale while the instance is in place
  };

  // Nothing else lies within `margin` of the variable. Variables are added before the first launch.
  static void add(const std::string& name, void* data, std::size_t bytes, std::size_t margin);

  // The variable whose bytes or margins hold `address`, or null.
  static SharedVariable* around(const void* address);

  // For the dynamic shared memory, between launches.
  void resize(std::size_t bytes) { bytes_ = bytes; }

  Instance& put_in_place(Block& block);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  [[nodiscard]] std::ptrdiff_t offset_of(const void* address) const {
    return static_cast<const std::byte*>(address) - data_;
  }

 private:
  std::string name_;
  std::byte* data_ = nullptr;
  std::size_t bytes_ = 0;
  const std::byte* margin_start_ = nullptr;
  Instance* in_place_ = nullptr;
};

}  // namespace tilesieve::hw::sim
