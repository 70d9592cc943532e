"""What the command is made of: workloads, benchmarks, tables and plots. Not public."""
