// Each hazard in a few lines of kernel: it is reported under every schedule, and is gone once the
// missing call is there.
#include "hazards.hpp"

namespace tilesieve::hw::sim {
namespace {

TEST_F(Hazards, ReadBeforeItsWait) {
  expect(Hazard::kRace, {"TMA load", "by reader", "wait for `filled` of stage 0, iteration 0"},
         [&](Scratchpad& shared, bool fixed) {
           if (thread_index() == 0) load(shared, RingWriter(shared.ring).expect(kTileBytes));
           if (thread_index() != 32) return;
           name_role("reader");
           if (fixed) RingReader(shared.ring).wait_filled();
           load_shared<int>(shared.at(0));
         });
}

TEST_F(Hazards, StageOverwrittenWhileWgmmaReadsIt) {
  expect<160>(Hazard::kRace, {"wgmma read", "TMA load"}, [&](Scratchpad& shared, bool fixed) {
    fill(shared);
    if (thread_index() < kWarpgroupSize) {
      Accumulator<64> d;
      multiply(shared, d);
      if (fixed) wgmma_wait<0>();
      named_barrier_arrive(1, 160);
      wgmma_wait<0>();
      return;
    }
    named_barrier_sync(1, 160);
    if (!elect_one()) return;
    load(shared, RingWriter(shared.ring).expect(kTileBytes));
    RingReader(shared.ring).wait_filled();
  });
}

TEST_F(Hazards, OneWarpsWaitDoesNotSpeakForItsWarpgroup) {
  expect<128>(Hazard::kRace, {"overwritten while", "wgmma read"},
              [&](Scratchpad& shared, bool fixed) {
                fill(shared);
                Accumulator<64> d;
                multiply(shared, d);
                wgmma_wait<0>();
                if (fixed) sync_block();
                if (thread_index() == 0) store_shared(shared.at(0), 1);
              });
}

TEST_F(Hazards, OverwrittenWhileAStoreReadsIt) {
  expect(Hazard::kRace, {"TMA store's read", "wait_stores_read<1>"},
         [&](Scratchpad& shared, bool fixed) {
           fill(shared);
           if (thread_index() != 0) return;
           for (const int part : {0, 4}) {
             bulk_store(&output_.at(part), shared.at(4 * part), 16);
             commit_stores();
           }
           if (fixed) wait_stores_read<1>();
           store_shared(shared.at(0), 1);
           wait_stores_read<0>();
         });
}

TEST_F(Hazards, AdviceNamesTheEarliestSignal) {
  expect(Hazard::kRace, {"wait for phase 0 of the barrier"}, [](Scratchpad& shared, bool fixed) {
    if (thread_index() == 0) {
      store_shared(shared.at(0), 1);
      arrive(shared.barrier);
      RingWriter(shared.ring).publish();
    } else if (thread_index() == 32) {
      if (fixed) wait(shared.barrier, 0);
      load_shared<int>(shared.at(0));
    }
  });
}

TEST_F(Hazards, ShufflesOrderNoMemory) {
  expect<32>(Hazard::kRace, {"sync_warp between"}, [](Scratchpad& shared, bool fixed) {
    store_shared(shared.at(2 * lane_index()), std::uint16_t{1});
    shuffle_xor(0, 1);
    if (fixed) sync_warp();
    load_shared<std::uint16_t>(shared.at(2 * (lane_index() ^ 1)));
  });
}

TEST_F(Hazards, AccumulatorTouchedInFlight) {
  expect<128>(Hazard::kRegistersInFlight, {"wgmma_wait<1>"}, [&](Scratchpad& shared, bool fixed) {
    fill(shared);
    Accumulator<64> older;
    Accumulator<64> newer;
    multiply(shared, older);
    multiply(shared, newer);
    if (fixed) wgmma_wait<1>();
    older[3] = 0;
    wgmma_wait<0>();
  });
}

TEST_F(Hazards, FragmentAssignedInFlight) {
  expect<128>(Hazard::kRegistersInFlight, {"wgmma_wait<0>"}, [&](Scratchpad& shared, bool fixed) {
    fill(shared);
    Accumulator<64> d;
    Array<Fragment<BFloat16>, 1> a{};
    start_product<1>(d, a, shared.tile.rows_from(0), false);
    if (fixed) wgmma_wait<0>();
    a[0] = {};
    wgmma_wait<0>();
  });
}

TEST_F(Hazards, RegistersTouchedAfterTheFence) {
  expect<128>(Hazard::kMissingFence, {"wgmma_fence"}, [&](Scratchpad& shared, bool fixed) {
    fill(shared);
    Accumulator<64> d{};
    d[0] = 1;
    wgmma_fence();
    d[0] = 2;
    if (fixed) wgmma_fence();
    wgmma(d, shared.tile.rows_from(0)[0], shared.tile.rows_from(0)[0], true);
    wgmma_commit();
    wgmma_wait<0>();
  });
}

TEST_F(Hazards, ProxyFenceBeforeTheWriteIsNone) {
  expect<32>(Hazard::kMissingFence, {"fence_async_shared"}, [&](Scratchpad& shared, bool fixed) {
    if (!fixed) fence_async_shared();
    store_shared(shared.at(4 * lane_index()), 1.0F);
    if (fixed) fence_async_shared();
    sync_warp();
    if (!elect_one()) return;
    bulk_store(output_.data(), shared.at(0), kOutputBytes);
    commit_stores();
    wait_stores_read<0>();
  });
}

TEST_F(Hazards, WrongByteCount) {
  for (const int wrong : {kTileBytes / 2, 2 * kTileBytes}) {
    expect(Hazard::kByteCount, {"copies bring 8192"}, [&](Scratchpad& shared, bool fixed) {
      if (thread_index() == 0) {
        arrive_expecting(shared.barrier, fixed ? kTileBytes : wrong);
        load(shared, shared.barrier);
      }
      wait(shared.barrier, 0);
    });
  }
}

// A counter makes the timing right on every schedule here, but orders nothing.
TEST_F(Hazards, PhasesThatAreRightOnlyByLuck) {
  const auto lucky_order = [&](int turn, const auto& action) {
    wait_until_equal(flags_.data(), turn);
    action();
    atomic_add(flags_.data(), 1);
  };
  expect(Hazard::kPhase, {"could miss phase 0"}, [&](Scratchpad& shared, bool fixed) {
    if (thread_index() == 0) {
      arrive(shared.barrier);
      if (fixed) RingReader(shared.ring).wait_filled();
      lucky_order(1, [&] { arrive(shared.barrier); });
    } else if (thread_index() == 32) {
      lucky_order(0, [&] { wait(shared.barrier, 0); });
      RingWriter(shared.ring).publish();
    }
  });
  expect(Hazard::kPhase, {"two phases earlier"}, [&](Scratchpad& shared, bool fixed) {
    if (thread_index() == 0) {
      lucky_order(0, [&] { arrive(shared.barrier); });
      RingWriter(shared.ring).publish();
      arrive(shared.barrier);
    } else if (thread_index() == 32) {
      if (fixed) RingReader(shared.ring).wait_filled();
      lucky_order(1, [&] { wait(shared.barrier, 1); });
    }
  });
  expect(Hazard::kPhase, {"arrives before it can know"}, [&](Scratchpad& shared, bool fixed) {
    if (lane_index() != 0) return;
    if (fixed && warp_index() == 1) wait(shared.barrier, 0);
    lucky_order(warp_index(), [&] { arrive(shared.barrier); });
  });
}

TEST_F(Hazards, DeadlockNamesWhoWaitsWhere) {
  expect(Hazard::kDeadlock, {"left (block 0, warp 0", "lacks 1 of 1", "right", "32 of 64 threads"},
         [](Scratchpad& shared, bool fixed) {
           name_role(warp_index() == 0 ? "left" : "right");
           if (warp_index() == 0 && !fixed) wait(shared.barrier, 0);
           named_barrier_sync(1, 64);
         });
}

TEST_F(Hazards, WaitingForABlockThatHasNoRoom) {
  blocks_ = 3;
  expect<32>(Hazard::kDeadlock, {"no room"}, [&](Scratchpad& /*shared*/, bool fixed) {
    if (!elect_one()) return;
    const int turn = fixed ? block_index() : block_count() - 1 - block_index();
    wait_until_equal(flags_.data(), turn);
    store_release(flags_.data(), turn + 1);
  });
}

TEST_F(Hazards, FlagReleasedBeforeTheStoreLands) {
  blocks_ = 2;
  expect(Hazard::kRace, {"of output", "block 0", "block 1", "wait_stores_done"},
         [&](Scratchpad& shared, bool fixed) {
           fill(shared);
           if (thread_index() != 0) return;
           wait_until_equal(flags_.data(), block_index());
           fence_async_global();
           (block_index() == 0 ? bulk_store(output_.data(), shared.at(0), 16)
                               : bulk_add(output_.data(), shared.at(0), 16));
           commit_stores();
           fixed ? wait_stores_done<0>() : wait_stores_read<0>();
           store_release(flags_.data(), block_index() + 1);
         });
}

TEST_F(Hazards, UnwrittenMemory) {
  expect<32>(Hazard::kUnwritten, {"byte 2 of shared memory"}, [](Scratchpad& shared, bool fixed) {
    if (!elect_one()) return;
    store_shared(shared.at(0), std::uint16_t{1});
    if (fixed) store_shared(shared.at(2), std::uint16_t{1});
    load_shared<int>(shared.at(0));
  });
  expect<32>(Hazard::kUnwritten, {"byte 0 of output"}, [&](Scratchpad& /*shared*/, bool fixed) {
    if (!elect_one()) return;
    if (fixed) store_global(output_.data(), 1.0F);
    load_global(output_.data());
  });
}

TEST_F(Hazards, OutsideMemory) {
  expect<32>(Hazard::kOutOfBounds, {"output, which has 64"},
             [&](Scratchpad& /*shared*/, bool fixed) {
               if (lane_index() < (fixed ? 16 : 17)) store_global(&output_.at(lane_index()), 1.0F);
             });
  expect<32>(Hazard::kOutOfBounds, {"the input"}, [&](Scratchpad& /*shared*/, bool fixed) {
    if (!fixed) store_global(input_.data(), std::byte{1});
  });
  expect<32>(Hazard::kOutOfBounds, {"shared memory of"}, [](Scratchpad& shared, bool fixed) {
    if (elect_one()) store_shared(shared.at(fixed ? 0 : sizeof(Scratchpad)), 1);
  });
}

TEST_F(Hazards, ExitWithACopyInFlight) {
  expect(Hazard::kUnfinished, {"may still write"}, [&](Scratchpad& shared, bool fixed) {
    if (thread_index() == 0) load(shared, RingWriter(shared.ring).expect(kTileBytes));
    if (fixed) RingReader(shared.ring).wait_filled();
  });
  expect(Hazard::kUnfinished, {"may still read"}, [&](Scratchpad& shared, bool fixed) {
    fill(shared);
    if (thread_index() != 0) return;
    bulk_store(output_.data(), shared.at(0), 16);
    if (fixed) commit_stores();
    wait_stores_read<0>();
  });
}

TEST_F(Hazards, Misuse) {
  expect<32>(Hazard::kMisuse, {"ballot", "warp_sum"}, [](Scratchpad& /*shared*/, bool fixed) {
    if (fixed || lane_index() < 16) {
      ballot(true);
    } else {
      warp_sum(1);
    }
  });
  expect<32>(Hazard::kMisuse, {"uniform"},
             [](Scratchpad& /*shared*/, bool fixed) { uniform(fixed ? 3 : lane_index()); });
  expect<32>(Hazard::kMisuse, {"multiple of 16"}, [](Scratchpad& shared, bool fixed) {
    if (elect_one()) store_shared(shared.at(fixed ? 16 : 8), Vector<int, 4>{});
  });
}

TEST_F(Hazards, ACopyThatIsReadTooEarly) {
  const auto copy_then = [this](auto finish) {
    return [this, finish](Scratchpad& shared, bool fixed) {
      copy_async(shared.at(16 * thread_index()), input_.data());
      finish(shared, fixed);
      commit_copies();
      wait_copies<0>();
    };
  };
  const auto read = [](Scratchpad& shared, int thread) {
    load_shared<int>(shared.at(16 * thread));
  };
  expect(Hazard::kRace, {"cp.async", "commit the first, then wait_copies<0>"},
         copy_then([&](Scratchpad& shared, bool fixed) {
           if (fixed) commit_copies();
           wait_copies<0>();
           read(shared, thread_index());
         }));
  expect(Hazard::kRace, {"wait_copies<1> before the second"},
         copy_then([&](Scratchpad& shared, bool fixed) {
           commit_copies();
           commit_copies();
           fixed ? wait_copies<1>() : wait_copies<2>();
           read(shared, thread_index());
         }));
  // A barrier publishes only the copies that their threads have waited for.
  expect(Hazard::kRace, {"cp.async", "is read before"},
         copy_then([&](Scratchpad& shared, bool fixed) {
           commit_copies();
           if (fixed) wait_copies<0>();
           sync_block();
           wait_copies<0>();
           read(shared, thread_index() ^ kWarpSize);
         }));
}

TEST_F(Hazards, ProxyFenceBeforeACopyHasLandedIsNone) {
  expect<128>(Hazard::kMissingFence, {"cp.async"}, [&](Scratchpad& shared, bool fixed) {
    for (int byte = 16 * thread_index(); byte < kTileBytes; byte += 16 * 128)
      copy_async(shared.at(byte), input_.data());
    commit_copies();
    if (fixed) wait_copies<0>();
    fence_async_shared();
    wait_copies<0>();
    sync_block();
    Accumulator<64> d;
    multiply(shared, d);
    wgmma_wait<0>();
  });
}

TEST_F(Hazards, ACopyOverWhatIsStillRead) {
  expect<32>(Hazard::kRace, {"cp.async", "overwritten", "sync_block after the loads"},
             [this](Scratchpad& shared, bool fixed) {
               store_shared(shared.at(16 * thread_index()), Vector<int, 4>{});
               sync_block();
               load_shared<int>(shared.at(0));
               shuffle(0, 0);  // so that the reads come first, though it orders no memory
               if (fixed) sync_block();
               if (thread_index() == 0) {
                 copy_async(shared.at(0), input_.data());
                 commit_copies();
                 wait_copies<0>();
               }
             });
}

TEST_F(Hazards, AnExitWithACopyInFlight) {
  expect(Hazard::kUnfinished, {"wait_copies<0>"}, [this](Scratchpad& shared, bool fixed) {
    copy_async(shared.at(16 * thread_index()), input_.data());
    commit_copies();
    if (fixed) wait_copies<0>();
  });
}

TEST_F(Hazards, MoreRegistersThanWereGivenUp) {
  expect<384>(Hazard::kDeadlock, {"grow_registers"}, [](Scratchpad& /*shared*/, bool fixed) {
    if (thread_index() >= kWarpgroupSize) {
      grow_registers<240>();
    } else {
      fixed ? shrink_registers<24>() : shrink_registers<32>();
    }
  });
}

}  // namespace
}  // namespace tilesieve::hw::sim
