"""Controllers watch the pool and submit operations by themselves: repair, rebalancing and loading on demand."""
