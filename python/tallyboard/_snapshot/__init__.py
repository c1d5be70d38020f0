"""What was measured at one step, as plain data, and the form in which it is stored."""
