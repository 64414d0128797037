#include "runtime/torch_call.h"

namespace sennit::binding {

std::span<const OptionalTensor> TorchCall::run() {
  if (!staging_.has_tensors())
    fail(SENNIT_INVALID_TYPE, "{}: expected a tensor, got None", signature_.arguments[0]->name);
  scope_.emplace(staging_.device());
  if (signature_.is_functional) frame_.call().make_outputs(*this);
  frame_.call().prepare(*this);
  staging_.run(frame_.call());
  return results_;
}

const DLTensor* TorchCall::add(const Field& field, const std::string& name, OptionalTensor tensor) {
  if (!tensor && field.is_optional) return nullptr;
  return staging_.add(name.c_str(), tensor ? std::move(*tensor) : Tensor(), field.form,
                      field.role == Role::kOutput, field.replaced);
}

void TorchCall::make(const DLTensor*& member, const Output& output) {
  const size_t place = frame_.place_of(&member, signature_.results);
  const Field& field = *signature_.results[place];
  member = add(field, field.name, results_[place].emplace(allocate(staging_.device(), output)));
}

void* TorchCall::allocate_workspace(size_t bytes) {
  return workspace_.emplace(allocate(staging_.device(), workspace_of(bytes))).mutable_data_ptr();
}

const DLTensor* TorchCall::one() {
  Tensor value = allocate(staging_.device(), {kFloat32, {}});
  torch::stable::fill_(value, 1);
  return staging_.add("one", std::move(value), Form::kAsItIs, false);
}

}  // namespace sennit::binding
