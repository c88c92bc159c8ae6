"""Runnable examples. The benchmarks reuse the model example's measurements."""
