#include "attention/sm90/forward/native.cuh"

template void tilesieve::attn::sm90::run_forward<true>(const ForwardProblem&, const mask::Plan&,
                                                       void*, Stream);
