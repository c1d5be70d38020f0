"""What `tallyboard run` puts on the path of every Python process that it starts."""
