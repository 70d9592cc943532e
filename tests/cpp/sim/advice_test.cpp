// The suggestions that hazards_test.cpp does not meet. Each is tested by applying it.
#include "hazards.hpp"

namespace tilesieve::hw::sim {
namespace {

using Advice = Hazards;

// Depending on the schedule, the copy comes before the slower warp's load or after it.
TEST_F(Advice, AStageRefilledWhileItIsRead) {
  const auto fill_stage = [this](Scratchpad& shared) {
    copy_async(shared.at(16 * thread_index()), input_.data());
    commit_copies();
  };
  const auto read_stage = [](Scratchpad& shared) {
    load_shared<int>(shared.at(16 * (thread_index() ^ kWarpSize)));
  };
  expect(Hazard::kRace,
         {"is overwritten while it may still be read", "first:  load", "second: cp.async",
          "fix:    sync_block after the loads from this stage, before the copy that refills it"},
         [&](Scratchpad& shared, bool fixed) {
           fill_stage(shared);
           wait_copies<0>();
           sync_block();
           read_stage(shared);
           if (fixed) sync_block();
           fill_stage(shared);
           wait_copies<0>();
         });
  expect(Hazard::kRace, {"if the load is meant to see the new bytes, wait_copies and sync_block"},
         [&](Scratchpad& shared, bool fixed) {
           fill_stage(shared);
           wait_copies<0>();
           sync_block();
           fill_stage(shared);
           if (fixed) {
             wait_copies<0>();
             sync_block();
           }
           read_stage(shared);
           wait_copies<0>();
         });
}

TEST_F(Advice, NoSignalAtAll) {
  expect(Hazard::kRace, {"arrive on a barrier, and wait for that"},
         [](Scratchpad& shared, bool fixed) {
           if (lane_index() != 0) return;
           if (fixed && warp_index() == 1) wait(shared.barrier, 0);
           store_shared(shared.at(0), 1);
           if (fixed && warp_index() == 0) arrive(shared.barrier);
         });
  blocks_ = 2;
  expect(Hazard::kRace, {"release a flag, and wait for that"},
         [&](Scratchpad& /*shared*/, bool fixed) {
           if (thread_index() != 0) return;
           if (fixed) wait_until_equal(flags_.data(), block_index());
           store_global(output_.data(), 1.0F);
           if (fixed) store_release(flags_.data(), block_index() + 1);
         });
}

// The report has two suggestions, and either is enough.
TEST_F(Advice, AReleaseThatComesTooEarly) {
  for (const bool moves_the_release : {true, false}) {
    expect(Hazard::kRace,
           {"comes too early: give it after the first", "wait for phase 0 of the barrier"},
           [&](Scratchpad& shared, bool fixed) {
             if (thread_index() == 0) store_shared(shared.at(0), 0);
             sync_block();
             if (thread_index() == 0) {
               if (fixed && moves_the_release) load_shared<int>(shared.at(0));
               RingWriter(shared.ring).publish();
               if (!fixed || !moves_the_release) load_shared<int>(shared.at(0));
               arrive(shared.barrier);
             } else if (thread_index() == 32) {
               RingReader(shared.ring).wait_filled();
               if (fixed && !moves_the_release) wait(shared.barrier, 0);
               store_shared(shared.at(0), 1);
             }
           });
  }
}

// A counter makes the second load come between the wait and the read, but orders nothing.
TEST_F(Advice, ALoadOverAStageThatNothingHasRead) {
  expect(Hazard::kRace, {"before it, wait for `emptied` of stage 0, iteration 0"},
         [&](Scratchpad& shared, bool fixed) {
           Barrier& filled = shared.ring.filled[0];
           Barrier& emptied = shared.ring.emptied[0];
           if (thread_index() == 0) {
             for (int phase = 0; phase < 2; ++phase) {
               fixed ? wait(emptied, phase ^ 1) : wait_until_equal(flags_.data(), phase);
               arrive_expecting(filled, kTileBytes);
               load(shared, filled);
               if (phase == 1) atomic_add(flags_.data(), 1);
               wait(filled, phase);
             }
           } else if (thread_index() == 32) {
             wait(filled, 0);
             atomic_add(flags_.data(), 1);
             if (!fixed) wait_until_equal(flags_.data(), 2);
             load_shared<int>(shared.at(0));
             fence_async_shared();
             arrive(emptied);
           }
         });
}

TEST_F(Advice, AWgmmaThatIsNotWaitedFor) {
  expect<128>(Hazard::kUnfinished, {"wgmma_wait<0> before the exit"},
              [&](Scratchpad& shared, bool fixed) {
                fill(shared);
                Accumulator<64> d;
                multiply(shared, d);
                if (fixed) wgmma_wait<0>();
              });
}

TEST_F(Advice, ABarrierThatIsNotReady) {
  const auto set_up = [](Scratchpad& shared) { init_barrier(shared.ring.filled[1], 1); };
  expect<32>(Hazard::kRace, {"sync_block between the two"}, [&](Scratchpad& shared, bool fixed) {
    if (thread_index() == 0) set_up(shared);
    shuffle(0, 0);
    if (fixed) sync_block();
    if (thread_index() == 1) arrive(shared.ring.filled[1]);
  });
  expect<32>(Hazard::kMissingFence, {"fence_barrier_init after it"},
             [&](Scratchpad& shared, bool fixed) {
               if (thread_index() != 0) return;
               set_up(shared);
               if (fixed) fence_barrier_init();
               arrive_expecting(shared.ring.filled[1], kTileBytes);
               load(shared, shared.ring.filled[1]);
               wait(shared.ring.filled[1], 0);
             });
}

TEST_F(Advice, TmaAfterAnOrdinaryStore) {
  expect<32>(Hazard::kMissingFence, {"fence_async_global"}, [&](Scratchpad& shared, bool fixed) {
    if (thread_index() != 0) return;
    store_global(reinterpret_cast<Vector<float, 4>*>(output_.data()), {});
    if (fixed) fence_async_global();
    bulk_load(shared.at(0), output_.data(), 16, RingWriter(shared.ring).expect(16));
    RingReader(shared.ring).wait_filled();
  });
}

TEST_F(Advice, AKernelThatStartsEarly) {
  launch_.starts_early = true;
  expect<32>(Hazard::kRace, {"wait_for_previous_kernel"}, [&](Scratchpad& /*shared*/, bool fixed) {
    if (fixed) wait_for_previous_kernel();
    load_global(input_.data());
  });
}

TEST_F(Advice, ABlockThatExitsBeforeItsVisitor) {
  blocks_ = launch_.cluster_blocks = 2;
  expect<32>(Hazard::kUnfinished, {"must first wait for it"}, [](Scratchpad& shared, bool fixed) {
    sync_cluster();
    if (thread_index() != 0) return;
    if (cluster_rank() == 0) arrive_at(1, shared.barrier);
    if (cluster_rank() == 1 && fixed) wait(shared.barrier, 0);
  });
}

}  // namespace
}  // namespace tilesieve::hw::sim
