// The one owner of the workspace's layout.
#pragma once

#include <cstdint>
#include <vector>

#include "call.h"

namespace laguna {

struct WorkspaceLayout {
  int64_t bytes;
  std::vector<int64_t> guards;  // where each run of bytes that no kernel may touch starts
};

// Cuts the call into chunks and windows, so that each needs about `reused_bytes` at most, and points
// its buffers into `scratch`. With guards, as in tests, no buffer takes another's place.
WorkspaceLayout lay_out_workspace(Call& call, uint8_t* scratch, int64_t reused_bytes, int guard_bytes);

// Enough for this call, and for any with fewer rows on the same schedule.
int64_t workspace_bound(Call call, int64_t reused_bytes, int guard_bytes);

}  // namespace laguna
