#include <gtest/gtest.h>

#include <array>
#include <memory>
#include <vector>

#include "core/buffer.hpp"
#include "fake_cuda.hpp"
#include "tilesieve/allocator.hpp"

namespace tilesieve {
namespace {

using Streams = std::vector<cudaStream_t>;

Queue queue_of(CUstream_st& stream) { return Queue::of(Device::cuda(), &stream); }

void use(const std::shared_ptr<Buffer>& buffer, Access access, CUstream_st& stream) {
  const Buffer::Use bracket(buffer, access, queue_of(stream));
}

std::shared_ptr<Buffer> written_on(CUstream_st& stream) {
  auto buffer = Buffer::allocate(64, queue_of(stream));
  use(buffer, Access::kWrite, stream);
  return buffer;
}

// Whether `data` is still allocated after an allocation on `stream`, which frees what it can.
bool survives_allocation(void* data, CUstream_st& stream) {
  Buffer::allocate(1, queue_of(stream));
  return fake_cuda::allocations.contains(data);
}

class GpuBuffer : public testing::Test {
 protected:
  // Once all is idle, everything must go but the last allocation itself.
  void TearDown() override {
    graph.destroy();
    set_allocator({});
    for (CUstream_st& stream : streams) stream = {.busy = false};
    survives_allocation(nullptr, a);
    EXPECT_EQ(fake_cuda::allocations.size(), 1);
    EXPECT_EQ(gpu_bytes_held(), 1);
    EXPECT_EQ(fake_cuda::events, 0);
    fake_cuda::host_waits = 0;
  }

  std::array<CUstream_st, 100> streams;
  CUstream_st& a = streams[0];
  CUstream_st& b = streams[1];
  CUstream_st& c = streams[2];
  CUgraph_st graph;
};

TEST_F(GpuBuffer, ReadersWaitForTheWriterAlone) {
  const auto buffer = written_on(a);
  for (CUstream_st* reader : {&a, &b, &c}) use(buffer, Access::kRead, *reader);
  EXPECT_EQ(a.waited_for, Streams{});
  EXPECT_EQ(b.waited_for, Streams{&a});
  EXPECT_EQ(c.waited_for, Streams{&a});
  EXPECT_EQ(fake_cuda::host_waits, 0);
}

TEST_F(GpuBuffer, AWriterWaitsForEveryone) {
  const auto buffer = written_on(a);
  use(buffer, Access::kRead, b);
  use(buffer, Access::kWrite, c);
  EXPECT_EQ(c.waited_for, (Streams{&a, &b}));
}

TEST_F(GpuBuffer, MemoryOutlivesWorkOnOtherStreams) {
  auto buffer = written_on(a);
  void* const data = buffer->data();
  use(buffer, Access::kRead, b);
  buffer.reset();
  EXPECT_TRUE(survives_allocation(data, a));
  b.busy = false;
  EXPECT_FALSE(survives_allocation(data, a));
}

TEST_F(GpuBuffer, AStreamFarBehindTheHostCausesNoGrowth) {
  for (int call = 0; call < 100; ++call) use(written_on(a), Access::kRead, a);
  EXPECT_EQ(gpu_bytes_held(), 64);
}

TEST_F(GpuBuffer, FinishedStreamsAreForgotten) {
  const auto buffer = written_on(a);
  for (CUstream_st& stream : streams) {
    stream.busy = &stream == &a;
    use(buffer, Access::kRead, stream);
  }
  EXPECT_LE(fake_cuda::events, 17);
  EXPECT_EQ(streams.back().waited_for, Streams{&a});
}

TEST_F(GpuBuffer, AGraphKeepsMemoryAlive) {
  auto buffer = written_on(a);
  void* const data = buffer->data();
  a.busy = false;
  b.graph = &graph;
  use(buffer, Access::kRead, b);
  use(buffer, Access::kRead, b);
  b.graph = nullptr;
  EXPECT_EQ(graph.objects.size(), 1);
  EXPECT_EQ(fake_cuda::host_waits, 0);

  buffer.reset();
  EXPECT_TRUE(survives_allocation(data, a));
  graph.destroy();
  EXPECT_FALSE(survives_allocation(data, a));
}

TEST_F(GpuBuffer, EventsNeverCrossTheEdgeOfACapture) {
  const auto earlier = written_on(a);
  b.graph = c.graph = &graph;
  use(earlier, Access::kRead, b);
  EXPECT_EQ(b.waited_for, Streams{});
  EXPECT_EQ(fake_cuda::host_waits, 1);

  const auto inside = written_on(b);
  use(inside, Access::kRead, c);
  EXPECT_EQ(c.waited_for, Streams{&b});

  use(inside, Access::kWrite, a);
  EXPECT_EQ(a.waited_for, Streams{});
}

class BorrowedBuffer : public GpuBuffer {
 protected:
  void SetUp() override {
    set_allocator([this](std::size_t bytes, Device, Stream) {
      auto memory = std::make_shared<std::vector<char>>(bytes);
      if (bytes == 64) loan = memory;
      return bytes == 64 ? std::shared_ptr<void>(memory, memory->data()) : nullptr;
    });
  }

  std::weak_ptr<void> loan;
};

TEST_F(BorrowedBuffer, GoesBackAtOnceIfOnlyItsOwnStreamUsedIt) {
  auto buffer = written_on(a);
  EXPECT_FALSE(loan.expired());
  EXPECT_FALSE(fake_cuda::allocations.contains(buffer->data()));
  buffer.reset();
  EXPECT_TRUE(loan.expired());
}

TEST_F(BorrowedBuffer, OutlivesWorkOnOtherStreams) {
  use(written_on(a), Access::kRead, b);
  a.busy = false;
  survives_allocation(nullptr, b);  // the allocator would hand it out again on a
  EXPECT_FALSE(loan.expired());
  b.busy = false;
  survives_allocation(nullptr, c);
  EXPECT_TRUE(loan.expired());
}

TEST_F(BorrowedBuffer, NeverGoesBackFromAGraphsDestructor) {
  auto buffer = written_on(a);
  b.graph = &graph;
  use(buffer, Access::kRead, b);
  b.graph = nullptr;
  buffer.reset();
  graph.destroy();
  EXPECT_FALSE(loan.expired());
  survives_allocation(nullptr, a);
  EXPECT_TRUE(loan.expired());
}

TEST_F(BorrowedBuffer, IsNotAskedForDuringACapture) {
  a.graph = &graph;
  const auto buffer = written_on(a);
  EXPECT_TRUE(fake_cuda::allocations.contains(buffer->data()));
}

}  // namespace
}  // namespace tilesieve
