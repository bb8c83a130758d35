"""The `featuredb` command and the benchmarks. They use only featuredb's public names."""
