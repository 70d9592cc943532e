// CUDA's keywords and built-in variables, and what the translator turns its syntax into.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "hw/sim/cuda/api.hpp"

// These four stay for the translator to find.
#define __shared__ __shared__
#define __device__ __device__
#define __constant__ __constant__
#define __managed__ __managed__

#define __global__ TS_SIM_KERNEL
#define __host__
#define __forceinline__
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(...) ((void)0)

using uint3 = tilesieve::hw::sim::cuda::Index3;
using dim3 = tilesieve::hw::sim::cuda::Extent3;

inline constexpr const uint3& threadIdx = tilesieve::hw::sim::cuda::builtins.thread;
inline constexpr const uint3& blockIdx = tilesieve::hw::sim::cuda::builtins.block;
inline constexpr const dim3& blockDim = tilesieve::hw::sim::cuda::builtins.shape.block;
inline constexpr const dim3& gridDim = tilesieve::hw::sim::cuda::builtins.shape.grid;
inline constexpr int warpSize = tilesieve::hw::kWarpSize;

// For the calls that lead up to a kernel, which are the launch's own business.
#define TS_SIM_UNSEEN __attribute__((no_sanitize("thread")))

namespace tilesieve::hw::sim::cuda {

template <std::size_t kBytes>
struct alignas(1024) Storage {
  char bytes[kMargin + kBytes + kMargin];
};

inline Storage<kMaxSharedBytes> dynamic_shared;
inline const bool kStarted = (start_program(dynamic_shared.bytes + kMargin), true);

// `Tag` is a type of the declaration's own, so each instance of a template has its own variable.
template <class T, class Tag>
struct StaticShared {
  static inline struct Declared {
    Declared() { declare_shared_variable(Tag::name(), storage.bytes + kMargin, sizeof(T)); }
    Storage<sizeof(T)> storage;
  } variable;
};

// A __device__ variable, moved to where an overrun cannot land in another.
template <class T>
struct DeviceVariable {
  DeviceVariable(const char* name, T& initial, bool is_constant) {
    declare_device_variable(name, storage.bytes + kMargin, &initial, sizeof(T),
                            is_constant || std::is_const_v<T>);
  }
  Storage<sizeof(T)> storage;
};

template <class... Types>
struct Parameters {};

struct ParametersOf {
  template <class... Types>
  Parameters<Types...> operator()(void (*)(Types...)) const;
};

// Where the name means one function, the host converts the arguments to its parameters, as CUDA
// does. A template's are deduced from the arguments as they are.
template <class Call, class Known>
struct Launcher;

template <class Call, class... Types>
struct Launcher<Call, Parameters<Types...>> {
  Launch launch;
  Call call;

  void operator()(Types... arguments) const { start(arguments...); }

  template <class... Others>
    requires(sizeof...(Others) != sizeof...(Types))
  void operator()(Others... arguments) const {
    start(arguments...);
  }

  template <class... Arguments>
  void start(const Arguments&... arguments) const {
    const auto body = [call = call, arguments...]() TS_SIM_UNSEEN { call(arguments...); };
    const auto run = [](const void* erased, void*)
                         TS_SIM_UNSEEN { (*static_cast<decltype(body)*>(erased))(); };
    run_kernel(launch, run, &body, sizeof(body));
  }
};

// kernel<<<grid, block, bytes, stream>>>. `probe` passes the kernel to its argument.
template <class Probe, class Call>
auto launcher(const char* name, Site site, Probe probe, Call call, dim3 grid, dim3 block,
              std::size_t dynamic_bytes = 0, Stream = nullptr) {
  const Launch launch{name, site, {grid, block}, dynamic_bytes};
  if constexpr (requires { probe(ParametersOf{}); }) {
    return Launcher<Call, decltype(probe(ParametersOf{}))>{launch, call};
  } else {
    return Launcher<Call, Parameters<>>{launch, call};
  }
}

// Every variable lies in the program's image, so 32 bits around one of them reach all.
inline std::uintptr_t shared_window() {
  return reinterpret_cast<std::uintptr_t>(&dynamic_shared) - (std::uintptr_t{1} << 31);
}

inline void* from_shared_window(std::uint32_t address) {
  return reinterpret_cast<void*>(shared_window() + address);
}

}  // namespace tilesieve::hw::sim::cuda

inline std::size_t __cvta_generic_to_shared(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) - tilesieve::hw::sim::cuda::shared_window();
}

inline void* __cvta_shared_to_generic(std::size_t address) {
  return tilesieve::hw::sim::cuda::from_shared_window(address);
}

inline void __trap() { tilesieve::hw::sim::cuda::trap("calls __trap"); }

// Hints to the caches change nothing here.
#define TS_SIM_HINTED_LOAD(name) \
  template <class T>             \
  T name(const T* address) {     \
    return *address;             \
  }
#define TS_SIM_HINTED_STORE(name)                        \
  template <class T>                                     \
  void name(T* address, std::type_identity_t<T> value) { \
    *address = value;                                    \
  }
TS_SIM_HINTED_LOAD(__ldg)
TS_SIM_HINTED_LOAD(__ldca)
TS_SIM_HINTED_LOAD(__ldcg)
TS_SIM_HINTED_LOAD(__ldcs)
TS_SIM_HINTED_LOAD(__ldlu)
TS_SIM_HINTED_LOAD(__ldcv)
TS_SIM_HINTED_STORE(__stwb)
TS_SIM_HINTED_STORE(__stcg)
TS_SIM_HINTED_STORE(__stcs)
TS_SIM_HINTED_STORE(__stwt)
