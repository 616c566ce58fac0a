"""Each model's replicas: discovery, health checks, the guard, load balancing and queueing."""
