"""All that is known of dapu 0.8.10. tests/dapu checks each claim against dapu itself."""
