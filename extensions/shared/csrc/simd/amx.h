// Intel's AMX: eight tiles of 16 rows of up to 64 bytes, and products of two of them.
//
// Tiles 0 to 3 hold sums, 4 and 5 the left operands, and 6 and 7 the right ones. A row of a right
// operand is a vector of 32-bit words, as `dot_pairs` and `dot_bytes` take them.
#pragma once

#define KL_TILES 1
#define KL_CHECKS_ITSELF 1

namespace kl::KL_ISA {

constexpr int kTileSide = 16;

// While one lives, this thread has tiles whose products sum over kDepth words. oneDNN gives the
// same threads other shapes, so nothing is kept from one call to the next.
template <int kDepth>
class Tiles {
 public:
  Tiles() { _tile_loadconfig(&kShapes); }
  Tiles(const Tiles&) = delete;
  ~Tiles() { _tile_release(); }

 private:
  struct alignas(64) Shapes {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  // A constant, since g++ takes the instruction to read only its first 8 bytes.
  static constexpr Shapes kShapes{1,
                                  0,
                                  {},
                                  {64, 64, 64, 64, 4 * kDepth, 4 * kDepth, 64, 64},
                                  {16, 16, 16, 16, 16, 16, kDepth, kDepth}};
};

// g++'s intrinsics paste a tile's number into their text, so each number must be spelled out.
template <int kTile>
KL_INLINE void load_tile(const void* from, int64_t row_bytes) {
  asm volatile("" ::: "memory");  // g++ does not know that the load reads memory
  if constexpr (kTile == 4) _tile_loadd(4, from, row_bytes);
  if constexpr (kTile == 5) _tile_loadd(5, from, row_bytes);
  if constexpr (kTile == 6) _tile_loadd(6, from, row_bytes);
  if constexpr (kTile == 7) _tile_loadd(7, from, row_bytes);
  asm volatile("" ::: "memory");
}

template <int kTile>
KL_INLINE void store_tile(void* to, int64_t row_bytes) {
  if constexpr (kTile == 0) _tile_stored(0, to, row_bytes);
  if constexpr (kTile == 1) _tile_stored(1, to, row_bytes);
  if constexpr (kTile == 2) _tile_stored(2, to, row_bytes);
  if constexpr (kTile == 3) _tile_stored(3, to, row_bytes);
}

template <int kTile>
KL_INLINE void zero_tile() {
  if constexpr (kTile == 0) _tile_zero(0);
  if constexpr (kTile == 1) _tile_zero(1);
  if constexpr (kTile == 2) _tile_zero(2);
  if constexpr (kTile == 3) _tile_zero(3);
}

// The four sums form a square: this one gains tile 4 + kTile / 2 times tile 6 + kTile % 2.
template <int kTile>
KL_INLINE void add_pair_products() {
  if constexpr (kTile == 0) _tile_dpbf16ps(0, 4, 6);
  if constexpr (kTile == 1) _tile_dpbf16ps(1, 4, 7);
  if constexpr (kTile == 2) _tile_dpbf16ps(2, 5, 6);
  if constexpr (kTile == 3) _tile_dpbf16ps(3, 5, 7);
}

// The sums are apart: this one gains tile 4 + kTile % 2 times tile 6 + kTile % 2, as signed bytes.
template <int kTile>
KL_INLINE void add_byte_products() {
  if constexpr (kTile == 0) _tile_dpbssd(0, 4, 6);
  if constexpr (kTile == 1) _tile_dpbssd(1, 5, 7);
  if constexpr (kTile == 2) _tile_dpbssd(2, 4, 6);
  if constexpr (kTile == 3) _tile_dpbssd(3, 5, 7);
}

}  // namespace kl::KL_ISA
