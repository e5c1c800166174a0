"""Where a request waits for room, and which waiting request goes next."""
