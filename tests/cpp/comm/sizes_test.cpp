// Uneven parts and the sharded boundary, through the C ABI.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <deque>
#include <sennit/sennit.hpp>
#include <span>
#include <thread>

namespace sennit::comm {
namespace {

constexpr int kRanks = 3;
constexpr std::array<int64_t, kRanks> kSizes{2, 0, 1};
constexpr std::array<int64_t, kRanks> kFirst{0, 2, 2};

// Runs body(comm, rank) on a thread for each rank.
template <class Body>
void on_each_rank(Body body) {
  const Rank ranks[] = {
      {kCpu, 0, kRanks, 1024, 10}, {kCpu, 1, kRanks, 1024, 10}, {kCpu, 2, kRanks, 1024, 10}};
  const sennit_comm_handle handles[] = {ranks[0].handle(), ranks[1].handle(), ranks[2].handle()};
  for (const Rank& rank : ranks) rank.connect(handles);
  std::array<std::jthread, kRanks> threads;
  for (int rank = 0; rank < kRanks; ++rank)
    threads.at(rank) = std::jthread(body, std::cref(ranks[rank]), rank);
}

Args between(const TensorView& x, const TensorView& out, std::span<const int64_t> sizes) {
  Args args;
  args.x = x.get();
  args.out = out.get();
  args.sizes = sizes.data();
  args.size_count = sizes.size();
  return args;
}

TEST(CommSizes, ARankWithNoRowsTakesPartWithNoMemory) {
  on_each_rank([](const Rank& comm, int rank) {
    std::vector<float> terms{1.0F + static_cast<float>(rank), 2, 3};
    std::vector<float> own(kSizes.at(rank));
    std::vector<float> all(3);
    const TensorView x(terms.data(), kCpu, kFloat32, {3});
    const TensorView part(own.data(), kCpu, kFloat32, {kSizes.at(rank)});
    const TensorView whole(all.data(), kCpu, kFloat32, {3});
    comm.reduce_scatter(between(x, part, kSizes));
    comm.all_gather(between(part, whole, kSizes));
    EXPECT_EQ(all, (std::vector<float>{6, 6, 9}));
  });
}

TEST(CommSizes, ListsThatDifferAreAnErrorThatGivesBoth) {
  on_each_rank([](const Rank& comm, int rank) {
    const std::array<int64_t, kRanks> sizes = rank == 2 ? std::array<int64_t, kRanks>{0, 2, 1} : kSizes;
    std::array<float, 6> memory{};
    const TensorView x(memory.data(), kCpu, kFloat32, {3});
    const TensorView part(&memory[3], kCpu, kFloat32, {sizes.at(rank)});
    const Args args = between(x, part, sizes);
    EXPECT_EQ(sennit_comm_reduce_scatter(comm.id(), &args), SENNIT_COMM_ERROR);
    const std::string message = sennit_last_error();
    EXPECT_TRUE(message.find("sizes [2, 0, 1]") != std::string::npos &&
                message.find("sizes [0, 2, 1]") != std::string::npos)
        << message;
  });
}

TEST(CommSizes, RefusesAWrongListAndReadsNoneFromAnOlderStruct) {
  const Rank alone(kCpu, 0, 1, 64, 1);
  alone.connect(&alone.handle());
  std::array<float, 4> memory{1, 2};
  const TensorView x(memory.data(), kCpu, kFloat32, {2});
  const TensorView out(&memory[2], kCpu, kFloat32, {2});
  const auto refusal = [&](auto function, const Args& args) {
    EXPECT_EQ(function(alone.id(), &args), SENNIT_INVALID_VALUE);
    const std::string message = sennit_last_error();
    return message.substr(0, message.find(':'));
  };
  using List = std::vector<int64_t>;
  EXPECT_EQ(refusal(sennit_comm_all_gather, between(x, out, List{1, 1})), "sizes");
  EXPECT_EQ(refusal(sennit_comm_all_gather, between(x, out, List{-2})), "sizes");
  EXPECT_EQ(refusal(sennit_comm_all_gather, between(x, out, List{3})), "x");
  EXPECT_EQ(refusal(sennit_comm_reduce_scatter, between(x, out, List{3})), "x");
  EXPECT_EQ(refusal(sennit_comm_all_reduce, between(x, out, List{2})), "sizes");
  Args args = between(x, out, {});
  args.size_count = 1;
  EXPECT_EQ(refusal(sennit_comm_all_gather, args), "sizes");
  EXPECT_EQ(memory[2], 0);

  args.struct_size = offsetof(sennit_comm_args, sizes);
  alone.all_gather(args);
  EXPECT_EQ(memory, (std::array<float, 4>{1, 2, 1, 2}));
}

// A boundary in fp32 with one stream, on `own` of three tokens from `first` on.
class Boundary {
 public:
  static constexpr int64_t kHidden = 8;

  Boundary(float x_factor, int64_t first, int64_t own) {
    args.x = add({3, kHidden}, 0, x_factor);
    args.residual = add({own, 1, kHidden}, first * kHidden);
    args.post_mix = add({own, 1}, first);
    args.comb_mix = add({own, 1, 1}, first);
    args.fn = add({3, kHidden});
    args.scale = add({3});
    args.base = add({3});
    args.new_residual = add({own, 1, kHidden});
    args.new_post_mix = add({own, 1});
    args.new_comb_mix = add({own, 1, 1});
    args.y = add({3, kHidden}, 0, NAN);
  }

  static std::vector<float> values(const DLTensor* tensor, int64_t first, int64_t tokens) {
    const float* data = static_cast<const float*>(tensor->data) + first * kHidden;
    return {data, data + tokens * kHidden};
  }

  mhc::Args args;

 private:
  // Small multiples of a quarter, whose sums are exact.
  const DLTensor* add(std::vector<int64_t> shape, int64_t start = 0, float factor = 1) {
    std::vector<float>& data = data_.emplace_back(3 * kHidden);
    for (float& value : data) value = factor * static_cast<float>(start++ % 7 + 1) / 4;
    return views_.emplace_back(data.data(), kCpu, kFloat32, std::move(shape)).get();
  }

  std::deque<std::vector<float>> data_;
  std::deque<TensorView> views_;
};

TEST(CommSizes, AShardedBoundaryIsTheBoundaryOfTheSum) {
  const Boundary whole(1 + 2 + 3, 0, 3);
  check(sennit_mhc_post_pre(&whole.args));
  on_each_rank([&](const Rank& comm, int rank) {
    const Boundary own(static_cast<float>(rank + 1), kFirst.at(rank), kSizes.at(rank));
    comm.post_pre_sharded(own.args, kSizes.data(), kSizes.size());
    EXPECT_EQ(Boundary::values(own.args.y, 0, 3), Boundary::values(whole.args.y, 0, 3));
    EXPECT_EQ(Boundary::values(own.args.new_residual, 0, kSizes.at(rank)),
              Boundary::values(whole.args.new_residual, kFirst.at(rank), kSizes.at(rank)));
  });
}

}  // namespace
}  // namespace sennit::comm
