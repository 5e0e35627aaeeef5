"""What every framework's loader does before the first batch."""
