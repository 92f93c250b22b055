// One layer's paged keys and values, and the kernel that rotates and stores a token's.
#pragma once

#include <span>

#include "fixed_point.h"
#include "memory.h"
#include "norm.h"

namespace LOCKSTEP_ISA {

enum class CacheFormat { kFloat32, kFloat16, kInt16, kInt8 };

// The greatest code of a 16-bit value. It leaves room to sum a chunk of weighted values in 32 bits.
constexpr float kValueLimit = 4095;

// A head's page of a block is its keys as [head_size, block_size] and then its values as
// [block_size, head_size], so both of attention's products load whole vectors. Integers are
// multiplied in pairs, so their rows are interleaved two by two, and the keys' scales and the
// values' scales follow. Pages are ordered [head, block], which makes a sequence that has
// consecutive blocks one stream.
class KVCache {
 public:
  const CacheFormat format;
  const int blocks, block_size, heads, head_size;
  const bool integers = format == CacheFormat::kInt16 || format == CacheFormat::kInt8;
  const size_t half_page =  // in elements
      size_t(round_up(block_size, 1 + integers)) * round_up(head_size, 1 + integers);
  const size_t page_bytes = scales_offset() + integers * 2 * block_size * sizeof(float);

  KVCache(CacheFormat format, int blocks, int block_size, int heads, int head_size)
      : format(format),
        blocks(blocks),
        block_size(block_size),
        heads(heads),
        head_size(head_size),
        // Small pages, or the first token would make megabytes resident for every head. The
        // vector at the end allows a whole load from the last values.
        memory_(map_memory(size_t(heads) * blocks * page_bytes + sizeof(Vec), PageSize::kSmall)) {}

  std::byte* page(int head, int block) const {
    return memory_.get() + (size_t(head) * blocks + block) * page_bytes;
  }

  template <class T>
  T* keys(int head, int block) const {
    return reinterpret_cast<T*>(page(head, block));
  }

  template <class T>
  T* values(int head, int block) const {
    return keys<T>(head, block) + half_page;
  }

  float* scales(int head, int block) const {  // [2, block_size]
    return reinterpret_cast<float*>(page(head, block) + scales_offset());
  }

  // Calls `body` with a value of the element type.
  template <class Body>
  void with_element(Body&& body) const {
    if (format == CacheFormat::kInt8) return body(int8_t{});
    if (format == CacheFormat::kInt16) return body(int16_t{});
    format == CacheFormat::kFloat16 ? body(Half{}) : body(float{});
  }

  // `key` and `value` are [heads, head_size]. Stored values are finite, because earlier tokens
  // multiply them by zero, and other sequences may share those tokens.
  void write(int block, int offset, const float* key, float* value) const {
    for (int i = 0; i < heads * head_size; i++) value[i] = std::isfinite(value[i]) ? value[i] : 0;
    with_element([&]<class T>(T) {
      for (int head = 0; head < heads; head++, key += head_size, value += head_size)
        write_head<T>(head, block, offset, key, value);
    });
  }

 private:
  size_t scales_offset() const {
    size_t bytes = 0;
    with_element([&](auto element) { bytes = 2 * half_page * sizeof element; });
    return bytes;
  }

  template <class T>
  void write_head(int head, int block, int offset, const float* key, const float* value) const {
    T *key_column = keys<T>(head, block) + offset,
      *value_row = values<T>(head, block) + offset * head_size;
    for (int d = 0; d < head_size; d++) {
      narrow(key[d], key_column[d * block_size]);
      narrow(value[d], value_row[d]);
    }
  }

  template <std::integral T>
  void write_head(int head, int block, int offset, const float* key, const float* value) const {
    constexpr bool kBytes = std::is_same_v<T, int8_t>;
    const float key_scale =
        kBytes ? scale_by_peak(key, head_size, INT8_MAX) : scale_by_length(key, head_size);
    const float value_scale = scale_by_peak(value, head_size, kBytes ? INT8_MAX : kValueLimit);
    scales(head, block)[offset] = key_scale;
    scales(head, block)[block_size + offset] = value_scale;
    round_pairs(key, head_size, key_scale, keys<T>(head, block) + 2 * offset, block_size);
    T* value_row = values<T>(head, block) + offset / 2 * 2 * head_size + offset % 2;
    round_scaled(value, head_size, 1 / value_scale, value_row, 2);
  }

  Memory memory_;
};

// Where a step's tokens stand. See `Batch` in protocol.py.
struct Batch {
  std::span<const int32_t> positions, slots, query_starts;
  Rows<const int32_t> block_tables;
};

// Normalises each stretch of `x` that is as long as the weight: a head, or the whole row.
inline void norm_heads(float* x, int width, std::span<const float> weight, float epsilon) {
  const int span = int(weight.size());
  for (int i = 0; span && i < width; i += span)
    rms_norm(x + i, weight.data(), epsilon, span, x + i);
}

// `angles` holds `pairs` cosines and then as many sines. Element i of a head pairs with i + pairs.
inline void rotate_heads(float* x, int width, int head_size, const float* angles, int pairs) {
  for (float* head = x; head < x + width; head += head_size) {
    for (int i = 0; i < pairs; i += kLanes) {
      int left = pairs - i;
      Vec cos = load_some(angles + i, left), sin = load_some(angles + pairs + i, left);
      Vec a = load_some(head + i, left), b = load_some(head + pairs + i, left);
      store_some(head + i, a * cos - b * sin, left);
      store_some(head + pairs + i, b * cos + a * sin, left);
    }
  }
}

}  // namespace LOCKSTEP_ISA
