"""Where the loop is: its steps, micro-batches and evaluations, and what is due."""
