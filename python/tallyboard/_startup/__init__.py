"""What `tallyboard run` and `watch` put on the path of every Python process that they start."""
