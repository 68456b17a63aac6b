"""Mathematics that schedules and code generators share, whatever their machine."""
