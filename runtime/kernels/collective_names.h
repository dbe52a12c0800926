#pragma once

/// The ops that sharding inserts, for code that needs no tensors.
namespace tugline {

inline constexpr const char* kAllReduceOp = "tugline::all_reduce";
inline constexpr const char* kAllGatherOp = "tugline::all_gather";
inline constexpr const char* kOwnIdsOp = "tugline::own_ids";
inline constexpr const char* kTakeShareOp = "tugline::take_share";

}  // namespace tugline
