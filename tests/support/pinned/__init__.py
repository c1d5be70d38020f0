"""Small seeded programs, whose logs at a release are kept in tests/releases/logs."""
