// Serves an exported language model in two stages, without Python. It prints the shape of the
// logits for a prompt, and up to eight tokens that follow.
// Run it as: build/examples/next_tokens python/tugline/tugline-node MODEL_DIR TOKEN...

#include <ATen/ops/tensor.h>

#include <iostream>

#include "actors/dist_model.h"

namespace {

void serve(const std::string& node_program, const std::string& folder,
           const std::vector<int64_t>& prompt) {
  tugline::DistModel model(
      {.model_dir = folder, .pp_degree = 2, .job = {.node_program = node_program}});
  model.init();
  for (const auto& output : model.run({{"input_ids", at::tensor(prompt, at::kLong).unsqueeze(0)}}))
    std::cout << output.name << ' ' << output.data.sizes() << '\n';

  tugline::pb::Generation generation;
  generation.mutable_prompt()->Assign(prompt.begin(), prompt.end());
  generation.set_max_new_tokens(8);
  const auto sequence = model.generate(generation);
  while (const auto token = sequence->next_token()) std::cout << *token << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc < 4) throw std::invalid_argument("usage: next_tokens NODE_PROGRAM MODEL_DIR TOKEN...");
    std::vector<int64_t> prompt;
    for (int i = 3; i < argc; ++i) prompt.push_back(std::stoll(argv[i]));
    serve(argv[1], argv[2], prompt);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
