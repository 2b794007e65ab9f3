"""The base, which is the revision that production runs, and how the project differs from it."""
