// The collectives. `comm` is a sennit_comm.
#include "declaration/declaration.h"
#include "ops/comm/shapes.h"

namespace sennit::binding {
namespace {

struct CommCall : Call, comm::Args {
  int64_t comm = 0;

  void make_outputs(Outputs& /*outputs*/) override {}
  void prepare(Context& context) override { stream = context.stream(); }
};

struct Collective final : CommCall {
  int kind = SENNIT_COMM_ALL_REDUCE;
  int32_t world_size = 1;  // no upper bound: the route through torch.distributed asks for shapes too

  void make_outputs(Outputs& outputs) override {
    if (world_size < 1) fail(SENNIT_INVALID_VALUE, "world_size: expected at least 1, got {}", world_size);
    const Sizes sizes = outputs.sizes("x", x);
    if (kind == SENNIT_COMM_ALL_REDUCE) return outputs.make(out, {x->dtype, sizes});
    const auto shape = kind == SENNIT_COMM_ALL_GATHER ? comm::gathered_shape : comm::scattered_shape;
    outputs.make(out, {x->dtype, shape(sizes, comm::split_dimension(sizes, dim), world_size)});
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
    op.selector("world_size", op.call.world_size);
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
