"""The inference API: checks a request, passes it to a worker, relays and records the reply."""
