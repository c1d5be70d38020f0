"""Programs with and without mistakes, and what a Monitor says of them: `make scoreboard`."""
