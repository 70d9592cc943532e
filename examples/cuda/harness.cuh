// What these programs share. Each runs one kernel, compares its result, and with the argument
// `fault` runs it with a mistake instead: `tilesieve check reduction.cu -- fault`.
#pragma once

#include <cstdio>
#include <cstring>

inline bool has_argument(char** argv, const char* word) {
  while (*++argv != nullptr) {
    if (std::strcmp(*argv, word) == 0) return true;
  }
  return false;
}

// Small whole numbers, so that sums are exact in any order.
inline int sample(int index) { return index * 7919 % 251 % 16; }

template <class T, class Value>
T* upload(int count, Value value_at) {
  T* host = new T[count];
  for (int i = 0; i < count; ++i) host[i] = value_at(i);
  T* device = nullptr;
  cudaMalloc(&device, count * sizeof(T));
  cudaMemcpy(device, host, count * sizeof(T), cudaMemcpyHostToDevice);
  delete[] host;
  return device;
}

template <class T>
T* zeros(int count) {
  return upload<T>(count, [](int) { return T{}; });
}

inline int sum_of_samples(int first, int count) {
  int sum = 0;
  for (int i = first; i < first + count; ++i) sum += sample(i);
  return sum;
}

// Returns the program's exit status.
template <class T, class Value>
int compare(const T* device, int count, Value expected_at) {
  T* host = new T[count];
  int wrong = count;
  if (cudaMemcpy(host, device, count * sizeof(T), cudaMemcpyDeviceToHost) == cudaSuccess) {
    for (int i = 0; i < count; ++i) wrong -= host[i] == static_cast<T>(expected_at(i));
  }
  delete[] host;
  std::printf("%d of %d results are wrong\n", wrong, count);
  return wrong > 0;
}
