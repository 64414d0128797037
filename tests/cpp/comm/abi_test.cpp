// What the collectives' C ABI refuses.
#include <gtest/gtest.h>

#include <sennit/sennit.hpp>
#include <thread>

namespace sennit::comm {
namespace {

void expect_refusal(sennit_status got, sennit_status status, const std::string& start) {
  EXPECT_EQ(got, status);
  EXPECT_EQ(std::string(sennit_last_error()).substr(0, start.size()), start);
}

TEST(CommAbi, RefusesAWrongConfig) {
  const auto create = [](int rank, int world, size_t max_bytes, double timeout) {
    const sennit_comm_config config{sizeof config, kCpu, rank, world, max_bytes, timeout, nullptr, nullptr};
    sennit_comm comm = 0;
    sennit_comm_handle handle{};
    return sennit_comm_create(&config, &comm, &handle);
  };
  expect_refusal(create(0, 9, 64, 1), SENNIT_INVALID_VALUE, "world_size");
  expect_refusal(create(2, 2, 64, 1), SENNIT_INVALID_VALUE, "rank");
  expect_refusal(create(0, 2, SENNIT_COMM_MAX_BYTES + 1, 1), SENNIT_INVALID_VALUE, "max_bytes");
  expect_refusal(create(0, 2, 64, 0), SENNIT_INVALID_VALUE, "timeout_seconds");
  expect_refusal(sennit_comm_create(nullptr, nullptr, nullptr), SENNIT_INVALID_VALUE, "comm");
}

TEST(CommAbi, ConnectsOnlyToItsOwnGroupInRankOrder) {
  const Rank first(kCpu, 0, 2, 64, 1);
  const Rank second(kCpu, 1, 2, 64, 1);
  const Rank larger(kCpu, 1, 2, 128, 1);
  const auto connect = [&](const sennit_comm_handle& a, const sennit_comm_handle& b) {
    const sennit_comm_handle handles[] = {a, b};
    return sennit_comm_connect(first.id(), handles);
  };
  expect_refusal(connect(second.handle(), first.handle()), SENNIT_INVALID_VALUE, "handles[0]");
  expect_refusal(connect(first.handle(), {}), SENNIT_INVALID_VALUE, "handles");
  expect_refusal(connect(first.handle(), larger.handle()), SENNIT_INVALID_VALUE, "max_bytes");
  expect_refusal(connect(first.handle(), Rank(kCpu, 1, 3, 64, 1).handle()), SENNIT_INVALID_VALUE,
                 "handles[1]");
  EXPECT_EQ(connect(first.handle(), second.handle()), SENNIT_OK);
  expect_refusal(connect(first.handle(), second.handle()), SENNIT_INVALID_VALUE, "comm");
  expect_refusal(sennit_comm_attach(first.id(), &second.handle()), SENNIT_INVALID_VALUE, "handle");
}

TEST(CommAbi, RefusesCallsThatItCannotServe) {
  float x[32] = {1};
  float out[32] = {};
  const TensorView small(x, kCpu, kFloat32, {4});
  const TensorView large(x, kCpu, kFloat32, {32});
  const TensorView strided(x, kCpu, kFloat32, {4}, {2});
  const TensorView small_out(out, kCpu, kFloat32, {4});
  const TensorView large_out(out, kCpu, kFloat32, {32});
  sennit_comm id = 0;
  const auto reduce = [&](const TensorView& from, const TensorView& to) {
    Args args;
    args.x = from.get();
    args.out = to.get();
    return sennit_comm_all_reduce(id, &args);
  };
  {
    const Rank alone(kCpu, 0, 1, 64, 1);
    id = alone.id();
    expect_refusal(reduce(small, small_out), SENNIT_INVALID_VALUE, "comm: it is not connected");
    alone.connect(&alone.handle());
    expect_refusal(reduce(large, large_out), SENNIT_UNSUPPORTED, "x: expected at most max_bytes");
    expect_refusal(reduce(small, large_out), SENNIT_INVALID_VALUE, "out");
    EXPECT_NE(reduce(strided, small_out), SENNIT_OK);
    expect_refusal(sennit_comm_all_gather(id, nullptr), SENNIT_INVALID_VALUE, "args");
    expect_refusal(sennit_comm_agree(id, 5, nullptr), SENNIT_INVALID_VALUE, "op");
    EXPECT_EQ(out[0], 0);
    EXPECT_EQ(reduce(small, small_out), SENNIT_OK);
    EXPECT_EQ(out[0], 1);
  }
  expect_refusal(reduce(small, small_out), SENNIT_INVALID_VALUE, "comm: expected an open");
}

// That it fails also shows that peers read a registered input where it lies.
TEST(CommAbi, ABufferThatAPeerHasNotAttachedIsAnError) {
  const Rank ranks[] = {{kCpu, 0, 2, 64, 10}, {kCpu, 1, 2, 64, 10}};
  const sennit_comm_handle handles[] = {ranks[0].handle(), ranks[1].handle()};
  for (const Rank& rank : ranks) rank.connect(handles);
  float x[2][4] = {};
  sennit_comm_handle lent{};
  check(sennit_comm_register(ranks[0].id(), x[0], sizeof x[0], -1, &lent));
  const auto reduce = [&](int rank) {
    float sums[4] = {};
    const TensorView from(x[rank], kCpu, kFloat32, {4});
    const TensorView to(sums, kCpu, kFloat32, {4});
    Args args;
    args.x = from.get();
    args.out = to.get();
    expect_refusal(sennit_comm_all_reduce(ranks[rank].id(), &args), SENNIT_COMM_ERROR, "the input of rank 0");
  };
  const std::jthread peer(reduce, 1);
  reduce(0);
}

}  // namespace
}  // namespace sennit::comm
