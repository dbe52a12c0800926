#pragma once

#include "messages/cluster.pb.h"
#include "runtime/exec/optimizer_ops.h"
#include "runtime/rpc/post.h"
#include "runtime/tensor/bundle.h"
#include "runtime/tensor/copies.h"
#include "runtime/tensor/frame.h"

/// How the residents that hold dense state take it in and hand it out: always as copies,
/// which travel on the host.
namespace tugline {

inline Letter store_state(State& state, const pb::StateNames& names, const TensorBundle& bundle,
                          c10::Device device = c10::kCPU) {
  for (int i = 0; i < names.names_size(); ++i) {
    const std::string& name = names.names(i);
    assign_copy(state[name], bundle.tensors.at(i), home_of(name, device));
  }
  return {};
}

inline Letter fetch_state(const State& state, const pb::StateNames& names) {
  std::vector<at::Tensor> copies;
  for (const std::string& name : names.names()) {
    const auto found = state.find(name);
    copies.push_back(found != state.end() && found->second.defined()
                         ? copy_with_layout(found->second, c10::kCPU)
                         : at::Tensor());
  }
  return {.bundle = make_bundle(std::move(copies))};
}

}  // namespace tugline
