// Vectors as wide as the instruction set's registers, and the small floats that load into them.
#pragma once

#include <cstdint>
#include <cstring>

namespace LOCKSTEP_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));
using Words = uint16_t __attribute__((vector_size(kLanes * 4)));

enum class Half : uint16_t {};
enum class BFloat : uint16_t {};
enum class E4M3 : int8_t {};

template <class T>
T load_as(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

}  // namespace LOCKSTEP_ISA
