"""Building a request, auth, retry and paging, above an exchangeable transport."""
