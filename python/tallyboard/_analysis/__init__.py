"""What is worked out from logs that have been read. It needs no torch."""
