"""Bank conflicts as Nsight Compute measures them."""
