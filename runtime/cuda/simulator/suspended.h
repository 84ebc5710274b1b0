// A block that waits at the grid's barrier, while the others run. All blocks use the same stacks
// and the same shared memory, so it keeps copies of its own.
#pragma once
#include <vector>

#include "fiber.h"
#include "state.h"

namespace sim {

struct SuspendedThread {
  Context context;
  char *lowest;  // of the part of its stack that is in use
  std::vector<char> stack;
};

struct SuspendedBlock {
  std::vector<SuspendedThread> threads;
  SharedImage shared;
};

}  // namespace sim
