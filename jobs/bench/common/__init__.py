"""What the benchmarks share: workloads, their files, and running and reading a job."""
