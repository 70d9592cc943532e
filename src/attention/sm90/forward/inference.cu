#include "attention/sm90/forward/native.cuh"

template void tilesieve::attn::sm90::run_forward<false>(const ForwardProblem&, const mask::Plan&,
                                                        void*, Stream);
