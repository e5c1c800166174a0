"""The rules for placement, rollouts, load order and rebalancing. They do no I/O."""
