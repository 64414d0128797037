// The shapes of the collectives' results.
#pragma once

#include <sennit/comm.h>

#include "core/shape.h"
#include "ops/mhc/shapes.h"

namespace sennit::comm {

// `dim` counted from the front.
inline size_t split_dimension(Sizes x, int32_t dim) {
  if (x.rank() < 1) refuse_shape("x", "[..., size, ...]", x);
  const auto rank = static_cast<int32_t>(x.rank());
  if (dim < -rank || dim >= rank) {
    fail(SENNIT_INVALID_VALUE, "dim: expected {} to {}, got {}", -rank, rank - 1, dim);
  }
  return dim < 0 ? dim + rank : dim;
}

// How the ranks divide one dimension among them: by `sizes`, or else evenly.
class Division {
 public:
  Division(int64_t rank, int64_t world, std::optional<Sizes> sizes)
      : rank_(rank), world_(world), sizes_(sizes) {
    if (world < 1) fail(SENNIT_INVALID_VALUE, "world_size: expected at least 1, got {}", world);
    if (rank < 0 || rank >= world)
      fail(SENNIT_INVALID_VALUE, "rank: expected 0 to {}, got {}", world - 1, rank);
    if (!sizes) return;
    if (std::cmp_not_equal(sizes->rank(), world))
      fail(SENNIT_INVALID_VALUE, "sizes: expected one for each of the {} ranks, got {}", world,
           sizes->rank());
    for (size_t i = 0; i < sizes->rank(); ++i) {
      if ((*sizes)[i].is_known_outside(0, INT32_MAX))
        fail(SENNIT_INVALID_VALUE, "sizes: expected each from 0 to {}, got {}", INT32_MAX, text());
      total_ = total_ + (*sizes)[i];
    }
  }

  [[nodiscard]] TensorShape gathered(Sizes x, size_t dim) const {
    if (sizes_ && x[dim] != (*sizes_)[rank_]) {
      fail(SENNIT_INVALID_VALUE, "x: expected dimension {} to be rank {}'s entry of sizes {}, got shape {}",
           dim, rank_, text(), TensorShape(x).text());
    }
    return {x.first(dim), {sizes_ ? total_ : x[dim] * world_}, x.after(dim + 1)};
  }

  [[nodiscard]] TensorShape scattered(Sizes x, size_t dim) const {
    if (sizes_ && x[dim] != total_) {
      fail(SENNIT_INVALID_VALUE, "x: expected dimension {} to be the sum of sizes {}, got shape {}", dim,
           text(), TensorShape(x).text());
    }
    if (!sizes_ && x[dim] % world_ != 0) {
      fail(SENNIT_INVALID_VALUE, "x: expected dimension {} to be a multiple of the {} ranks, got shape {}",
           dim, world_, TensorShape(x).text());
    }
    return {x.first(dim), {sizes_ ? (*sizes_)[rank_] : x[dim] / world_}, x.after(dim + 1)};
  }

  // Of a sharded boundary's x and y, given those of this rank's tokens.
  [[nodiscard]] mhc::Shapes all_tokens(Sizes x, const mhc::Shapes& own) const {
    if (x.rank() < 2) refuse_shape("x", "[tokens, ..., hidden]", x);
    if (const TensorShape share = scattered(x, 0); share != own.row()) {
      fail(SENNIT_INVALID_VALUE,
           "residual: expected the streams of {}, which is rank {}'s share of x {}, got {}", share.text(),
           rank_, TensorShape(x).text(), own.residual().text());
    }
    return own.over("x", x.first(x.rank() - 1));
  }

 private:
  [[nodiscard]] std::string text() const { return TensorShape(sizes_.value_or(Sizes())).text(); }

  int64_t rank_;
  int64_t world_;
  std::optional<Sizes> sizes_;
  Size total_;
};

}  // namespace sennit::comm
