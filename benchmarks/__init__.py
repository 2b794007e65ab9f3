"""Whole-process timings against Tavern and dlt, and at two sizes. See docs/performance.md."""
