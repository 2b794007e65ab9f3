"""One class a kind of scenario. Each says how it is served and judged."""
