// The collectives. `comm` is a sennit_comm.
#include "ops/division.h"

namespace sennit::binding {
namespace {

struct CommCall : Call, comm::Args {
  int64_t comm = 0;
  DivisionArguments division;

  void make_outputs(Outputs& /*outputs*/) override {}
  void prepare(Context& context) override {
    stream = context.stream();
    sizes = division.data();
    size_count = division.count();
  }
};

struct Collective final : CommCall {
  int kind = SENNIT_COMM_ALL_REDUCE;

  void make_outputs(Outputs& outputs) override {
    const Sizes given = outputs.sizes("x", x);
    if (kind == SENNIT_COMM_ALL_REDUCE) return outputs.make(out, {x->dtype, given});
    const size_t split = comm::split_dimension(given, dim);
    const comm::Division ranks = division.read(outputs).value_or(comm::Division(0, 1, std::nullopt));
    outputs.make(out, {x->dtype, kind == SENNIT_COMM_ALL_GATHER ? ranks.gathered(given, split)
                                                                : ranks.scattered(given, split)});
  }

  sennit_status run() override {
    // In the order of SENNIT_COMM_ALL_REDUCE and the rest.
    constexpr std::array kFunctions{sennit_comm_all_reduce, sennit_comm_all_gather,
                                    sennit_comm_reduce_scatter};
    return kFunctions.at(kind)(comm, this);
  }
};

void declare_collective(const char* name, int kind) {
  Declare<Collective> op(name);
  op.declaration.is_collective = true;
  op.declaration.takes_any_type = kind == SENNIT_COMM_ALL_GATHER;
  op.call.kind = kind;
  op.input("x", op.call.x, Form::kElements);
  op.input("comm", op.call.comm);
  if (kind != SENNIT_COMM_ALL_REDUCE) {
    op.input("dim", op.call.dim);
    op.call.division.declare(op, 1);
  }
  op.output("out", op.call.out, Form::kElements);
}

struct Agree final : CommCall {
  int32_t op = 0;

  sennit_status run() override { return sennit_comm_agree(comm, op, this); }
};

void declare_agree() {
  Declare<Agree> op("sennit_comm_agree", Forms::kOut);
  op.declaration.is_collective = true;
  op.declaration.takes_any_type = true;
  op.input("x", op.call.x, Form::kAsItIs);
  op.input("comm", op.call.comm);
  op.input("dim", op.call.dim);
  op.input("op", op.call.op);
  op.call.division.declare_sizes(op, 1);
}

struct Spoil final : CommCall {
  sennit_status run() override { return sennit_comm_spoil(comm, this); }
};

void declare_spoil() {
  Declare<Spoil> op("sennit_comm_spoil", Forms::kOut);
  op.declaration.is_collective = true;
  op.declaration.takes_any_type = true;
  op.output("out", op.call.out, Form::kAsItIs);
  op.input("comm", op.call.comm);
}

SENNIT_DECLARES void declare_comm() {
  declare_collective("sennit_comm_all_reduce", SENNIT_COMM_ALL_REDUCE);
  declare_collective("sennit_comm_all_gather", SENNIT_COMM_ALL_GATHER);
  declare_collective("sennit_comm_reduce_scatter", SENNIT_COMM_REDUCE_SCATTER);
  declare_agree();
  declare_spoil();
}

}  // namespace
}  // namespace sennit::binding
