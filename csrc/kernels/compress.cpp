// Compressed matrices: making one where the plain one lies, products with it, and embeddings from it.
#include "runtime/kernel.h"

#ifdef JUMAR_BFLOAT16_PRODUCTS
#include "kernels/compressed_product.h"
#include "kernels/groups.h"

namespace jumar {
namespace {

constexpr uint16_t BINADE = 1 << 7, EXPONENT = 0xff * BINADE, REACH = 15 * BINADE;

// A panel as it was written, with the bases that suit it.
class PlainPanel {
 public:
  PlainPanel(const void* data, Index rows) : data_(static_cast<const char*>(data)), vectors_(2 * rows) {
    for (ShortBits& base : bases_) base = ShortBits{} + REACH;
    for (Index i = 0; i < vectors_; i += 2) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const ShortBits exponents = weights(i + half) & EXPONENT;
        bases_[half] = exponents > bases_[half] ? exponents : bases_[half];
      }
    }
    for (ShortBits& base : bases_) base -= REACH;
  }

  Index count_exceptions() const {
    Bits counts{};
    for (Index i = 0; i < vectors_; ++i) {
      const Bits marks = (Bits)are_exceptions(i);
      counts += (marks & 1) + (marks >> 31);
    }
    return reduce(counts, [](Bits a, Bits b) INLINE_LAMBDA { return a + b; });
  }

  void compress(char* to, Index bytes) const {
    char* codes = to + bytes - vectors_ / 2 * ROW_CODE_BYTES;
    std::fill(to, codes, 0);
    std::memcpy(to, bases_, sizeof bases_);
    auto* exception = reinterpret_cast<Exception*>(to + sizeof bases_);
    const auto code = [&](Index i) INLINE_LAMBDA { return (Bits)(weights(i) - bases_[i % 2]) & ~SPARE_BITS; };
    for (Index first = 0; first < vectors_; first += 4) {
      const Bits fourth = code(first + 3);
      UNROLL for (int i = 0; i < 3; ++i, codes += sizeof(Bits)) {
        const Bits both = code(first + i) | (rotate_left(fourth, 32 - SPARE_TURNS[i]) & SPARE_BITS);
        std::memcpy(codes, &both, sizeof both);
      }
      const Shorts marks = are_exceptions(first) | are_exceptions(first + 1) | are_exceptions(first + 2) |
                           are_exceptions(first + 3);
      if (!any_lane(marks)) continue;
      for (Index i = first; i < first + 4; ++i) {
        const Shorts own = are_exceptions(i);
        for (int lane = 0; lane < PANEL; ++lane) {
          if (own[lane]) *exception++ = {uint32_t(i * PANEL + lane), weights(i)[lane]};
        }
      }
    }
    *exception = {UINT32_MAX, 0};
  }

 private:
  INLINE ShortBits weights(Index i) const { return load_as<ShortBits>(data_ + i * sizeof(ShortBits)); }
  INLINE Shorts are_exceptions(Index i) const { return (weights(i) & EXPONENT) < bases_[i % 2]; }

  const char* data_;
  Index vectors_;
  ShortBits bases_[2];
};

// Compresses the panels end to end, zeroes what is left after them, and gives their new size. That is 0 if
// the matrix is left as it is: because it would not shrink by an eighth, as a pruned one would not.
void compress_matrix(ThreadPool& pool, Index panels, char* matrix, Index depth, Index* panel_bytes) {
  constexpr Index BATCH_BYTES = L2_BYTES / 4;  // of each thread
  const Index rows = depth / 2, plain_bytes = rows * sizeof(PanelRow);
  *panel_bytes = 0;
  if (depth % (2 * CHUNK_ROWS)) return;
  const auto plain = [&](Index panel) { return PlainPanel(matrix + panel * plain_bytes, rows); };
  std::vector<Index> counts(panels);
  pool.for_rows(panels, depth, [&](Index panel) { counts[panel] = plain(panel).count_exceptions(); });
  const Index exceptions = *std::max_element(counts.begin(), counts.end()) + 1;
  const Index bytes =
      round_up(sizeof(PanelRow) + exceptions * sizeof(Exception), CACHE_LINE) + rows * ROW_CODE_BYTES;
  if (bytes > plain_bytes / 8 * 7) return;

  // A panel's new place overlaps earlier panels, so a batch is moved in only once all of it has been read.
  const Index batch = pool.size() * ceil_div(BATCH_BYTES, bytes);
  char* waiting = reinterpret_cast<char*>(pool.scratch(batch * bytes / sizeof(float)));
  for (Index first = 0; first < panels; first += batch) {
    const Index count = std::min(batch, panels - first);
    pool.for_rows(count, bytes, [&](Index i) { plain(first + i).compress(waiting + i * bytes, bytes); });
    pool.for_rows(count, bytes,
                  [&](Index i) { std::memcpy(matrix + (first + i) * bytes, waiting + i * bytes, bytes); });
  }
  pool.for_rows(panels, plain_bytes - bytes, [&](Index i) {
    std::memset(matrix + panels * bytes + i * (plain_bytes - bytes), 0, plain_bytes - bytes);
  });
  *panel_bytes = bytes;
}
KERNEL(compress_matrix);

// The leading arguments are those of `linear`.
void linear_compressed(ThreadPool& pool, Index rows, const float* x, Index x_stride, const int32_t* starts,
                       Index count, const int32_t* sources, const char* matrices, const float* biases,
                       Index columns, Index depth, float* out, Index panel_bytes) {
  const Groups groups(rows, starts, count, sources);
  const Index words = depth / 2;
  const float* packed = pack_floats<BFloat16Pair>(pool, groups, rows, Inputs{x, x_stride, 0}, depth);
  groups.for_tasks(
      pool, columns,
      [&](const Group& group, Index first_tile, Index end_tile, Index first_panel, Index end_panel, Index) {
        const Product<BFloat16Pair> product{packed + group.first_row * words,
                                            nullptr,
                                            biases ? biases + group.matrix * columns : nullptr,
                                            out + group.first_row * columns,
                                            group.tiles,
                                            columns,
                                            columns,
                                            words,
                                            {}};
        const char* matrix = matrices + group.matrix * ceil_div(columns, PANEL) * panel_bytes;
        CompressedProduct(product, {matrix, panel_bytes, words})
            .run(first_tile, end_tile, first_panel, end_panel);
      },
      CompressedProduct::BLOCK_TILES);
}
FUSING_KERNEL(linear_compressed);

// As `embed`.
void embed_compressed(ThreadPool& pool, Index rows, const int32_t* ids, const char* matrix, Index panel_bytes,
                      Index first, Index columns, Index depth, float* out) {
  pool.for_rows(rows, PANEL / 4 * depth, [&](Index row) {
    const Index column = ids[row] - first;
    float* to = out + row * depth;
    if (column < 0 || column >= columns) return void(std::fill_n(to, depth, 0.0f));
    Expander expander({matrix, panel_bytes, depth / 2}, column / PANEL, 0);
    for (Index k = 0; k < depth; k += 2 * CHUNK_ROWS) {
      alignas(CACHE_LINE) float chunk[(CHUNK_ROWS + 1) * PANEL];
      expander.expand(chunk);
      for (Index i = 0; i < CHUNK_ROWS; ++i) {
        const auto pair = load_as<uint32_t>(chunk + i * PANEL + column % PANEL);
        const uint32_t widened[] = {pair << 16, pair & 0xffff0000};
        std::memcpy(to + k + 2 * i, widened, sizeof widened);
      }
    }
  });
}
KERNEL(embed_compressed);

}  // namespace
}  // namespace jumar
#endif
