"""The benchmarks, and the lab that they and the tests run on."""
