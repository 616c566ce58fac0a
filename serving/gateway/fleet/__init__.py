"""The replicas of every model: their health, the guard, balancing and queues."""
