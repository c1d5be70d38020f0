"""How often `tallyboard diff` is right."""
