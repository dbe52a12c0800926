#pragma once

#include "runtime/exec/optimizer_ops.h"
#include "runtime/rpc/router.h"
#include "runtime/tensor/bundle.h"
#include "runtime/tensor/copies.h"
#include "runtime/tensor/frame.h"

/// Workers and dense shards store and fetch their state alike, as copies in host memory.
namespace tugline {

inline pb::Done store_state(State& state, const pb::StoreState& request, const BundlePtr& tensors,
                            c10::Device device = c10::kCPU) {
  const pb::StateNames& names = request.state();
  for (int i = 0; i < names.names_size(); ++i) {
    const std::string& name = names.names(i);
    assign_copy(state[name], required(tensors).tensors.at(i), home_of(name, device));
  }
  return {};
}

inline Reply<pb::StateTensors> fetch_state(const State& state, const pb::FetchState& request) {
  std::vector<at::Tensor> copies;
  for (const std::string& name : request.state().names()) {
    const auto found = state.find(name);
    copies.push_back(found != state.end() && found->second.defined()
                         ? copy_with_layout(found->second, c10::kCPU)
                         : at::Tensor());
  }
  return {.tensors = make_bundle(std::move(copies))};
}

}  // namespace tugline
