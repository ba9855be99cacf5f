"""Scripts that the benchmarks start. They are run by path, so that the peers never see this project."""
