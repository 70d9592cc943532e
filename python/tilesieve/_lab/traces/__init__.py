"""Timelines of the kernels: recorded on a GPU, and analysed anywhere."""
