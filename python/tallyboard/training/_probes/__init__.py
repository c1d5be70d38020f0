"""All that knows torch and JAX. Probes measure the model, and fill the rows of a snapshot."""
