"""The gate's rules. Each function yields findings for one task."""
