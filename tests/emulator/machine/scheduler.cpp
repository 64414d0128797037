// Runs launches on one thread, with a fibre for each lane.
//
// A seed decides everything: the order in which blocks start, which resident wave runs next and for how
// long, the order of its lanes, and which launches lag. A lane runs until it exchanges, meets a barrier or
// touches an atomic.
#include <cstdio>
#include <list>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>

#include "fibre.h"
#include "lane.h"
#include "shared_memory.h"

alignas(1024) thread_local std::byte sennit::gpu::launch_shared[kLaunchSharedBytes];

namespace emulator {

const Position* position;

// A kernel takes one struct by value. Any of more than 16 bytes is passed in memory, so this one can stand
// for them all.
struct Argument {
  std::byte bytes[1024];
};

// As Python describes one.
struct Launch {
  void (*entry)(Argument);
  Argument argument;
  uint32_t blocks;
  uint32_t threads;
  uint32_t shared_bytes;
  uint32_t lanes;
  uint32_t resident;  // the most blocks that run at a time
};

namespace {

enum class State { kReady, kExchanging, kAtBarrier, kEnded };

struct Lane {
  Position position;
  const Launch* launch;
  State state = State::kReady;
  Combine combine = nullptr;
  void* record = nullptr;
  std::unique_ptr<Fibre> fibre{};  // from its first turn to its end
};

struct Wave {
  std::span<Lane> lanes;
  State state = State::kReady;  // never kExchanging
  uint64_t changes_seen = 0;
  int idle_reads = 0;  // since then
};

struct Block {
  SharedMemory shared;
  std::vector<Lane> lanes{};
  std::vector<Wave> waves{};
};

struct Grid {
  const Launch* launch;
  std::span<std::byte> declared_shared;
  std::vector<uint32_t> waiting;
  size_t slowness;  // it takes one in this many of its turns
  std::list<Block> resident{};
};

struct Machine {
  std::mt19937_64 random;
  std::list<Grid> grids;
  std::vector<std::unique_ptr<Fibre>> spare_fibres;
  Lane* running = nullptr;
  bool has_read = false;  // in this step
  uint64_t changes = 0;
  uint64_t now = 1;
  uint64_t stuck_for = 0;
  std::string error;
} machine;

size_t below(size_t count) { return machine.random() % count; }

template <class Container>
auto any_of(Container& items) {
  return std::next(items.begin(), static_cast<ptrdiff_t>(below(items.size())));
}

void suspend(State state) {
  machine.running->state = state;
  machine.running->fibre->suspend();
}

void run_lanes_forever() {
  for (;;) {
    machine.running->launch->entry(machine.running->launch->argument);
    suspend(State::kEnded);
  }
}

[[noreturn]] void stop(const Position& at, const std::string& what) {
  throw std::runtime_error("block " + std::to_string(at.block) + ", thread " + std::to_string(at.thread) +
                           ": " + what);
}

void run(Lane& lane) {
  auto& spare = machine.spare_fibres;
  if (!lane.fibre) {
    if (spare.empty()) spare.push_back(std::make_unique<Fibre>(run_lanes_forever));
    lane.fibre = std::move(spare.back());
    spare.pop_back();
  }
  machine.running = &lane;
  position = &lane.position;
  lane.fibre->resume();
  machine.running = nullptr;
  if (!machine.error.empty()) stop(lane.position, machine.error);
  if (lane.state == State::kEnded) spare.push_back(std::move(lane.fibre));
}

// When no lane is ready: completes what they all wait at, or ends the wave.
void converge(Wave& wave) {
  void* records[64] = {};
  const Lane* first = nullptr;
  for (size_t i = 0; i < wave.lanes.size(); ++i) {
    Lane& lane = wave.lanes[i];
    if (lane.state == State::kEnded) continue;
    first = first != nullptr ? first : &lane;
    if (lane.combine != first->combine) stop(lane.position, "its wave diverges at an exchange or a barrier");
    records[i] = lane.record;
  }
  if (first == nullptr || first->state == State::kAtBarrier) {
    wave.state = first == nullptr ? State::kEnded : State::kAtBarrier;
    if (first == nullptr) note_change();
    return;
  }
  position = &first->position;
  first->combine(records, static_cast<int>(first->launch->lanes));
  for (Lane& lane : wave.lanes) lane.state = lane.state == State::kEnded ? lane.state : State::kReady;
}

// Gives each ready lane a turn.
void step(Wave& wave) {
  const size_t shuffle = below(64);
  bool any_ready = false;
  machine.has_read = false;
  for (size_t i = 0; i < 64; ++i) {
    if ((i ^ shuffle) >= wave.lanes.size()) continue;
    Lane& lane = wave.lanes[i ^ shuffle];
    if (lane.state == State::kReady) run(lane);
    any_ready |= lane.state == State::kReady;
  }
  if (!any_ready) converge(wave);
  if (wave.changes_seen != machine.changes) wave.idle_reads = 0;
  wave.changes_seen = machine.changes;
  wave.idle_reads += machine.has_read ? 1 : 0;
}

// The waves that can run, once a barrier that all have reached is open.
std::vector<Wave*> ready_waves(Block& block) {
  const bool opens = std::ranges::count(block.waves, State::kReady, &Wave::state) == 0;
  std::vector<Wave*> ready;
  for (Wave& wave : block.waves) {
    if (opens && wave.state == State::kAtBarrier) {
      wave.state = State::kReady;
      for (Lane& lane : wave.lanes) lane.state = lane.state == State::kEnded ? lane.state : State::kReady;
    }
    if (wave.state == State::kReady) ready.push_back(&wave);
  }
  return ready;
}

// Lets a few waves run, each for one step or for hundreds. False when the block has ended.
bool take_turn(Block& block) {
  block.shared.restore();
  std::vector<Wave*> ready = ready_waves(block);
  for (size_t turns = 1 + below(16); turns > 0 && !ready.empty(); --turns) {
    Wave& wave = **any_of(ready);
    for (size_t steps = size_t{1} << below(10); steps > 0 && wave.state == State::kReady; --steps) {
      step(wave);
      if (wave.idle_reads > 0 && machine.has_read && below(2) == 0) break;
    }
    ready = ready_waves(block);
  }
  block.shared.save();
  if (block.shared.overrun()) stop(block.lanes[0].position, "the block wrote past its shared memory");
  return !ready.empty();
}

void admit_blocks(Grid& grid) {
  const Launch& launch = *grid.launch;
  for (; !grid.waiting.empty() && grid.resident.size() < launch.resident; grid.waiting.pop_back()) {
    Block& block = grid.resident.emplace_back(Block{{grid.declared_shared, launch.shared_bytes}});
    for (uint32_t thread = 0; thread < launch.threads; ++thread)
      block.lanes.push_back(
          {{thread, grid.waiting.back(), launch.threads, launch.blocks, &launch.argument}, &launch});
    for (uint32_t first = 0; first < launch.threads; first += launch.lanes)
      block.waves.push_back({{&block.lanes[first], std::min(launch.lanes, launch.threads - first)}});
  }
}

// A lane of a wave that polls, if every wave that can run has long done nothing else.
const Lane* stuck_lane() {
  constexpr int kManyReads = 512;
  const Lane* stuck = nullptr;
  for (const Grid& grid : machine.grids) {
    for (const Block& block : grid.resident) {
      for (const Wave& wave : block.waves) {
        if (wave.state != State::kReady) continue;
        if (wave.changes_seen != machine.changes || wave.idle_reads < kManyReads) return nullptr;
        stuck = wave.lanes.data();
      }
    }
  }
  return stuck;
}

// Ever faster, so that bounded waits end, and in the order of their bounds.
void pass_time_if_stuck() {
  constexpr uint64_t kLongerThanAnyBound = 10'000'000'000'000'000;
  const Lane* stuck = stuck_lane();
  if (stuck == nullptr) return;
  const uint64_t passed = 1'000'000 + machine.stuck_for / 128;
  machine.now += passed;
  machine.stuck_for += passed;
  if (machine.stuck_for > kLongerThanAnyBound) stop(stuck->position, "deadlock: every resident wave waits");
}

const Launch* run_until_one_ends() {
  for (;;) {
    const auto grid = any_of(machine.grids);
    if (below(grid->slowness) != 0) continue;
    if (const auto block = any_of(grid->resident); !take_turn(*block)) grid->resident.erase(block);
    admit_blocks(*grid);
    if (grid->resident.empty()) {
      const Launch* launch = grid->launch;
      machine.grids.erase(grid);
      return launch;
    }
    pass_time_if_stuck();
  }
}

}  // namespace

void barrier() {
  machine.running->combine = nullptr;
  suspend(State::kAtBarrier);
}

void exchange(Combine combine, void* record) {
  machine.running->combine = combine;
  machine.running->record = record;
  suspend(State::kExchanging);
}

void before_write() { suspend(State::kReady); }

void before_read() {
  suspend(State::kReady);
  machine.has_read = true;
}

void note_change() {
  ++machine.changes;
  machine.stuck_for = 0;
}

uint64_t nanoseconds() { return machine.now; }

void fail(const char* what) {
  if (machine.running == nullptr) stop(*position, what);
  machine.error = what;
  for (;;) suspend(State::kReady);
}

// What the sanitizer's checks in a kernel call.
extern "C" {
void __ubsan_handle_type_mismatch_minimal() { fail("a misaligned access"); }
void __ubsan_handle_out_of_bounds_minimal() { fail("an index past its array"); }
void __ubsan_handle_shift_out_of_bounds_minimal() { fail("a shift past its type's width"); }
}

// One thread makes all these calls while any launch is unfinished.
extern "C" {

void emulator_seed(uint64_t seed) { machine.random.seed(seed); }

// `launch` must last until it ends.
void emulator_start(const Launch* launch) {
  std::vector<uint32_t> order(launch->blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), machine.random);
  const auto declared = thread_local_segment(reinterpret_cast<const void*>(launch->entry));
  admit_blocks(machine.grids.emplace_back(Grid{launch, declared, std::move(order), below(3) == 0 ? 8U : 1U}));
}

// Runs all that have started until one ends, and returns it. After an error it drops them all.
const Launch* emulator_run(char* error, size_t error_bytes) {
  try {
    return run_until_one_ends();
  } catch (const std::exception& thrown) {
    std::snprintf(error, error_bytes, "%s", thrown.what());
    machine.grids.clear();
    machine.error.clear();
    note_change();
    return nullptr;
  }
}
}

}  // namespace emulator
