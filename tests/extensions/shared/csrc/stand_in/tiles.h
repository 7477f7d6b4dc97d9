// Stands in for the AMX intrinsics that csrc/simd/amx.h uses, as Intel's manual describes them.
//
// It ends the process wherever the CPU would fault. It also does so if a thread keeps its tiles,
// since oneDNN may give them other shapes between any two calls.
#pragma once

#include <stdio.h>
#include <stdlib.h>

namespace stand_in {

inline void require(bool holds, const char* rule) {
  if (!holds) fprintf(stderr, "AMX: %s\n", rule), abort();
}

struct Tile {
  int rows, row_bytes;
  U32x16 data[16];
};

struct TileState {
  bool is_configured = false;
  Tile tiles[8];
  ~TileState() { require(!is_configured, "a thread ended without releasing its tiles"); }
};
inline thread_local TileState tile_state;

inline Tile& tile(int number) {
  require(tile_state.is_configured, "this thread has not configured its tiles");
  require(number >= 0 && number < 8 && tile_state.tiles[number].rows, "no such tile");
  return tile_state.tiles[number];
}

// Calls `add(row of sums, row of the left operand, right operand)`.
template <class Add>
void multiply_tiles(int sums, int left, int right, Add add) {
  require(sums != left && sums != right && left != right, "a product names a tile twice");
  Tile &c = tile(sums), &a = tile(left), &b = tile(right);
  require(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows &&
              c.row_bytes % 4 == 0,
          "the shapes of a product do not match");
  for (int row = 0; row < c.rows; ++row) add(c.data[row], a.data[row], b);
}

}  // namespace stand_in

OUT_OF_LINE void _tile_loadconfig(const void* from) {
  using namespace stand_in;
  require(!tile_state.is_configured, "the last configuration was not released");
  uint8_t config[64];
  memcpy(config, from, sizeof config);
  require(config[0] == 1, "the palette must be 1");
  for (int i = 1; i < 64; ++i) {
    const bool is_shape = (i >= 16 && i < 32) || (i >= 48 && i < 56);
    require(is_shape || !config[i], "the start row and the reserved bytes must be zero");
  }
  for (int i = 0; i < 8; ++i) {
    const int rows = config[48 + i], row_bytes = config[16 + 2 * i] | config[17 + 2 * i] << 8;
    require(rows <= 16 && row_bytes <= 64 && !rows == !row_bytes, "a tile's shape is impossible");
    tile_state.tiles[i] = {rows, row_bytes, {}};
  }
  tile_state.is_configured = true;
}
inline void _tile_release() { stand_in::tile_state.is_configured = false; }

inline void _tile_zero(int number) {
  memset(stand_in::tile(number).data, 0, sizeof(stand_in::Tile::data));
}
OUT_OF_LINE void _tile_loadd(int number, const void* from, int64_t stride) {
  stand_in::Tile& tile = stand_in::tile(number);
  _tile_zero(number);
  for (int row = 0; row < tile.rows; ++row)
    memcpy(tile.data + row, (const char*)from + row * stride, tile.row_bytes);
}
OUT_OF_LINE void _tile_stored(int number, void* to, int64_t stride) {
  const stand_in::Tile& tile = stand_in::tile(number);
  for (int row = 0; row < tile.rows; ++row)
    memcpy((char*)to + row * stride, tile.data + row, tile.row_bytes);
}

// Both operands' bytes are signed.
OUT_OF_LINE void _tile_dpbssd(int sums, int left, int right) {
  using namespace stand_in;
  VECTOR_TYPE(I32x16, int32_t, 64);
  multiply_tiles(sums, left, right, [](U32x16& c, const U32x16& a, const Tile& b) {
    for (int k = 0; k < b.rows; ++k) {
      for (int shift = 0; shift < 32; shift += 8)
        c += U32x16((I32x16(b.data[k] << (24 - shift)) >> 24) * int32_t(int8_t(a[k] >> shift)));
    }
  });
}

// The even and the odd products are added up apart, and then join the sum. Denormals are zero.
OUT_OF_LINE void _tile_dpbf16ps(int sums, int left, int right) {
  using namespace stand_in;
  multiply_tiles(sums, left, right, [](U32x16& c, const U32x16& a, const Tile& b) {
    auto flushed = [](auto x) { return __m512(without_denormals(U32x16(x))); };
    const __m512 evens = flushed(a << 16), odds = flushed(a & 0xffff0000u);
    __m512 even = {}, odd = {};
    for (int k = 0; k < b.rows; ++k) {
      even = flushed(_mm512_fmadd_ps(_mm512_set1_ps(evens[k]), flushed(b.data[k] << 16), even));
      odd =
          flushed(_mm512_fmadd_ps(_mm512_set1_ps(odds[k]), flushed(b.data[k] & 0xffff0000u), odd));
    }
    c = U32x16(flushed(flushed(c) + flushed(even + odd)));
  });
}
