// Lossless compression of a matrix of BFloat16Pair, by which decoding reads a quarter less memory.
//
// Nearly all of a column's weights lie within 16 binades of its largest, so each keeps its sign, its mantissa
// and four bits of exponent above the column's base. The few that are smaller are listed as exceptions.
// A matrix's panels all have the size of the one with most exceptions, and each holds
//
//   bases        a panel row with only exponents
//   exceptions   in order of place, and then one that no place reaches
//   codes        at its end: three vectors for every four, with the fourth in their spare bits
#pragma once

#include "kernels/panel.h"
#include "simd/bytes.h"

namespace jumar {

constexpr Index CHUNK_ROWS = 8;  // panel rows that are expanded together, and divide a panel's
constexpr Index ROW_WEIGHTS = 2 * PANEL;
constexpr Index ROW_CODE_BYTES = ROW_WEIGHTS * 3 / 2;

constexpr uint32_t SPARE_BITS = 0x78007800;  // the exponents' upper halves
constexpr int SPARE_TURNS[] = {28, 24, 4};   // rotations of SPARE_BITS that together cover all other bits

template <class Word>
constexpr Word rotate_left(Word word, int by) {
  return word << by | word >> (32 - by);
}

struct Exception {
  uint32_t place;  // among the panel's weights
  uint16_t bits;
};

struct CompressedMatrix {
  const char* data;
  Index panel_bytes, panel_rows;

  const char* panel(Index index) const { return data + index * panel_bytes; }
  const char* codes(Index index, Index row) const {
    return panel(index + 1) - (panel_rows - row) * ROW_CODE_BYTES;
  }
};

// Reads a compressed panel, from one of its rows on.
class Expander {
 public:
  Expander(const CompressedMatrix& matrix, Index panel, Index first_row)
      : bases_{load_as<Bits>(matrix.panel(panel)), load_as<Bits>(matrix.panel(panel) + sizeof(Bits))},
        codes_(matrix.codes(panel, first_row)),
        exception_(reinterpret_cast<const Exception*>(matrix.panel(panel) + sizeof bases_)),
        place_(first_row * ROW_WEIGHTS) {
    while (exception_->place < place_) ++exception_;
  }

  const char* codes() const { return codes_; }

  // Writes the next CHUNK_ROWS rows as they were before compression, and may spoil the weight after them.
  INLINE void expand(float* to) {
    const auto write = [&](int index, Bits code) INLINE_LAMBDA {
      store(to + index * LANES, (Vec)((code & ~SPARE_BITS) + bases_[index % 2]));
    };
    UNROLL for (int first = 0; first < 2 * CHUNK_ROWS; first += 4) {
      Bits fourth{};
      UNROLL for (int i = 0; i < 3; ++i, codes_ += sizeof(Bits)) {
        const Bits code = load_as<Bits>(codes_), turned = rotate_left(code, SPARE_TURNS[i]);
        write(first + i, code);
        // In the form that compiles to one bitwise selection.
        fourth = i == 0 ? turned : fourth ^ ((fourth ^ turned) & rotate_left(SPARE_BITS, SPARE_TURNS[i]));
      }
      write(first + 3, fourth);
    }
    // Too many chunks have one exception for a branch to be predicted, and very few have two.
    const Index end = place_ + CHUNK_ROWS * ROW_WEIGHTS;
    do {
      const Index at = std::min<Index>(exception_->place, end) - place_;
      std::memcpy(reinterpret_cast<char*>(to) + 2 * at, &exception_->bits, 2);
      exception_ += exception_->place < end;
    } while (__builtin_expect(exception_->place < end, 0));
    place_ = end;
  }

 private:
  Bits bases_[2];
  const char* codes_;
  const Exception* exception_;
  Index place_;
};

}  // namespace jumar
