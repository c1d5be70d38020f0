"""How often `tallyboard diff` is right: python -m scoreboard.comparing, from benches/."""
