// GNU OpenMP keeps a pool of threads for each thread that has run a parallel region. A forked child
// inherits the pool without its threads, and its first region would wait for them for ever. So the
// pool is ended just before a fork, and parent and child each start a new one when they need it.
#include <omp.h>
#include <pthread.h>

namespace tilesieve {
namespace {

[[gnu::constructor]] void end_thread_pool_before_forks() {
  pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);
}

}  // namespace
}  // namespace tilesieve
