#pragma once

#include <string_view>

#include "runtime/serving/call.h"

/// What the calls of `run` and of `generate` both need to feed a program.
namespace tugline {

inline constexpr std::string_view kMaskInput = "attention_mask";

/// Each token id counts as a row, and so do about a thousand numbers of any other input.
int64_t rows_of(const std::vector<at::Tensor>& feeds);
std::vector<at::Tensor> copies_of(std::vector<at::Tensor> tensors);
at::Tensor as_row(std::span<const int64_t> tokens);
/// The cached and the new tokens, with which the feeds of a decoder that is not paged begin.
std::vector<at::Tensor> decoder_feeds(std::span<const int64_t> tokens,
                                      const pb::BatchMember& member);
bool takes_token_ids(const pb::ExportedModel& model);

}  // namespace tugline
