"""Users' CUDA programs on the simulator."""
