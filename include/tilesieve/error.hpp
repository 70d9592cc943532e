#pragma once

#include <stdexcept>

#define TILESIEVE_API __attribute__((visibility("default")))

namespace tilesieve {

/// Everything the library throws. Bad arguments are reported before anything is launched.
class TILESIEVE_API Error : public std::runtime_error {
 public:
  enum class Kind {
    kValue,    ///< A bad shape, device or option.
    kType,     ///< A bad dtype.
    kRuntime,  ///< The device or its driver failed.
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  [[nodiscard]] Kind kind() const noexcept { return kind_; }

 private:
  Kind kind_;
};

}  // namespace tilesieve
